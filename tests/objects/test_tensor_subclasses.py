"""Tensor subclasses that follow torch's flatten protocol travel as values and across a cut."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard, distribute_tensor
from torch.testing._internal.two_tensor import TwoTensor

import gradwire as gw
from support.compare import assert_bit_equal, gradients_of
from support.links import Peer, join_group, serving
from support.processes import in_fresh_process


def jagged(**options):
    rows = [torch.arange(size * 4.0).view(size, 4).sin() for size in (2, 5, 1)]
    return torch.nested.nested_tensor(rows, layout=torch.jagged, **options)


def test_jagged_values_and_their_common_offsets():
    first = jagged()
    one, other = gw.loads(gw.dumps([first, first * 2]))
    assert_bit_equal((one + other).unbind(), (first * 3).unbind())


def jagged_loss(h):
    return (h * h).sin().values().sum()


def reply_to(message):
    received = gw.loads(message)
    jagged_loss(received).backward()
    return gw.dumps_grads(received)


@pytest.mark.parametrize("way", ["reply", "remote"])
@pytest.mark.parametrize("is_leaf", [False, True])
def test_a_jagged_gradient_comes_home(way, is_leaf):
    def gradients(backward):
        torch.manual_seed(1)
        layer, x = nn.Linear(4, 4), jagged(requires_grad=True)
        backward(x if is_leaf else layer(x))
        return [x.grad.values(), gradients_of(layer)]

    def by_reply(h):
        gw.backward(h, in_fresh_process(reply_to, gw.dumps(h, graph=False)))

    with serving(lambda h: (h * h).sin()) as address:
        by_remote = lambda h: gw.Remote(address)(h).values().sum().backward()  # noqa: E731
        found = gradients(by_reply if way == "reply" else by_remote)
    assert_bit_equal(found, gradients(lambda h: jagged_loss(h).backward()))


@pytest.mark.parametrize("is_leaf", [False, True])
def test_sending_one_does_not_keep_it_alive(is_leaf):
    h = jagged(requires_grad=True) if is_leaf else jagged(requires_grad=True) * 2
    gw.dumps(h, graph=False)
    reference = weakref.ref(h)
    del h
    gc.collect()
    assert reference() is None


def test_a_graph_under_one_is_refused_with_the_remedy():
    with pytest.raises(gw.GraphError, match=r"NestedTensor cannot travel; send a cut"):
        gw.dumps(jagged(requires_grad=True) * 2)


@pytest.mark.filterwarnings("error:these attributes")
def test_a_leaf_stays_one_with_its_gradient():
    jagged_loss(x := jagged(requires_grad=True)).backward()
    received = gw.loads(gw.dumps(x))
    assert (received.is_leaf, received.requires_grad) == (True, True)
    assert_bit_equal(received.grad.values(), x.grad.values())
    with pytest.raises(gw.GraphError, match="send it as a cut"):
        gw.dumps_grads(received)


def test_offsets_that_reach_outside_are_refused():
    bad = torch.nested.nested_tensor_from_jagged(torch.ones(3, 2), torch.tensor([0, 2, 90]))
    with pytest.raises(gw.FormatError, match="offsets reach outside"):
        gw.loads(gw.dumps(bad))


@pytest.mark.parametrize(
    "config", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"]
)
def test_a_quantized_weight(config):
    import torchao.quantization

    layer, x = nn.Linear(32, 32), torch.randn(20, 32)
    torchao.quantization.quantize_(layer, getattr(torchao.quantization, config)())
    weight = gw.loads(gw.dumps(layer.weight))
    assert type(weight) is type(layer.weight)
    assert isinstance(weight, nn.Parameter)
    assert_bit_equal(nn.functional.linear(x, weight, layer.bias).detach(), layer(x).detach())


def test_the_state_of_an_eight_bit_optimizer():
    import torchao.optim.subclass_8bit

    state = torchao.optim.subclass_8bit.OptimState8bit.zeros((256,)).copy_(torch.randn(256))
    assert_bit_equal(gw.loads(gw.dumps(state)).dequantize(), state.dequantize())


def test_any_other_class_has_to_be_allowed():
    message = gw.dumps(TwoTensor(torch.ones(2), torch.zeros(2)))
    with pytest.raises(gw.GraphError, match=r"TwoTensor, which is unknown here.*allow="):
        gw.loads(message)
    assert gw.loads(message, allow=[TwoTensor]).b.tolist() == [0, 0]


def test_a_gradient_with_several_parts_crosses_a_cut():
    def gradient(through):
        x = TwoTensor(torch.ones(2), torch.full((2,), 3.0)).requires_grad_()
        through(x * 2)
        return [x.grad.a, x.grad.b]

    def by_reply(h):
        received = gw.loads(gw.dumps(h, graph=False), allow=[TwoTensor])
        received.square().sum().backward()
        gw.backward(h, gw.dumps_grads(received))

    assert_bit_equal(gradient(by_reply), gradient(lambda h: h.square().sum().backward()))


def cross_a_shard(pipe, rank, folder):
    join_group(rank, 2, folder / "store")
    values = torch.arange(8.0).view(4, 2)
    x = distribute_tensor(values.clone().requires_grad_(), DeviceMesh("cpu", [0, 1]), [Shard(0)])
    message = gw.dumps(h := x * 2, graph=False)
    received = gw.loads(message)
    assert (type(received), received.placements) == (DTensor, (Shard(0),))
    received.full_tensor().square().sum().backward()
    gw.backward(h, gw.dumps_grads(received))
    assert_bit_equal(x.grad.full_tensor(), values * 8)
    pipe.send((message, gw.dumps(x.detach().redistribute(placements=[Replicate()]))))


def test_a_distributed_tensor_is_itself_on_its_rank_and_elsewhere_whole_or_refused(tmp_path):
    with Peer(cross_a_shard, 0, tmp_path) as first, Peer(cross_a_shard, 1, tmp_path) as second:
        sent = [peer.hear() for peer in (first, second)]
    for rank, (shard, replica) in enumerate(sent):
        assert_bit_equal(gw.loads(replica), torch.arange(8.0).view(4, 2))
        with pytest.raises(gw.GraphError, match=rf"only rank {rank}'s part.*full_tensor\(\)"):
            gw.loads(shard)
