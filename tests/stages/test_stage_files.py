"""A stage as a file and as an nn.Module."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwire as gw
from support.compare import assert_bit_equal
from support.models import small_network
from support.processes import in_fresh_process, run_python
from support.stages import assert_same_step, one_step


@pytest.fixture(scope="module")
def made():
    model = small_network()
    return model, gw.stage(model, (torch.randn(3, 4),))


@pytest.fixture
def model(made):
    return copy.deepcopy(made[0])


@pytest.fixture
def stage(made):
    return copy.deepcopy(made[1])


def step_from_file(file, x):
    stage = gw.load(file)
    return stage.training, one_step(stage, [x])


@pytest.mark.parametrize("mode", [True, False])
def test_a_stage_loads_in_its_mode_in_another_process(model, stage, mode, tmp_path):
    gw.save(stage.train(mode), tmp_path / "stage.gw")
    x = torch.randn(7, 4)
    result = in_fresh_process(step_from_file, tmp_path / "stage.gw", x)
    assert_bit_equal(result, (mode, one_step(model.train(mode), [x])))


def test_loading_imports_no_exporter(stage, tmp_path):
    gw.save(stage, tmp_path / "stage.gw")
    script = (
        "import sys, torch, gradwire as gw; gw.load('stage.gw')(torch.ones(2, 4)); "
        "print([name for name in ('sympy', 'torch._dynamo') if name in sys.modules])"
    )
    assert run_python("-c", script, cwd=tmp_path).stdout == "[]\n"


def test_dropout_masks_are_fresh(stage):
    x = torch.randn(50, 4)
    assert not torch.equal(stage(x), stage(x))
    assert torch.equal(stage.eval()(x), stage(x))


def test_freezing_is_saved_and_gradients_on_request(stage, tmp_path):
    stage.get_submodule("0").requires_grad_(False)
    stage(torch.randn(3, 4)).sum().backward()
    gw.save({"stage": stage, "note": 1}, tmp_path / "stage.gw", grads=True)
    loaded = gw.load(tmp_path / "stage.gw", mmap=True)["stage"]
    for ours, theirs in zip(loaded.parameters(), stage.parameters(), strict=True):
        assert ours.requires_grad == theirs.requires_grad
        assert_bit_equal(ours.grad, theirs.grad)


def test_a_saved_stage_does_not_disclose_its_last_batch(stage, tmp_path):
    x = torch.randn(3, 4, requires_grad=True)
    stage(x).sum().backward()
    gw.save({"stages": [stage], "x": x}, tmp_path / "stage.gw")
    loaded = gw.load(tmp_path / "stage.gw")
    assert_bit_equal(loaded["x"].grad, x.grad)
    secret = stage.get_parameter("0.weight").grad.numpy().tobytes()
    assert secret not in (tmp_path / "stage.gw").read_bytes()
    for each in (loaded["stages"][0], gw.loads(gw.dumps(stage)), gw.Parcel(stage).open()):
        assert {parameter.grad for parameter in each.parameters()} == {None}


@pytest.mark.parametrize("frozen", [False, True])
def test_a_stage_keeps_grad_dtype(frozen):
    model, x = nn.Linear(4, 2).bfloat16(), torch.randn(3, 4).bfloat16()
    model.weight.grad_dtype = torch.float32
    stage = gw.loads(gw.dumps(gw.stage(model.requires_grad_(not frozen), x, free=())))
    assert_same_step(stage.requires_grad_(), model.requires_grad_(), x)
    assert (stage.weight.grad.dtype, stage.bias.grad.dtype) == (torch.float32, torch.bfloat16)


def test_a_stage_works_where_a_module_does(model, stage):
    x = torch.randn(5, 4)
    assert_same_step(pickle.loads(pickle.dumps(stage)), copy.deepcopy(model), x)
    outputs = []
    for module in (stage.eval(), model.eval()):
        with torch.autocast("cpu"):
            low = module(x)
        with torch.inference_mode():
            plain = module(x)
        swapped = torch.func.functional_call(module, {"4.bias": torch.ones(3)}, x)
        leaf = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(module(leaf).square().sum(), leaf, create_graph=True)
        recomputed = checkpoint(module, leaf, use_reentrant=False)
        again = torch.autograd.grad(recomputed.sum(), leaf)
        outputs.append([low, plain, swapped, again, torch.autograd.grad(slope.sum(), leaf)])
    assert_bit_equal(*outputs)


def test_a_stages_activation_crosses_with_its_graph(model, stage):
    x = torch.randn(5, 4)
    with gw.record(stage.eval()) as record:
        output = stage(x)
    received = gw.loads(gw.dumps(output, record=record, model=stage))
    received.sum().backward()
    model.eval()(x).sum().backward()
    assert_bit_equal(gw.leaves(received)["0.weight"].grad, model[0].weight.grad)


def test_a_reply_never_leaves_out_a_stages_gradients(stage):
    x = torch.randn(3, 4, requires_grad=True)
    received = gw.loads(gw.dumps((stage, x)))
    received[0](received[1]).sum().backward()
    with pytest.raises(gw.GraphError, match="holds a stage"):
        gw.dumps_grads(received)
    with pytest.raises(gw.GraphError):
        gw.dumps_grads(received[0])


def test_loaded_stages_can_be_joined_and_made_into_one(stage):
    joined = nn.Sequential(gw.loads(gw.dumps(stage)), nn.Linear(3, 2))
    assert_same_step(gw.stage(joined, torch.randn(3, 4)), joined, torch.randn(6, 4))


def test_changes_that_a_stage_would_ignore_are_errors(stage):
    x = torch.randn(3, 4)
    norm = stage.get_submodule("1")
    with pytest.raises(gw.GraphError, match="BatchNorm1d is part of a stage"):
        norm.register_forward_hook(print)
    with pytest.raises(gw.GraphError, match="cannot be called"):
        norm(x)
    norm.eval()
    with pytest.raises(gw.GraphError, match=r"mix of train and eval modes \(1\)"):
        stage(x)
    stage.train()
    del norm.weight
    with pytest.raises(gw.GraphError, match=r"1\.weight was removed"):
        stage(x)
    stage.add_module("4", nn.Linear(8, 5))
    with pytest.raises(gw.GraphError, match="4 was replaced"):
        stage(x)


def test_ties_inside_a_stage_hold():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 4))
    model.append(model[0])
    stage = gw.loads(gw.dumps(gw.stage(model, torch.randn(3, 4))))
    assert_same_step(stage.double(), model.double(), torch.randn(5, 4).double())
    stage.get_submodule("2").weight = nn.Parameter(torch.ones(4))
    with pytest.raises(gw.GraphError, match=r"2\.weight and 0\.weight were tied"):
        stage(torch.randn(5, 4))


def test_a_malformed_or_newer_payload_is_a_format_error(stage):
    payload = stage._to_payload()
    with pytest.raises(gw.FormatError, match="version 2; upgrade"):
        gw.Stage._from_payload(payload | {"version": 2})
    damaged = [payload | {key: value} for key in payload for value in (None, 5, {}, "text")]
    damaged += [
        payload | {"plan": payload["plan"] | {key: value}}
        for key in payload["plan"]
        for value in (None, 5)
    ]
    for each in damaged:
        with pytest.raises(gw.FormatError):
            gw.Stage._from_payload(each)
