"""A stage computes what its module does: outputs, gradients and state, bit for bit."""

import builtins
import copy
import random
import types

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwire as gw
from support.compare import assert_bit_equal
from support.models import Lstm, small_network, transformer_encoder
from support.stages import Lambda, assert_same_step


def reloaded(stage):
    return gw.loads(gw.dumps(stage))


def check_both_modes(module, *shapes, exact=True, **options):
    stage = reloaded(gw.stage(module, (torch.randn(shapes[0]),), **options))
    for mode in (True, False):
        for shape in shapes:
            assert_same_step(stage.train(mode), module.train(mode), torch.randn(shape), exact=exact)
    return stage


def test_making_a_stage_changes_nothing():
    model, x = small_network(), torch.randn(3, 4)
    model[1].eval()
    model[0].bias.requires_grad_(False)
    pending = model(x).sum()
    before = copy.deepcopy(model.state_dict())
    tensors = list(model.state_dict(keep_vars=True).values())
    generator = torch.get_rng_state()

    with torch.no_grad(), torch.autocast("cpu"):
        stage = gw.stage(model, x)

    assert_bit_equal(model.state_dict(), before)
    assert_bit_equal(stage.state_dict(), before)
    assert list(stage.state_dict()) == list(before)
    assert all(map(lambda a, b: a is b, model.state_dict(keep_vars=True).values(), tensors))
    assert torch.equal(torch.get_rng_state(), generator)
    assert [module.training for module in model] == [True, False, True, True, True]
    assert all(parameter.grad is None for parameter in model.parameters())
    assert not any(module._forward_hooks for module in model.modules())
    assert not stage.get_parameter("0.bias").requires_grad
    pending.backward()  # No version counter has moved.
    model.zero_grad()
    assert_same_step(reloaded(stage), model, x)  # In the mix of modes that it was made in.


def test_an_example_with_a_batch_of_one_gives_a_free_batch():
    model = nn.Sequential(nn.Conv1d(2, 3, 3), nn.BatchNorm1d(3), nn.ReLU(inplace=True))
    check_both_modes(model, (1, 2, 6), (40, 2, 6))


@pytest.mark.parametrize(("make", "width"), [(lambda: transformer_encoder(8, 1), 8), (Lstm, 16)])
def test_batch_and_length_are_free_on_request(make, width):
    sizes = [(2, 5), (1, 7), (3, 1), (1, 1)]
    module = make()
    stage = reloaded(gw.stage(module, torch.randn(2, 5, width), free=(0, 1)))
    for mode in (True, False):
        for size in sizes:
            assert_same_step(stage.train(mode), module.train(mode), torch.randn(*size, width))


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.fc(x) * 2 if x.shape[0] == 1 else m.fc(x),
        lambda m, x: m.fc(x).clamp(-100, 100) if x.shape[0] == 1 else m.fc(x),
        lambda m, x: (y := m.fc(x).squeeze()).softmax(y.dim() - 1),
    ],
    ids=["branch", "branch that the example cannot show", "squeeze"],
)
def test_a_batch_of_one_takes_its_own_path(forward):
    module = Lambda(forward)
    stage = check_both_modes(module, (3, 4), (1, 4))
    assert_same_step(stage, module, torch.randn(1, 4) * 1000)


def test_sizes_that_differ_in_the_example_are_independent():
    module = Lambda(lambda m, x, y: m.fc(x) @ y.t())
    stage = gw.stage(module, (torch.randn(2, 4), torch.randn(3, 4)), free=(0,))
    assert_same_step(stage, module, torch.randn(5, 4), torch.randn(1, 4))
    stage = gw.stage(module, (torch.randn(2, 4), torch.randn(2, 4)), free=(0,))
    with pytest.raises(gw.GraphError, match=r"expected shape \[.*=5, 4\], got \[1, 4\]"):
        stage(torch.randn(5, 4), torch.randn(1, 4))


def test_sizes_outside_the_trace_are_refused():
    stage = gw.stage(Lambda(lambda m, x: m.fc(x) if x.shape[0] < 8 else x), torch.randn(3, 4))
    assert stage(torch.randn(7, 4)).shape == (7, 4)
    with pytest.raises(gw.GraphError, match=r"traced for sizes where .*shape\[0\] < 8"):
        stage(torch.randn(8, 4))


def scaled_by_sizes(module, x):
    rows = x.shape[0]
    index = torch.arange(rows * 2, device=x.device)[::2] // 2
    return module.fc(x)[index].reshape(rows * 2, -1) / rows**0.5 + max(rows, 3) % 2


def frozen_half(module, x):
    with torch.no_grad():
        frozen = module.fc(x)
        with torch.enable_grad():
            live = module.fc(x)
    return frozen * live + module.fc(x).data


def with_autocast(module, x):
    with torch.autocast("cpu", torch.bfloat16):
        low = module.fc(x)
        with torch.autocast("cpu", enabled=False):
            high = module.fc(low.float())
    return low, high


def written_through_views(module, x):
    y = module.fc(x.relu_())
    y[:, :2] *= 3
    first, second = y.chunk(2, dim=1)
    return {"sum": first + second, "rest": [y, None, "text"]}


def writes_through_data(module, x):
    """autograd does not see these writes, so it lets the backward use the new values."""
    y = module.fc(x)
    module.fc.weight.data.clamp_(-0.3, 0.3)
    module.fc.bias.data *= 0.5
    return module.fc(y)


def samples(module, x):
    normal = torch.distributions.Normal(module.fc(x), x.exp())
    return normal.log_prob(normal.rsample() * 2)


@pytest.mark.parametrize(
    "forward",
    [
        writes_through_data,
        samples,
        scaled_by_sizes,
        frozen_half,
        with_autocast,
        written_through_views,
        lambda m, x: m.fc(x)[x > 0] * x.sum().item() + torch.tensor(2.0),
        lambda m, x: checkpoint(m.fc, x, use_reentrant=False),
    ],
)
def test_forwards(forward):
    check_both_modes(Lambda(forward), (3, 4), (6, 4), (1, 4))


class UsesLen(nn.Linear):
    def forward(self, x):
        return super().forward(x).view(len(x), len("ab"), -1) / len(x)


def test_len_leaves_the_batch_free():
    check_both_modes(UsesLen(4, 4), (3, 4), (6, 4), (1, 4))
    assert "len" not in globals()


def test_len_is_replaced_only_in_the_models_own_file():
    builtin, seen = len, set()

    class Spy(nn.Linear):
        def forward(self, x):
            seen.add(builtins.len)
            return super().forward(x) / len(x)

    gw.stage(Spy(4, 4), (torch.randn(3, 4),))
    assert seen == {builtin}


def test_len_leaves_the_batch_free_in_code_that_is_no_modules():
    scope = {"nn": nn, "__name__": "notebook"}
    exec("class Flat(nn.Module):\n def forward(self, x): return x.view(len(x), -1)", scope)
    check_both_modes(scope["Flat"](), (3, 2, 2), (6, 2, 2))
    assert "len" not in scope


def test_a_transformer_takes_any_mask():
    layer = nn.TransformerDecoderLayer(4, 2, 8, batch_first=True)
    module = Lambda(
        lambda m, x, mask: m.decoder(x, m.encoder(x, mask > 0), mask > 0),
        encoder=transformer_encoder(4, 1),
        decoder=nn.TransformerDecoder(layer, 1),
    )
    causal = torch.ones(3, 3, dtype=torch.long).triu(1)
    stage = gw.stage(module, (torch.randn(2, 3, 4), causal), free=())
    for mask in (causal, causal.t()):
        assert_same_step(stage, module, torch.randn(2, 3, 4), mask, exact=False)


def test_a_view_after_contiguous_takes_any_strides():
    module = Lambda(lambda m, x: m.fc(x.contiguous().view(-1, 2, 2).flatten(1)))
    assert_same_step(gw.stage(module, torch.randn(3, 4)), module, torch.randn(4, 5).t())


def running_average(module, x):
    y = module.fc(x)
    if module.training:
        module.average = 0.9 * module.average + 0.1 * y.detach().mean(0)
    return y - module.average


@pytest.mark.parametrize("registered", [True, False])
def test_state_that_the_forward_reassigns_is_carried(registered):
    module = Lambda(running_average)
    if registered:
        module.register_buffer("average", torch.zeros(4))
    else:
        module.average = torch.zeros(4)
    stage = gw.stage(module, torch.randn(3, 4))
    for _ in range(3):
        stage = reloaded(stage)
        assert_same_step(stage, module, torch.randn(5, 4))


def accumulates(module, x):
    y = x + module.total.add_(module.fc.bias)
    module.total.detach_()
    return y


def test_a_buffer_that_is_detached_in_place_keeps_no_history():
    module = Lambda(accumulates)
    module.register_buffer("total", torch.zeros(4))
    check_both_modes(module, (3, 4), (2, 4))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap", [nn.utils.weight_norm, nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm]
)
def test_reparametrized_layers(wrap):
    check_both_modes(wrap(nn.Linear(4, 4)), (3, 4), (2, 4))


def test_forward_hooks_are_carried():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    model[0].register_forward_hook(lambda module, args, output: output * 3)
    model.register_forward_pre_hook(lambda module, args: args[0] + 1)
    check_both_modes(model, (3, 4), (2, 4))


def test_sparse_gradients_and_renormalized_embeddings():
    module = nn.Embedding(9, 4, sparse=True, max_norm=1.0)
    stage = reloaded(gw.stage(module, torch.randint(9, (3, 2))))
    assert_same_step(stage, module, torch.randint(9, (5, 2)))


def test_a_frozen_module_makes_a_stage_that_can_be_unfrozen():
    module = Lambda(lambda m, x: m.fc(x)).requires_grad_(False)
    stage = reloaded(gw.stage(module, torch.randn(3, 4)))
    assert not stage(torch.randn(2, 4)).requires_grad
    assert_same_step(stage.requires_grad_(), module.requires_grad_(), torch.randn(2, 4))


class FrozenNorm(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[1].eval()
        return self


def test_a_train_method_that_freezes_batch_norm_is_followed():
    check_both_modes(FrozenNorm(*small_network()).train(), (3, 4), (1, 4))


def rms_norm(module, x):
    y = module.fc(x)
    wide = y.to(torch.float32)
    normal = (wide * wide.pow(2).mean(-1, keepdim=True).rsqrt()).to(y.dtype)
    floor = torch.full((4,), torch.finfo(y.dtype).min, dtype=y.dtype, device=y.device)
    return y + torch.maximum(normal, floor) * torch.tensor(0.1, dtype=y.dtype)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_stage_follows_a_change_of_dtype(dtype):
    module = Lambda(rms_norm)
    stage = reloaded(gw.stage(module, torch.randn(3, 4)))
    assert_same_step(stage.to(dtype), module.to(dtype), torch.randn(5, 4, dtype=dtype))


def test_a_stage_follows_a_change_of_device():
    stage = gw.stage(Lambda(rms_norm), torch.randn(3, 4))
    for moved in (gw.loads(gw.dumps(stage), map_location="meta"), stage.to("meta")):
        moved(torch.empty(5, 4, device="meta")).sum().backward()
        assert moved.fc.weight.grad.is_meta


def test_a_program_that_depends_on_the_dtype_keeps_to_its_own():
    module = Lambda(lambda m, x: m.fc(x).float() * (2 if x.dtype == torch.float64 else 1))
    stage = gw.stage(module, torch.randn(3, 4)).double()
    with pytest.raises(gw.GraphError, match=r"runs in torch\.float32 only"):
        stage(torch.randn(3, 4, dtype=torch.float64))


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x, extras, scale=1.0):
        return self.fc(x) * extras["mask"] * scale + extras["pair"][0]


def test_nested_and_keyword_arguments():
    def extras(rows):
        return {"mask": torch.rand(rows, 1) > 0.5, "pair": (torch.randn(4), None)}

    module = Masked()
    stage = reloaded(gw.stage(module, (torch.randn(3, 4), extras(3)), {"scale": 2.0}))
    x, given = torch.randn(5, 4), extras(5)
    expected = module(x, given, 2.0)
    assert_bit_equal(stage(x, given, 2.0), expected)
    assert_bit_equal(stage(extras=dict(reversed(given.items())), scale=2.0, x=x), expected)
    for arguments, message in [
        ((x, given, 3.0), "scale: the stage was made for 2.0, got 3.0"),
        ((x, given), r"expected \['x', 'extras', 'scale'\]"),
        ((x, extras(6), 2.0), r"extras\['mask'\]: expected shape \[.*=5, 1\], got \[6, 1\]"),
        ((x.long(), given, 2.0), "x: expected torch.float32, got torch.int64"),
        ((x[0], given, 2.0), r"x: expected shape .* got \[4\]"),
    ]:
        with pytest.raises(gw.GraphError, match=message):
            stage(*arguments)


def draws_in_python(module, x):
    return module.fc(x) * (2 if random.random() < 1e-9 else 1)


def counts_calls(module, x):
    module.calls += 1
    return module.fc(x) * min(1, module.calls // 100)


def remembers(module, x):
    module.last = module.fc(x) if module.last is None else module.fc(x + module.last.detach())
    return module.last


def counts_in_an_object(module, x):
    module.schedule.calls += 1
    return module.fc(x) * min(1, module.schedule.calls // 100)


def learns_from_its_first_batch(module, x):
    if module.last is None:
        module.last = x.detach().mean(0)
    return module.fc(x - module.last)


def grows(module, x):
    scale = 2 if module.seen.shape[0] > 100 else 1
    module.seen = torch.cat([module.seen, x.detach()])
    return module.fc(x) * scale


def hides_its_branch(module, x):
    try:
        return x if x.max() > 100 else module.fc(x)
    except Exception:
        return module.fc(x)


def hooks_its_activation(module, x):
    y = module.fc(x)
    if y.requires_grad:
        y.register_hook(torch.neg)
    return y


def hooks_its_node(module, x):
    y = module.fc(x)
    y.grad_fn.register_prehook(lambda gradients: (gradients[0].clamp(-99, 99),))
    return y


def saves_in_half_precision(module, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, torch.Tensor.float):
        return module.fc(x)


def assigns_data(module, x):
    module.fc.weight.data = module.fc.weight.data.sign()
    return module.fc(x)


OUTSIDE = torch.ones(4, requires_grad=True)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda m, x: m.fc(x) if x.sum() > 0 else x, r"depends on its data at .*x\.sum.*Remote"),
        (lambda m, x: torch.from_numpy(x.detach().numpy()), "cannot trace .*Remote"),
        (lambda m, x: x.view(int(x.shape[0]), 2, 2), r"fixes .*shape\[0\] at 3"),
        (lambda m, x: x * OUTSIDE, "requires grad but is not one of the module's parameters"),
        (lambda m, x: x * m.listed[0], "reaches fc.bias through a list"),
        (lambda m, x: x * m.listed[1].add_(1), "neither a parameter nor a buffer"),
        (lambda m, x: (x, object()), r"output\[1\] is a object"),
        (lambda m, x: torch.autograd.grad(m.fc(x).sum(), x), "runs autograd itself"),
        (lambda m, x: x * torch.rand(4, generator=m.generator), "Generator|generator"),
        (draws_in_python, "Python's or NumPy's random generator"),
        (counts_calls, "each call changes calls"),
        (remembers, "differs from the module in train mode, in output in a second call"),
        (counts_in_an_object, "each call changes schedule.calls"),
        (learns_from_its_first_batch, "in a second call.*run it once first"),
        (grows, r"changes the shape of seen from \[2, 4\]"),
        (hides_its_branch, r"depends on its data at .*x\.max"),
        (lambda m, x: m.norm(x), r"depends on its data at .* in norm \(BatchNorm1d\)"),
        (hooks_its_activation, "cannot carry the hook .*neg, registered at .*making.py"),
        (hooks_its_node, "cannot carry the hook on the grad_fn"),
        (saves_in_half_precision, "differs from the module .* the gradient of"),
        (assigns_data, r"assignment to \.data"),
    ],
)
def test_what_a_stage_cannot_carry_is_refused(forward, message, capfd):
    module = Lambda(forward, calls=0, last=None, generator=torch.Generator())
    module.schedule, module.seen = types.SimpleNamespace(calls=0), torch.zeros(2, 4)
    module.norm = nn.BatchNorm1d(4, momentum=None)
    module.listed = [module.fc.bias, torch.zeros(4)]
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(gw.GraphError, match=message):
        gw.stage(module, torch.randn(3, 4))
    assert_bit_equal(module.state_dict(), before)
    assert (module.calls, module.schedule.calls, module.last) == (0, 0, None)
    assert capfd.readouterr().err == ""


def clip(*arguments):
    return None


@pytest.mark.parametrize(
    ("register", "owner"),
    [
        (lambda model: model[0].register_full_backward_hook(clip), "0"),
        (lambda model: model.register_full_backward_pre_hook(clip), "the model"),
        (lambda model: model[4].weight.register_hook(clip), "4.weight"),
        (lambda model: model[0].bias.register_post_accumulate_grad_hook(clip), "0.bias"),
    ],
)
def test_backward_hooks_are_refused_by_name(register, owner):
    model = small_network()
    register(model)
    with pytest.raises(gw.GraphError, match=f"backward hook: clip on {owner}"):
        gw.stage(model, torch.randn(3, 4))


class MergesInEval(nn.Linear):
    def train(self, mode=True):
        self.weight.data += 0
        return super().train(mode)


class FreezesInTrain(nn.Linear):
    def train(self, mode=True):
        self.bias.requires_grad_(False)
        return super().train(mode)


def test_a_train_method_that_freezes_weights_must_have_run():
    module = FreezesInTrain(4, 4)
    with pytest.raises(gw.GraphError, match=r"train\(\) changes requires_grad of bias"):
        gw.stage(module, torch.randn(3, 4))
    check_both_modes(module.train(), (3, 4))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_bad_modules_and_arguments():
    x = torch.randn(3, 4)
    with pytest.raises(gw.GraphError, match=r"train\(\) changes a tensor"):
        gw.stage(MergesInEval(4, 4), x)
    with pytest.raises(gw.GraphError, match="not initialized"):
        gw.stage(nn.LazyLinear(4), x)
    with pytest.raises(gw.GraphError, match="1 is a Remote"):
        gw.stage(nn.Sequential(nn.ReLU(), gw.Remote("unix:never-connected")), x)
    with pytest.raises(gw.GraphError, match="0 is TorchScript"):
        gw.stage(nn.Sequential(torch.jit.script(nn.Linear(4, 4))), x)
    with pytest.raises(RuntimeError, match=r"doubled in input.shape\[0\], hx.shape\[0\]"):
        gw.stage(nn.GRU(4, 2, batch_first=True), (x[None], torch.zeros(1, 1, 2)))
    with pytest.raises(TypeError, match="not from function"):
        gw.stage(lambda x: x, x)
    with pytest.raises(gw.GraphError, match="input is a ndarray"):
        gw.stage(nn.Linear(4, 4), x.numpy())
    with pytest.raises(ValueError, match="dimension 2, which the example does not have"):
        gw.stage(nn.Linear(4, 4), x, free=(0, 2))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        gw.stage(nn.Linear(5, 4), x)
