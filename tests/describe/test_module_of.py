import copy
import gc
import pickle
import sys
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwire as gw
from support.oracles import DESCRIBED, Reusing, Running, expected_paths, nodes_under
from support.processes import in_fresh_process


def paths_under(output, model):
    paths = {module: path for path, module in model.named_modules()}
    return [paths.get(gw.module_of(node)) for node in nodes_under(output)]


def load_paths(name, weights, blob):
    model = DESCRIBED[name][0]()
    model.load_state_dict(weights)
    return paths_under(gw.loads(blob, model=model), model)


@pytest.mark.parametrize("name", DESCRIBED)
def test_every_node_has_its_module(name):
    model, x = (make() for make in DESCRIBED[name])
    with gw.record(model):
        output = model(x)
    gc.collect()
    assert paths_under(output, model) == expected_paths(model, x)


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("name", ["resnet18", "transformer", "reusing"])
def test_the_mapping_holds_in_another_process(name, recorded):
    model, x = (make() for make in DESCRIBED[name])
    with gw.record(model) as record:
        output = model(x)
    blob = gw.dumps(output, record=record if recorded else None, model=model, weights="ref")
    assert in_fresh_process(load_paths, name, model.state_dict(), blob) == expected_paths(model, x)


def test_the_mapping_survives_a_second_hop():
    model, x = (make() for make in DESCRIBED["reusing"])
    second, third = copy.deepcopy(model), copy.deepcopy(model)
    with gw.record(model) as record:
        output = model(x)
    output = gw.loads(gw.dumps(output, record=record, model=model), model=second)
    output = gw.loads(gw.dumps(output, model=second), model=third)
    assert paths_under(output, third) == expected_paths(model, x)


def test_paths_follow_the_model_that_names_the_leaves():
    whole = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2), nn.Tanh()))
    with gw.record(whole[1]) as record:
        output = whole(torch.randn(1, 2))
    own = copy.deepcopy(whole)
    loaded = gw.loads(gw.dumps(output, record=record, model=whole), model=own)
    assert gw.module_of(loaded.grad_fn) is own[1][1]


def test_linear_owns_its_transpose_and_its_accumulators():
    model = nn.Sequential(nn.Linear(3, 2))
    with gw.record(model):
        output = model(torch.randn(4, 3))
    nodes = {node.name(): gw.module_of(node) for node in nodes_under(output)}
    names = ["AddmmBackward0", "TBackward0", "torch::autograd::AccumulateGrad"]
    assert nodes == dict.fromkeys(names, model[0])


def test_what_runs_outside_the_model_has_no_module():
    model = nn.Linear(3, 2)
    with gw.record(model):
        loss = nn.MSELoss()(model(torch.randn(4, 3)), torch.zeros(4, 2))
        decay = model.weight.sum()
        assert gw.module_of(decay.grad_fn) is None
    assert gw.module_of(loss.grad_fn) is None
    assert gw.module_of(loss.grad_fn.next_functions[0][0]) is model
    assert gw.module_of(None) is None


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        result = x * 2
        x.sum()  # The result is then not that of the latest op.
        return result

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def write_to_a_view(x):
    result = x.clone()
    result[0].mul_(2)
    return result


def write_through_data(x):
    result = x * 2
    result.data.add_(1)
    return result.sin()


@pytest.mark.parametrize(
    "function",
    [
        Reverse.apply,
        lambda x: Reverse.apply(Reverse.apply(x)).sin(),
        write_to_a_view,
        write_through_data,
        lambda x: torch.cat(x.unbind()[:1]),
        lambda x: checkpoint(torch.sin, x, use_reentrant=False),
        lambda x: checkpoint(torch.sin, x, use_reentrant=True),
        lambda x: x.to_sparse().to_dense(),
    ],
)
def test_nodes_that_no_single_op_shows(function):
    model = nn.Sequential(nn.Linear(3, 3), Running(function), nn.Tanh())
    x = torch.randn(2, 3)
    with gw.record(model):
        output = model(x)
    assert paths_under(output, model) == expected_paths(model, x)


def test_a_result_that_a_module_only_keeps():
    kept = []
    model = Running(lambda x: kept.append(Reverse.apply(x)))
    with gw.record(model):
        model(torch.ones(2, requires_grad=True))
    assert gw.module_of(kept[0].grad_fn) is model


def test_a_failed_call_ends():
    model = nn.Sequential(nn.Linear(3, 3))
    x = torch.randn(1, 3, requires_grad=True)
    with gw.record(model):
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            model(torch.randn(1, 5))
        outside, inside = x * 2, model(x)
    assert (gw.module_of(outside.grad_fn), gw.module_of(inside.grad_fn)) == (None, model[0])


def test_threads_record_one_model_apart():
    model, x = (make() for make in DESCRIBED["reusing"])
    expected, found, barrier = expected_paths(model, x), [], threading.Barrier(2, timeout=60)

    def meet(*_):
        barrier.wait()

    model.pool.register_forward_hook(meet)

    def run():
        with gw.record(model):
            output = model(x)
        found.append(paths_under(output, model))

    threads = [threading.Thread(target=run) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == [expected, expected]


def test_recording_leaves_nothing_behind():
    model = Reusing()
    before = pickle.dumps(model)
    with gw.record(model, values=True):
        assert pickle.dumps(model) == before
        model.kept = model(torch.randn(1, 3, 6, 6))
    assert not torch.nn.modules.module._has_any_global_hook()
    output, reference = model.kept, weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
    assert gw.module_of(output.grad_fn) is None


def test_without_a_record_parameters_tell_what_they_can():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Tanh(), nn.Linear(3, 2), nn.ReLU())
    nodes = nodes_under(model(torch.tensor([1, 2])))
    assert {gw.module_of(node) for node in nodes} == {None}
    assert {
        node.name(): gw.module_of(node, model=model) for node in nodes if node.next_functions
    } == {
        "ReluBackward0": None,
        "AddmmBackward0": model[2],
        "TBackward0": model[2],
        "TanhBackward0": None,
        "EmbeddingBackward0": model[0],
    }


def test_an_earlier_record_and_a_tied_weight_lead_to_no_guess():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 3), nn.Linear(3, 5, bias=False))
    model[2].weight, x = model[0].weight, torch.tensor([1, 2])
    with gw.record(model):
        assert gw.module_of(model(x).grad_fn) is model[2]
    assert gw.module_of(model[:2](x).grad_fn) is None
    assert gw.module_of(model[:2](x).grad_fn, model=model) is model[1]
    assert gw.module_of(model(x).grad_fn, model=model) is None


def test_a_tensor_is_no_node():
    with pytest.raises(TypeError, match=r"such as tensor\.grad_fn, not Tensor"):
        gw.module_of(torch.ones(1))


def test_calls_may_nest_more_deeply_than_a_message_says():
    model = nn.Sequential(nn.Linear(2, 2))
    inner = model[0]
    for _ in range(300):
        model = nn.Sequential(model)
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(10_000)
    try:
        with gw.record(model):
            output = model(torch.ones(1, 2))
        loaded = gw.loads(gw.dumps(output, model=model), model=model)
    finally:
        sys.setrecursionlimit(limit)
    assert gw.module_of(loaded.grad_fn) is inner


def test_the_log_says_why_there_is_no_module(caplog):
    model, x = nn.Linear(2, 2), torch.ones(2, requires_grad=True)
    with gw.record(model):
        y = model(x)
        loss = y.sum()
    cases = {
        "has no grad_fn": x.grad_fn,
        "no parameter of a known model": torch.autograd.graph.get_gradient_edge(x).node,
        "SumBackward0: it was made outside the model": loss.grad_fn,
        "not made under gw.record(model)": model(x).exp().grad_fn,
        "load the graph with model=": gw.loads(gw.dumps(y)).grad_fn,
    }
    with caplog.at_level("INFO", "gradwire"):
        assert gw.module_of(y.grad_fn) is model
        assert [gw.module_of(node) for node in cases.values()] == [None] * len(cases)
    for reason, logged in zip(cases, caplog.messages, strict=True):
        assert reason in logged
