"""What making a stage costs, how early it fails, and what its comparison catches."""

import itertools

import pytest
import torch
from torch import nn

import gradwire as gw
from gradwire._stages.making import compare, progress
from support.compare import assert_bit_equal
from support.models import small_network
from support.processes import run_python
from support.stages import Chain, Lambda, assert_same_step

MEASURE = """
import re, sys, torch, gradwire as gw
from pathlib import Path
from torch import nn

class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.table = nn.Embedding(4 * width, width)
        self.body = nn.Sequential(*(nn.Linear(width, width) for _ in range(6)))

    def forward(self, tokens):
        hidden = self.body(self.table(tokens)).to(self.table.weight.dtype)
        if sys.argv[1] == "rounded" and torch.compiler.is_compiling():
            hidden = hidden / 3 * 3
        return hidden @ self.table.weight.t()

def resident(field):
    return int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) << 10

gw.split(Model(4), torch.arange(2), after=["body.2"], free=())
model = Model(1500)
Path("/proc/self/clear_refs").write_text("5")
before = resident("VmRSS")
gw.split(model, torch.arange(2), after=["body.2"], free=())
print((resident("VmHWM") - before) / sum(each.nbytes for each in model.parameters()))
"""


@pytest.mark.parametrize(
    ("agreement", "most"), [("exact", 2.5), pytest.param("rounded", 3, marks=pytest.mark.slow)]
)
def test_splitting_takes_little_memory_beyond_the_stages(agreement, most):
    assert float(run_python("-c", MEASURE, agreement).stdout) < most


def traced_otherwise(change):
    """A module whose trace has `change` applied to one layer's weight."""

    def forward(module, x):
        weight = module.last.weight
        if torch.compiler.is_compiling():
            weight = change(weight)
        return (module.fc(x) + module.fc(x * 2)) @ weight

    return Lambda(forward, last=nn.Linear(4, 4, bias=False))


def one_wrong_gradient(weight):
    mask = torch.zeros(4, 4)
    mask[3, 3] = 0.01
    return weight + (weight - weight.detach()) * mask


@pytest.mark.parametrize("bytes_at_a_time", [1, 1 << 24])
def test_rounding_passes_and_more_does_not(bytes_at_a_time, monkeypatch):
    monkeypatch.setattr(compare, "_LEAST_BYTES_AT_A_TIME", bytes_at_a_time)
    x = torch.randn(3, 4)
    module = traced_otherwise(lambda weight: weight * (1 + 1e-6))
    assert_same_step(gw.stage(module, x, free=()), module, x, exact=False)
    for change, where in [
        (lambda weight: weight * 1.01, "output"),
        (one_wrong_gradient, "the gradient of last.weight"),
        (torch.Tensor.detach, "the gradient of last.weight"),
    ]:
        with pytest.raises(gw.GraphError, match=f"in train mode, in {where}\\."):
            gw.stage(traced_otherwise(change), x, free=())


def test_an_output_that_the_trace_lacks_is_refused():
    module = Lambda(
        lambda m, x: {"y": m.fc(x)} | ({} if torch.compiler.is_compiling() else {"x": x})
    )
    with pytest.raises(gw.GraphError, match=r"differs .* in output\['x'\]"):
        gw.stage(module, torch.randn(3, 4), free=())


def test_trial_runs_leave_no_mark_on_the_weights():
    def forward(module, x):
        module.fc.weight.data.mul_(2)
        return module.fc(x)

    module = Lambda(forward)
    before = module.fc.weight.detach().clone()
    stage = gw.stage(module, torch.randn(3, 4), free=())
    assert_bit_equal([module.fc.weight.detach(), stage.fc.weight.detach()], [before, before])
    assert stage.fc.weight.data_ptr() != module.fc.weight.data_ptr()


class SomeCache:
    pass


@pytest.mark.parametrize(
    ("forward", "after", "message"),
    [
        (lambda m, x: (m.fc(x), SomeCache()), ["fc"], "use_cache=False"),
        (lambda m, x: m.fc(m.fc(x)), ["fc"], "runs more than once"),
        (lambda m, x: m.fc(x), ["fc#2"], "cannot cut after fc#2"),
        (lambda m, x: m.fc(x) if m.training else x, ["fc"], "cannot cut after fc"),
        (lambda m, x: m.fc(x if m.training else x[:, :2]), ["fc"], "cannot be multiplied"),
    ],
)
def test_what_a_plain_run_shows_is_refused_before_any_trace(forward, after, message):
    traced = []
    module = Lambda(forward)
    module.register_forward_pre_hook(lambda *_: traced.append(torch.compiler.is_compiling()))
    with pytest.raises((gw.GraphError, RuntimeError, ValueError), match=message):
        gw.split(module, torch.randn(3, 4), after=after)
    assert set(traced) == {False}


def test_progress_is_shown_and_counts_every_step(monkeypatch, capsys):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    gw.split(small_network(), torch.randn(3, 4), after=["1"])
    shown = capsys.readouterr().err
    assert "tracing it in eval mode" in shown
    assert "splitting Sequential: 7/8" in shown
    assert "8/" not in shown


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.fc(x) * {3: 1.0}[x.shape[0]],
        lambda m, x: m.fc(x) * (2 if isinstance(x.shape[0], int) else 1),
    ],
)
def test_a_refusal_names_fixed_sizes_where_they_work(forward):
    module, x = Lambda(forward), torch.randn(3, 4)
    with pytest.raises(gw.GraphError, match=r"works with free=\(\)"):
        gw.stage(module, x)
    assert_same_step(gw.stage(module, x, free=()), module, x)


def test_a_refusal_does_not_name_fixed_sizes_where_they_fail_too():
    with pytest.raises(gw.GraphError, match="depends on its data") as caught:
        gw.stage(Lambda(lambda m, x: m.fc(x) if x.sum() > 0 else x), torch.randn(3, 4))
    assert "free=" not in str(caught.value)


class Tempered(nn.Linear):
    temperature = 1.0

    def train(self, mode=True):
        self.temperature = 2.0 if mode else 1.0
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) / self.temperature


def test_a_train_method_that_changes_the_result_must_have_run():
    module, x = Tempered(4, 4), torch.randn(3, 4)
    with pytest.raises(gw.GraphError, match=r"Call its train\(\) or eval\(\) first"):
        gw.stage(module, x, free=())
    assert_same_step(gw.stage(module.train(), x, free=()), module, x)


def test_a_stage_with_whole_slices_follows_a_change_of_dtype():
    module = Lambda(
        lambda m, x: m.fc(x[:, :][0 : x.shape[0]]).to(x.dtype)[:, : x.element_size() // 4]
    )
    with pytest.raises(gw.GraphError, match=r"runs in torch\.float32 only"):
        gw.stage(module, torch.randn(3, 4)).double()(torch.randn(2, 4).double())
    module = Lambda(lambda m, x: m.fc(x[:, :][0 : x.shape[0]]).to(x.dtype))
    stage = gw.stage(module, torch.randn(3, 4))
    assert_same_step(stage.double(), module.double(), torch.randn(5, 4).double())


def test_a_unet_splits_with_its_own_output_class():
    from diffusers import UNet2DModel

    model = UNet2DModel(
        block_out_channels=(4,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        mid_block_type=None,
        layers_per_block=1,
        norm_num_groups=2,
    )
    example = torch.randn(2, 3, 4, 4), torch.tensor([3, 7])
    chain = Chain(gw.loads(gw.dumps(gw.split(model, example, after=["down_blocks.0"]))))
    arguments = torch.randn(3, 3, 4, 4), torch.tensor([1, 5, 9])
    output, expected = chain(*arguments), model(*arguments)
    assert type(output) is type(expected)
    assert_bit_equal(output.sample, expected.sample)
    assert_same_step(chain, model, *arguments)


class Branching(nn.Module):
    def __init__(self, condition, other):
        super().__init__()
        self.layer, self.condition, self.other = nn.Linear(4, 4), condition, other

    def forward(self, x):
        hidden = self.layer(x)
        return self.other(hidden) if self.condition(self, hidden) else hidden * 2


@pytest.mark.parametrize(
    "condition",
    [
        lambda *_: torch.is_grad_enabled(),
        lambda *_: torch.is_inference_mode_enabled(),
        lambda _, hidden: hidden.requires_grad,
        lambda module, _: not module.training and not torch.is_grad_enabled(),
    ],
)
def test_a_branch_on_the_grad_mode_is_refused_if_it_changes_the_result(condition):
    x = torch.randn(3, 4)
    with pytest.raises(gw.GraphError, match=r"another result without grad mode.*self\.training"):
        gw.stage(Branching(condition, torch.tanh), x, free=())
    module = Branching(condition, lambda hidden: hidden + hidden).eval()
    stage = gw.stage(module, x, free=())
    with torch.no_grad():
        assert torch.equal(stage(x), module(x))


def test_a_stage_that_would_miss_a_branch_on_autocast_refuses_to_run_under_it():
    x = torch.randn(3, 4)
    module = Branching(lambda *_: torch.is_autocast_enabled("cpu"), lambda hidden: hidden * 3)
    stage = gw.loads(gw.dumps(gw.stage(module, x, free=())))
    assert torch.equal(stage(x), module(x))
    with torch.autocast("cpu"), pytest.raises(gw.GraphError, match="when autocast is on"):
        stage(x)
    assert torch.get_autocast_dtype("cpu") == torch.bfloat16


def test_a_block_of_autocast_in_the_forward_is_no_such_branch():
    class Mixed(nn.Linear):
        def forward(self, x):
            with torch.autocast("cpu"):
                return super().forward(x)

    x, module = torch.randn(3, 4), Mixed(4, 4)
    stage = gw.stage(module, x, free=())
    with torch.autocast("cpu"):
        assert torch.equal(stage(x), module(x))


def test_a_weight_of_zeros_does_not_hide_such_a_branch():
    module = Branching(lambda *_: torch.is_grad_enabled(), lambda hidden: hidden * 3)
    for weight in module.parameters():
        nn.init.zeros_(weight)
    with pytest.raises(gw.GraphError, match="another result without grad mode"):
        gw.stage(module, torch.randn(3, 4), free=())
    stage = gw.stage(module.layer, torch.randn(3, 4))
    assert not any(weight.any() for weight in stage.parameters())


@pytest.mark.parametrize(
    ("condition", "other", "where"),
    [
        (lambda module, _: not module.layer.weight.requires_grad, torch.tanh, "output"),
        (
            lambda module, _: not module.layer.weight.requires_grad,
            lambda hidden: hidden.detach() * 2,
            "the gradient of x",
        ),
    ],
)
def test_a_branch_on_a_frozen_weight_is_refused(condition, other, where):
    module = Branching(condition, other).requires_grad_(False)
    with pytest.raises(gw.GraphError, match=f"another result .* in {where}, .*requires_grad"):
        gw.stage(module, torch.randn(3, 4), free=())


def test_an_output_requires_grad_only_where_the_module_s_does():
    module, x = Lambda(lambda m, x: (m.fc(x), m.fc(x).detach(), x * 2)), torch.randn(3, 4)
    stage = gw.stage(module.requires_grad_(False), x, free=())
    for weights, inputs in itertools.product([False, True], repeat=2):
        x.requires_grad_(inputs)
        ours, theirs = (m.requires_grad_(weights)(x) for m in (stage, module))
        assert [each.requires_grad for each in ours] == [each.requires_grad for each in theirs]


class Pooled(nn.Module):
    def __init__(self, pool, **options):
        super().__init__()
        layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
        self.encoder, self.pool = nn.TransformerEncoder(layer, 1, **options), pool

    def forward(self, x, padding):
        return self.pool(self.encoder(x, src_key_padding_mask=padding))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_s_padded_positions_must_not_reach_the_output():
    example = torch.randn(2, 3, 4), torch.tensor([[False, False, False], [False, False, True]])
    mean, first = (lambda hidden: hidden.mean(1)), (lambda hidden: hidden[:, 0])
    with pytest.raises(gw.GraphError, match=r"padded positions.*enable_nested_tensor=False"):
        gw.stage(Pooled(mean), example, free=())
    with pytest.warns(UserWarning, match="Give an example with padding"):
        gw.stage(Pooled(mean), (example[0], torch.zeros_like(example[1])), free=())
    for module in Pooled(first), Pooled(mean, enable_nested_tensor=False):
        stage = gw.stage(module.eval(), example, free=())
        with torch.no_grad():
            torch.testing.assert_close(stage(*example), module(*example))
