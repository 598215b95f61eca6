"""Describing a model by an example, and its counts of FLOPs and of trainable parameters."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import gradwire as gw
from support.compare import assert_bit_equal
from support.links import serving
from support.oracles import DESCRIBED, Running
from support.workers import WorkerProcess


def counted(model, *args):
    """By torch's counter, with the kernels that it knows."""
    with (
        sdpa_kernel(SDPBackend.MATH),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        FlopCounterMode(display=False) as counter,
    ):
        model(*args)
    return counter


@pytest.mark.parametrize("name", DESCRIBED)
def test_flops_are_those_of_torch_s_counter(name):
    model, x = (make() for make in DESCRIBED[name])
    description = gw.describe(model.eval(), (x,))
    assert description.flops == description[""].flops == counted(model, x).get_total_flops() > 0
    assert description.to_dict()["totals"]["flops"] == sum(op.flops for op in description.ops)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (3, 5, 8)),
        (lambda: nn.LSTM(8, 6, 2, bidirectional=True), (3, 5, 8)),
        (lambda: nn.GRU(8, 6, 2), (3, 5, 8)),
        (lambda: nn.ConvTranspose2d(4, 6, 3, 2, groups=2), (3, 4, 5, 5)),
        (lambda: nn.Linear(8, 6), (3, 5, 8)),
        (lambda: Running(lambda x: torch.einsum("abc,adc->abd", x, x)), (3, 5, 8)),
        (
            lambda: Running(lambda x: nn.functional.scaled_dot_product_attention(x, x, x)),
            (2, 3, 5, 8),
        ),
    ],
)
def test_flops_do_not_depend_on_which_kernels_run(layer, shape, mode):
    model, x = layer().eval(), torch.randn(shape)
    expected = counted(model, x).get_total_flops()
    with mode():
        assert gw.describe(model, x).flops == expected > 0


def test_each_module_has_its_own_flops():
    model, x = (make() for make in DESCRIBED["resnet18"])
    description, counts = gw.describe(model, x), counted(model, x).get_flop_counts()
    for name in ("layer1", "layer2.0", "fc"):
        assert description[name].flops == sum(counts[f"{type(model).__name__}.{name}"].values())
    assert gw.describe(model(x)).flops is None


def test_trainable_parameters_from_each_source():
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 5)), torch.ones(2, 3, requires_grad=True)
    model[0].weight.requires_grad_(False)
    with gw.record(model) as record:
        y = model(x)
    stage = gw.stage(model, x)
    for source in (record, y, gw.dumps(y, record=record, model=model), stage, gw.dumps(stage)):
        description = gw.describe(source)
        assert (description["0"].trainable_count, description["1"].trainable_count) == (4, 25)
        assert description.to_dict()["totals"]["trainable_parameters"] == 29
        assert "Trainable" in str(description)
        assert "41 parameters (29 trainable)" in str(description)
    assert "Trainable" not in str(gw.describe(model.requires_grad_(), x))


class Caching(nn.Module):
    """It lengthens a table when it has to, as rotary embeddings do."""

    def __init__(self):
        super().__init__()
        self.length = 1
        self.register_buffer("table", torch.arange(1.0))

    def forward(self, x):
        if len(x) > self.length:
            self.length, self.table = len(x), torch.arange(float(len(x)))
        return x + self.table[: len(x), None]


@pytest.mark.parametrize("fails", [False, True])
def test_an_example_leaves_no_trace(fails):
    last = Running(lambda x: x.view(7) if fails else x)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(), Caching(), last)
    x, twin, buffers = torch.randn(4, 3), copy.deepcopy(model), list(model.buffers())
    random = torch.get_rng_state()
    if fails:
        with pytest.raises(RuntimeError, match="invalid for input"):
            gw.describe(model, (x,))
    else:
        assert "1.running_mean" in [value.name for value in gw.describe(model, (x,)).values]
    assert list(map(id, model.buffers())) == list(map(id, buffers))
    assert_bit_equal((model.state_dict(), torch.get_rng_state()), (twin.state_dict(), random))
    assert_bit_equal(model[:4].eval()(x), twin[:4].eval()(x))


@pytest.mark.parametrize("values", [False, True])
def test_a_lazy_model_is_initialized_as_by_any_call(values):
    model = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())
    assert gw.describe(model, torch.randn(4, 3), values=values)[""].parameter_count == 12
    assert model(torch.randn(4, 3)).isfinite().all()


@pytest.mark.parametrize("kind", ["stage", "script", "compiled"])
def test_a_model_that_is_not_plain_python_keeps_its_buffers_too(kind):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), torch.randn(4, 3)
    made = {
        "stage": lambda: gw.stage(model, x),
        "script": lambda: torch.jit.script(model),
        "compiled": lambda: torch.compile(model, backend="eager"),
    }[kind]()
    before = copy.deepcopy(made.state_dict())
    assert gw.describe(made, x).flops == 2 * 4 * 3 * 3
    assert_bit_equal(made.state_dict(), before)


def test_an_offloaded_layer_keeps_its_buffers_and_is_not_planned():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), torch.randn(4, 3)
    with WorkerProcess() as worker, worker.offload(model[1]):
        gw.describe(model, x)
        with pytest.raises(gw.GraphError, match=r"1\.weight is on another machine"):
            gw.plan(model, x, flops=[1, 2], mbit=1)
    assert_bit_equal(model[1].state_dict(), nn.BatchNorm1d(3).state_dict())


@pytest.mark.parametrize("training", ["client", "server", "nobody"])
def test_a_served_module_keeps_its_statistics(training):
    served = nn.Sequential(nn.BatchNorm1d(3))
    options = {"client": {"trainable": True}, "nobody": {}}
    options["server"] = {"optimizer": torch.optim.SGD(served.parameters())}
    with serving(served, **options[training]) as address, gw.Remote(address) as remote:
        model, x = nn.Sequential(nn.Linear(3, 3), remote).train(), torch.randn(4, 3)
        assert gw.describe(model, x)["1"].outputs[0].shape == [4, 3]
        assert_bit_equal(served.state_dict(), nn.Sequential(nn.BatchNorm1d(3)).state_dict())
        assert all(layer.training for layer in model.modules())
        assert_bit_equal(model(x), nn.BatchNorm1d(3)(model[0](x)))


class Taking(nn.Module):
    def forward(self, image, extra, *rest, scale=None):
        return image.add_(1) * extra["mask"][0] * rest[0] * scale


def test_inputs_have_the_names_of_the_forward_s_arguments():
    image, mask, third, scale = (torch.ones(2, requires_grad=at > 0) for at in range(4))
    model, arguments = Taking(), (image, {"mask": [mask]}, third)
    names = ["image", "extra['mask'][0]", "args[2]", "scale"]

    def inputs(description):
        return {value.name for value in description.values if value.role == "input"}

    assert inputs(gw.describe(model, arguments, {"scale": scale})) == set(names)
    with gw.record(model) as record:
        output = model(image.clone(), *arguments[1:], scale=scale)
    assert inputs(gw.describe(output)) >= set(names[1:])
    assert "scale" in gw.describe(record).to_dot()


def test_an_output_that_is_not_finite_points_to_values():
    model, x = Running(torch.log), -torch.ones(2)
    assert "values=True" in str(gw.describe(model, x))
    assert [each.op.name for each in gw.describe(model, x, values=True).findings] == ["log"]


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        ((nn.Identity(),), {}, r"describe\(model, \(x,\)\)"),
        ((torch.ones(1), torch.ones(1)), {}, "for an nn.Module"),
        ((torch.ones(1),), {"values": True}, "pass it to record"),
    ],
)
def test_arguments_that_do_not_go_together(arguments, options, words):
    with pytest.raises(TypeError, match=words):
        gw.describe(*arguments, **options)
