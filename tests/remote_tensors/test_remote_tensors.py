"""Ops on remote tensors give torch's results, and a server runs no more than it should."""

import math

import pytest
import torch
from torch import nn

import gradwire as gw
from gradwire._remote_tensors import sealed as sealed_rules
from support.compare import assert_bit_equal
from support.links import serving, sgd, synchronize, weights_of

OPS = {
    "arithmetic": lambda w: (w * 2 - 1).abs().sqrt() / w.norm(),
    "views": lambda w: w.t()[1:, ::2].unsqueeze(0).expand(2, -1, -1),
    "lists": lambda w: torch.stack([*w.unbind(0), *torch.cat(w.split(2)).unbind(0)]),
    "a product": lambda w: w @ w.t(),
    "a tensor from home": lambda w: w * torch.arange(4.0),
    "a number from home": lambda w: torch.tensor(3.0) * w,
    "a cast": lambda w: w.to(torch.bfloat16).double(),
    "a mask": lambda w: w[w > 0],
    "an unlisted op": lambda w: w.sort(descending=True).values.cumsum(1),
    "a write through a view": lambda w: (w[1].mul_(2), w)[1],
    "a write from home": lambda w: w.copy_(torch.arange(12.0).view(3, 4)),
    "an unlisted write": lambda w: w.sin_().tril_(),
    "a write to home": lambda w: torch.zeros(3, 4).add_(w),
    "a random write": lambda w: (torch.manual_seed(3), w.normal_())[1],
    "lists in two places": lambda w: torch._foreach_mul([torch.ones(2), w], 2.0)[1],
    "numbers": lambda w: torch.tensor([w[0, 0].item(), float(w.max()), *w.tolist()[1]]),
    "numpy": lambda w: torch.tensor(w.numpy()),
    "a message": lambda w: gw.loads(gw.dumps(w)),
}


@pytest.fixture
def layers():
    """A Remote, the layer that it stands for, and a copy of that."""
    back, whole = nn.Linear(4, 3), nn.Linear(4, 3)
    whole.load_state_dict(back.state_dict())
    with serving(back, trainable=True) as address, gw.Remote(address) as remote:
        yield remote, back, whole


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", OPS)
def test_an_op_gives_what_it_gives_at_home(layers, name, mode):
    remote, back, whole = layers
    with mode():
        found, expected = (OPS[name](each.weight.detach()).cpu() for each in (remote, whole))
    assert type(found) is torch.Tensor
    assert torch.equal(found, expected)
    assert found.dtype == expected.dtype
    synchronize(remote)
    assert weights_of(back) == weights_of(whole)


def test_a_tensor_from_home_is_read_when_the_op_is_issued(layers):
    bias, values = layers[0].bias.detach(), torch.ones(3)
    bias.copy_(values)
    values.zero_()
    assert bias.tolist() == [1, 1, 1]


def test_a_long_queue_keeps_its_order(layers):
    remote, _, whole = layers
    results = []
    for total in (remote.bias.detach(), whole.bias.detach()):
        for number in range(3000):
            total = total * 0.99 + number % 7
        results.append(total.cpu())
    assert_bit_equal(*results)


def test_a_wrong_op_raises_torch_s_error_at_once(layers):
    weight = layers[0].weight.detach()
    with pytest.raises(RuntimeError, match="must match the size"):
        weight + weight.t()
    assert weight.sum().isfinite()


def test_a_write_to_a_numpy_copy_is_refused(layers):
    with pytest.raises(ValueError, match="read-only"):
        layers[0].bias.detach().numpy()[0] = 1


def test_a_client_s_memory_is_capped_and_refunded():
    limits = gw.Limits(tensor_bytes=1 << 20)
    with serving(nn.Linear(4, 3), trainable=True, limits=limits) as address:
        bias = gw.Remote(address).bias.detach()
        for _ in range(8):
            assert bias.new_ones(200_000).sum().item() == 200_000
        with pytest.raises(gw.LimitError, match="tensor_bytes"):
            bias.new_ones(1 << 40).sum().item()
        with pytest.raises(gw.LimitError, match="tensor_bytes"):
            bias[:1].expand(1 << 40).sum().item()
        assert bias.new_ones(5).sum().item() == 5


def test_a_tensor_of_an_ended_session_is_an_error_and_weights_outlast_it(layers):
    remote, _, whole = layers
    doubled = remote.bias.detach() * 2
    doubled.cpu()
    remote.close()
    with pytest.raises(gw.LinkError, match="session that made it has ended"):
        doubled.cpu()
    assert_bit_equal(remote.bias.detach().cpu(), whole.bias.detach())


def test_a_handle_means_nothing_to_another_client():
    with serving(nn.Linear(4, 3), trainable=True) as address:
        owner, other = (gw.Remote(address).bias.detach() for _ in range(2))
        secret = owner * 2
        secret.cpu()
        with pytest.raises(gw.LinkError, match="does not have this tensor"):
            other._handle.proxy.fetch([secret._handle.number])


def test_the_server_refuses_an_unlisted_op_whatever_the_client_believes(layers, monkeypatch):
    bias = layers[0].bias.detach()
    with monkeypatch.context() as patch:
        patch.setattr(bias._handle.proxy, "runs", lambda name: True)
        result = bias.lgamma()
    with pytest.raises(gw.GraphError, match="does not run aten::lgamma"):
        result.cpu()


@pytest.fixture
def sealed():
    """A weight that the server's optimizer trains, with a gradient, and the same at home."""
    back, whole = nn.Linear(5, 3), nn.Linear(5, 3)
    whole.load_state_dict(back.state_dict())
    with serving(back, optimizer=sgd(back)) as address:
        remote, x = gw.Remote(address), torch.randn(2, 5)
        optimizer = sgd(remote)
        for model in (remote, whole):
            model(x).square().sum().backward()
        yield remote.weight, whole.weight
        del optimizer


ANSWERED = {
    "norm": lambda g: g.norm(),
    "largest": lambda g: torch.linalg.vector_norm(g, math.inf),
    "scaled": lambda g: (g.mul_(torch.tensor(3.0)).div_(2) * 4).norm(1),
    "clamped": lambda g: g.clamp_(-0.1, 0.1).norm(),
    "zeroed": lambda g: g.zero_().norm(),
    "finite": lambda g: torch.stack([g.isfinite().all(), g.isnan().any(), g.isinf().any()]),
}
WITHHELD = {
    "values": lambda g: g.cpu(),
    "an element": lambda g: g[0, 0].item(),
    "a sum": lambda g: g.sum().item(),
    "norms of rows": lambda g: g.norm(dim=1).cpu(),
    "a mask from home": lambda g: (g * torch.eye(3, 5)).norm().item(),
    "a threshold": lambda g: (g > 0).any().item(),
    "a shift": lambda g: g.add_(1),
    "a message": gw.dumps,
}


@pytest.mark.parametrize("name", ANSWERED)
def test_what_a_sealed_gradient_tells(sealed, name):
    assert_bit_equal(*(ANSWERED[name](weight.grad).cpu() for weight in sealed))


@pytest.mark.parametrize("name", WITHHELD)
def test_what_a_sealed_gradient_withholds(sealed, name):
    with pytest.raises(gw.GraphError, match="trainable=True"):
        WITHHELD[name](sealed[0].grad)


@pytest.mark.parametrize("use", [lambda w: w.tolist(), torch.norm, torch.Tensor.zero_, gw.dumps])
def test_a_sealed_weight_is_neither_read_nor_written(sealed, use):
    with pytest.raises(gw.GraphError, match="trainable=True"):
        use(sealed[0].detach())
    assert "size=(3, 5)" in repr(sealed[0])


def test_the_server_keeps_the_seal_whatever_the_client_believes(sealed, monkeypatch):
    weight, server = sealed[0], sealed[0]._handle.proxy
    for tensor in (weight, weight.grad):
        with pytest.raises(gw.GraphError, match=r"not open to its clients|cannot be read"):
            server.fetch([tensor._handle.number])
    monkeypatch.setattr(sealed_rules, "result_flags", lambda call: 0)
    for peek in (lambda g: torch.linalg.vector_norm(g, 3, [0]), lambda g: g.amin()):
        with pytest.raises(gw.GraphError, match=r"can be scaled|does not run"):
            peek(weight.grad).cpu()
