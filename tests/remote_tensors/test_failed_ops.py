"""A worker's failure reaches every thread whose ops it cancelled, as torch's own error."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import gradwire as gw
from support.compare import assert_bit_equal
from support.links import Calling, linked
from support.workers import assert_same_as_at_home, discarding, middle, small_network, train


@pytest.fixture
def layer(worker):
    layer = nn.Linear(3, 3).requires_grad_(False)
    with discarding(worker.offload(layer)):
        yield layer


@pytest.fixture
def other_thread():
    """Runs functions, one after another, in the same second thread."""
    with ThreadPoolExecutor(1) as pool:
        yield lambda function, *args: pool.submit(function, *args).result(30)


def fail_unseen(tensor):
    """No meta kernel objects to this op, so only the worker finds the fault."""
    return tensor.detach()[torch.tensor([99])]


READS = {
    "print": print,
    "repr": repr,
    "format": lambda tensor: f"{tensor[0]:.2f}",
    "a list in a message": lambda tensor: f"{[tensor]}",
    "bool": lambda tensor: bool(tensor[0]),
    "torch.tensor": lambda tensor: torch.tensor([tensor[0], tensor[1]]),
    "numpy": lambda tensor: tensor.numpy(),
    "deepcopy": copy.deepcopy,
    "pickle": pickle.dumps,
    "dumps": gw.dumps,
    "a size that depends on data": torch.nonzero,
}


@pytest.mark.parametrize("read", READS)
def test_whatever_waits_first_raises_the_failure(layer, read):
    expected = layer.bias.tolist()
    with pytest.raises(gw.GraphError, match="index 99"):  # noqa: PT012
        fail_unseen(layer.weight)
        layer.bias.add_(1)
        READS[read](layer.bias)
    assert layer.bias.tolist() == expected


def as_attribute(owner, tensor):
    owner.note = tensor
    return owner


class Items(list):
    pass


MESSAGES = {
    "a tensor": lambda tensor: {"bias": tensor},
    "a tensor's attribute": lambda tensor: as_attribute(torch.ones(1), tensor),
    "an instance's attribute": lambda tensor: as_attribute(Items(), tensor),
}


@pytest.mark.parametrize("message", MESSAGES)
def test_sending_a_remote_tensor_raises_the_failure(layer, message):
    with linked() as (near, _):
        for send in (near.send, gw.dumps):
            with pytest.raises(IndexError, match="index 99"):  # noqa: PT012
                fail_unseen(layer.weight)
                layer.bias.add_(1)
                send(MESSAGES[message](layer.bias))


def test_a_thread_whose_write_was_cancelled_is_told(layer, other_thread):
    expected = layer.bias.tolist()
    failed = other_thread(fail_unseen, layer.weight)
    layer.bias.add_(1)
    with pytest.raises(gw.GraphError, match="index 99"):
        other_thread(failed.tolist)
    with pytest.raises(gw.GraphError, match="index 99"):
        layer.bias.tolist()
    assert layer.bias.tolist() == other_thread(layer.bias.tolist) == expected


def test_the_thread_that_caused_a_failure_is_told_if_another_meets_it_first(layer, other_thread):
    other_thread(fail_unseen, layer.weight)
    with pytest.raises(gw.GraphError, match="index 99"):
        (layer.bias + 1).tolist()
    with pytest.raises(gw.GraphError, match="index 99"):
        other_thread(layer.bias.tolist)


def test_a_thread_whose_ops_all_ran_is_not_told(layer, other_thread):
    expected = (layer.bias + 1).tolist()
    other_thread(layer.bias.add_, 1)
    with pytest.raises(gw.GraphError, match="index 99"):
        fail_unseen(layer.weight).tolist()
    assert other_thread(layer.bias.tolist) == expected


@pytest.mark.parametrize("has_closure", [False, True])
def test_a_step_after_a_failure_changes_nothing_on_either_side(worker, other_thread, has_closure):
    model = small_network()
    optimizer = torch.optim.Adam(model.parameters())

    def closure():
        model(torch.randn(5, 4)).square().sum().backward()
        other_thread(fail_unseen, model[2].bias)

    with discarding(worker.offload(middle(model))):
        train(model, optimizer, 1)
        before = copy.deepcopy((list(model.parameters()), optimizer.state_dict()))
        if not has_closure:
            closure()
        with pytest.raises(gw.GraphError, match="index 99"):
            optimizer.step(closure if has_closure else None)
        assert_bit_equal((list(model.parameters()), optimizer.state_dict()), before)


FAILING = {
    "an index": fail_unseen,
    "a factorization": lambda weight: torch.linalg.cholesky(-weight @ weight.T),
    "a division": lambda weight: weight.long() // weight.long(),
    "a missing kernel": lambda weight: torch.linalg.qr(weight.bfloat16())[0],
    "a shape": lambda weight: weight @ weight[:2],
}


@pytest.mark.parametrize("name", FAILING)
def test_a_failure_is_an_instance_of_torch_s_error(layer, name):
    with pytest.raises((RuntimeError, IndexError)) as expected:
        FAILING[name](layer.weight.cpu())
    with pytest.raises(expected.type) as found:
        FAILING[name](layer.weight).tolist()
    assert isinstance(pickle.loads(pickle.dumps(found.value)), expected.type)


@pytest.mark.parametrize("synchronous", [False, True])
def test_a_layer_falls_back_after_its_own_error(worker, synchronous):
    def invert(self, x):
        singular = self.linear(x) * 0
        try:
            return torch.linalg.inv(singular) + float(singular.sum().detach())
        except torch.linalg.LinAlgError:
            return torch.linalg.inv(singular + 2 * torch.eye(3))

    layer = Calling(invert, linear=nn.Linear(3, 3))
    assert_same_as_at_home(
        worker, layer, lambda x: x, lambda layer: layer(torch.eye(3)), synchronous=synchronous
    )


def test_a_batch_that_cannot_be_sent_still_releases_its_tensors(layer, monkeypatch):
    def refuse(value):
        raise gw.GraphError("it cannot be encoded")

    proxy, doubled = layer.weight._handle.proxy, layer.weight * 2
    number = doubled._handle.number
    proxy.wait()
    del doubled
    with monkeypatch.context() as patch:
        patch.setattr(proxy, "encode", refuse)
        with pytest.raises(gw.GraphError, match="cannot be encoded"):
            proxy.wait()
    assert proxy.read_tensors([number]) == [None]


def test_lists_of_unequal_lengths_change_nothing(layer):
    local, before = torch.zeros(3), layer.bias.cpu()
    with pytest.raises(RuntimeError):
        torch._foreach_add_([layer.bias, local], [1.0])
    assert_bit_equal([layer.bias.cpu(), local], [before, torch.zeros(3)])
