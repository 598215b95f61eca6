"""What `diff` says of pairs of runs whose difference is known."""

import copy
import inspect
import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import gradwire as gw
from support.steps import Apply, X, kernel, mlp, place_of, recorded, train

BF16 = torch.bfloat16
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=["float32", "bfloat16"])


def assert_harmless(a, b):
    for found in gw.diff(a, b), gw.diff(b, a):
        assert found.kind in ("equal", "rounding"), found
        assert (found.op, found.undecided) == (None, None)


@pytest.mark.parametrize("values", [False, True])
def test_the_same_run_twice_is_equal(values):
    found = gw.diff(recorded(mlp(), values=values), recorded(mlp(), values=values))
    assert place_of(found) == ("equal", None, None, None)
    assert ("No values were recorded" in str(found)) != values


def test_other_ops_with_the_same_bits_are_equal():
    other = mlp(lambda x: x.clone().t().tanh_().t())
    assert gw.diff(recorded(mlp()), recorded(other, values=False)).kind == "equal"


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, BF16])
def test_another_dtype_is_rounding_from_the_first_layer_on(dtype):
    found = gw.diff(recorded(mlp()), recorded(mlp(dtype=dtype)))
    assert (found.kind, found.phase, found.op) == ("rounding", "forward", None)
    assert found.module == "0"


def test_two_half_precisions_are_rounding():
    assert_harmless(recorded(mlp(dtype=torch.float16)), recorded(mlp(dtype=BF16)))


def test_another_formula_is_rounding_where_the_bits_first_differ():
    found = gw.diff(recorded(mlp()), recorded(mlp(lambda x: 2 * (2 * x).sigmoid() - 1)))
    assert place_of(found) == ("rounding", "forward", "1", None)


@each_dtype
def test_a_setting_is_shown_beside_the_other_runs_with_its_line(dtype):
    def approximate(x):
        return functional.gelu(x, approximate="tanh")

    found = gw.diff(recorded(mlp(functional.gelu)), recorded(mlp(approximate, dtype)))
    assert place_of(found) == ("program", "forward", "1", "gelu")
    assert (found.file, found.line) == (__file__, inspect.getsourcelines(approximate)[1] + 1)
    assert "gelu(approximate='none')" in str(found)
    assert "gelu(approximate='tanh')" in str(found)
    h = mlp(dtype=torch.float64)[0](X.double())
    size = (approximate(h) - functional.gelu(h)).norm() / functional.gelu(h).norm()
    assert found.to_dict()["size"] == pytest.approx(size.item(), rel=0.6)
    assert (found.to_dict()["noise"] > size) == (dtype == BF16)


@each_dtype
@pytest.mark.parametrize(
    ("middle", "op"),
    [
        (torch.sin, "sin"),
        (lambda x: x.tanh() * 1.00001, "mul"),
        (lambda x: x.tanh().flip(1), "flip"),
        (lambda x: x.tanh().t().reshape(8, 16), None),
        (lambda x: x, None),
    ],
    ids=["replaced", "added", "flipped", "transposed", "missing"],
)
def test_an_op_that_differs_is_found(middle, op, dtype):
    found = gw.diff(recorded(mlp()), recorded(mlp(middle, dtype)))
    assert (found.kind, found.phase) == ("program", "forward")
    assert found.module == "1"
    assert found.op == op or op is None


def test_a_difference_that_a_later_norm_hides_is_found():
    def normed(middle):
        model = mlp(middle)
        model[2] = nn.LayerNorm(16)
        return recorded(model)

    found = gw.diff(normed(torch.tanh), normed(lambda x: x.tanh() + 0.01))
    assert place_of(found) == ("program", "forward", "1", "add")


class Port(nn.Module):
    """The network of `mlp`, with other names, transposed weights and its features first."""

    def __init__(self, source, slope=1.0):
        super().__init__()
        self.matrices = nn.ParameterList(source[at].weight.detach().t().clone() for at in (0, 2, 4))
        self.offsets = nn.ParameterList(source[at].bias.detach().clone() for at in (0, 2, 4))
        self.first, self.second = Apply(torch.tanh), Apply(lambda x: x * (slope * x).sigmoid())

    def forward(self, batch):
        h = batch.t()
        for matrix, offset, then in zip(
            self.matrices, self.offsets, (self.first, self.second, torch.t), strict=True
        ):
            h = then(matrix.t() @ h + offset[:, None])
        return h


def with_adam(model):
    return recorded(model, torch.optim.Adam(model.parameters()))


@each_dtype
def test_a_port_with_other_names_and_layouts(dtype):
    assert_harmless(with_adam(mlp()), with_adam(Port(mlp()).to(dtype)))
    found = gw.diff(with_adam(mlp()), with_adam(Port(mlp(), slope=1.0001).to(dtype)))
    assert place_of(found)[:3] == ("program", "forward", "second")


class Attention(nn.Module):
    """`nn.MultiheadAttention` with its projections apart."""

    def __init__(self, source, scale=0.5):
        super().__init__()
        self.scale, self.projections = scale, nn.ModuleList(nn.Linear(16, 16) for _ in range(3))
        parts = source.in_proj_weight.chunk(3), source.in_proj_bias.chunk(3)
        for layer, weight, bias in zip(self.projections, *parts, strict=True):
            layer.load_state_dict({"weight": weight, "bias": bias})
        self.output = copy.deepcopy(source.out_proj)

    def forward(self, x):
        q, k, v = (layer(x).view(2, 4, 4, 4).transpose(1, 2) for layer in self.projections)
        mixed = (q @ k.mT * self.scale).softmax(-1) @ v
        return self.output(mixed.transpose(1, 2).flatten(2))


@each_dtype
def test_joined_weights_against_separate_ones(dtype):
    class Joined(nn.MultiheadAttention):
        def forward(self, x):
            return super().forward(x, x, x, need_weights=False)[0]

    def run(model):
        return recorded(model, torch.optim.Adam(model.parameters()), X.view(2, 4, 16))

    source = Joined(16, 4, batch_first=True)
    same, other = Attention(source).to(dtype), Attention(source, 0.5001).to(dtype)
    a = run(source)
    assert_harmless(a, run(same))
    assert place_of(gw.diff(a, run(other)))[:3] == ("program", "forward", "")


@pytest.mark.parametrize("joins_weights", [True, False])
def test_gradients_that_are_views_of_joined_or_transposed_ones(joins_weights):
    class Parts(nn.Module):
        def __init__(self, weight, count):
            super().__init__()
            self.parts = nn.ParameterList(part.clone() for part in weight.chunk(count))

        def forward(self, x):
            if joins_weights:
                return x @ torch.cat([*self.parts]).T
            return torch.cat([x @ part.T for part in self.parts], 1)

    weight = torch.randn(4, 16)
    whole, halves, wrong = (Parts(weight, count) for count in (1, 2, 2))
    wrong.parts[1].register_hook(lambda gradient: gradient * 1.001)
    a = recorded(whole)
    assert_harmless(a, recorded(halves))
    assert place_of(gw.diff(a, recorded(wrong)))[:2] == ("program", "backward")


def test_what_b_lacks_is_put_in_a_module_of_b():
    skipping, frozen = nn.Sequential(mlp(lambda x: x)), nn.Sequential(mlp())
    frozen[0][2].weight.requires_grad_(False)
    assert gw.diff(recorded(mlp()), recorded(skipping)).module == "0.1"
    assert gw.diff(recorded(mlp()), recorded(frozen)).module == "0.2"


def test_names_that_have_shifted_are_not_taken_for_the_same_weights():
    assert_harmless(recorded(mlp()), recorded(nn.Sequential(nn.Identity(), nn.Identity(), *mlp())))


@each_dtype
def test_a_weight_that_differs_is_named(dtype):
    other = mlp()
    other[2].weight.data[3, 3] *= 1.02
    found = gw.diff(recorded(mlp()), recorded(other.to(dtype)))
    assert (found.kind, found.name, found.module, found.op) == ("input", "2.weight", "2", None)
    renamed = gw.diff(recorded(mlp()), recorded(nn.Sequential(other)))
    assert (renamed.kind, renamed.name) == ("input", "0.2.weight")


def test_swapped_weights_are_an_input():
    other = mlp()
    other[0], other[2] = other[2], other[0]
    assert gw.diff(recorded(mlp()), recorded(other)).kind == "input"


@pytest.mark.parametrize("x", [X + 1e-6, X.flip(0), X[:4]], ids=["near", "shuffled", "shorter"])
def test_an_argument_that_differs_is_named(x):
    found = gw.diff(recorded(mlp()), recorded(mlp(), x=x))
    assert (found.kind, found.name) == ("input", "input")


def test_labels_that_differ_are_an_input():
    def run(labels):
        with gw.record(model := mlp()) as record:
            functional.cross_entropy(model(X), labels).backward()
        return record

    labels = torch.arange(8) % 4
    found = gw.diff(run(labels), run(labels.roll(1)))
    assert (found.kind, found.name) == ("input", "an unnamed input of shape [8]")


def test_a_program_that_differs_before_an_input_does_comes_first():
    other = mlp(torch.sin)
    other[4].bias.data += 1
    assert place_of(gw.diff(recorded(mlp()), recorded(other))) == ("program", "forward", "1", "sin")


@each_dtype
def test_dropout_is_compared_by_its_draws(dtype):
    a = recorded(mlp(nn.Dropout(0.3)))
    assert_harmless(a, recorded(mlp(nn.Dropout(0.3), dtype)))
    reseeded = mlp(lambda x: (torch.manual_seed(5), functional.dropout(x, 0.3))[1], dtype)
    found = gw.diff(a, recorded(reseeded))
    assert (found.kind, found.module) == ("input", "1")
    assert "draw" in found.name
    found = gw.diff(a, recorded(mlp(nn.Dropout(0.5), dtype)))
    assert place_of(found) == ("program", "forward", "1", "bernoulli_")
    assert gw.diff(a, recorded(mlp(nn.Dropout(0.3), dtype).eval())).module == "1"


def test_runs_that_share_nothing_say_so():
    other = nn.Sequential(nn.Linear(5, 3))
    found = gw.diff(recorded(mlp()), recorded(other, x=torch.randn(2, 5)))
    assert found.kind == "input"
    assert "share no" in found.undecided
    assert str(found).startswith("Cannot tell")


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpoints_change_nothing(reentrant):
    def block(gain, checkpoints):
        class Gain(torch.autograd.Function):
            forward = staticmethod(lambda _, x: x.clone())
            backward = staticmethod(lambda _, gradient: gradient * gain)

        inner = nn.Sequential(nn.Dropout(0.2), nn.Tanh(), Apply(Gain.apply))
        outer = Apply(
            lambda x: checkpoint(inner, x, use_reentrant=reentrant) if checkpoints else inner(x)
        )
        outer.inner = inner
        return recorded(mlp(outer))

    assert gw.diff(block(1.0, False), block(1.0, True)).kind == "equal"
    found = gw.diff(block(1.0, False), block(0.9999, True))
    assert place_of(found) == ("program", "backward", "1.inner.2", "mul")


@each_dtype
def test_a_hook_is_blamed_with_its_own_line(dtype):
    def scale(gradient):
        return gradient * 0.9999

    def hooked(x):
        (y := x.tanh()).register_hook(scale)
        return y

    found = gw.diff(recorded(mlp()), recorded(mlp(hooked, dtype)))
    assert place_of(found) == ("program", "backward", "1", "mul")
    assert found.line == inspect.getsourcelines(scale)[1] + 1


def test_a_gradient_that_is_cut_off_is_found():
    a = recorded(mlp(lambda x: x.tanh() + x.sin()))
    for middle in lambda x: x.tanh() + x.sin().detach(), lambda x: (x.tanh() + x.sin()).detach():
        assert place_of(gw.diff(a, recorded(mlp(middle))))[:3] == ("program", "backward", "1")


def test_gradients_from_autograd_grad_are_compared():
    def run(middle):
        with gw.record(model := mlp(middle)) as record:
            torch.autograd.grad(model(X).sum(), [model[0].weight])
        return record

    found = gw.diff(run(torch.tanh), run(lambda x: x + (x.tanh() - x).detach()))
    assert place_of(found)[:3] == ("program", "backward", "1")


OPTIMIZERS = {
    "SGD": {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01, "nesterov": True},
    "Adam": {"amsgrad": True},
    "AdamW": {},
    "Adagrad": {},
}


def stepped(name, dtype=torch.float32, steps=1, **options):
    model = mlp(nn.BatchNorm1d(16), dtype)
    optimizer = getattr(torch.optim, name)(model.parameters(), **OPTIMIZERS[name] | options)
    with gw.record(model, values=True) as record:
        for _ in range(steps):
            optimizer.zero_grad()
            train(model, optimizer)
    return record


@pytest.mark.parametrize("way", ["foreach", "fused"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_fused_optimizers_against_plain_ones(name, way):
    """The bias before the norm has a gradient of pure noise, which Adam magnifies."""
    a = stepped(name, steps=2)
    assert_harmless(a, stepped(name, steps=2, **{way: True}))
    found = gw.diff(a, stepped(name, steps=2, weight_decay=0.011, **{way: True}))
    assert (found.kind, found.phase) == ("program", "update")


def test_a_beta_that_only_changes_the_state_is_found():
    found = gw.diff(stepped("AdamW"), stepped("AdamW", BF16, betas=(0.91, 0.999)))
    assert (found.kind, found.phase, found.op) == ("program", "update", "lerp_")


def test_an_update_that_is_lost_in_bfloat16_is_listed_first():
    def run(dtype):
        model = mlp(dtype=dtype)
        return recorded(model, torch.optim.SGD(model.parameters(), 1e-5))

    found = gw.diff(run(torch.float32), run(BF16))
    worst = found.to_dict()["error_sources"][0]
    assert (found.kind, worst["run"], worst["phase"], worst["op"]) == (
        "rounding",
        "b",
        "update",
        "add_",
    )
    assert "lost in the weight" in str(found)


def test_an_update_by_hand_is_an_update():
    def run(rate):
        with gw.record(model := mlp()) as record:
            train(model)
            for weight in model.parameters():
                weight.data -= (rate if weight is model[2].bias else 0.1) * weight.grad
        return record

    assert place_of(gw.diff(run(0.1), run(0.1001))) == ("program", "update", "2", "mul")


@pytest.mark.parametrize("fused", [False, True])
def test_a_grad_scaler_and_clipping(fused):
    def run(scales, middle=torch.tanh, clip=0.01):
        model, scaler = mlp(middle), torch.amp.GradScaler("cpu", 1024, enabled=scales)
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
        with gw.record(model, values=True) as record:
            with torch.autocast("cpu", torch.float16, enabled=scales):
                loss = model(X).float().square().mean()
            scaler.scale(loss).backward()
            if clip:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            scaler.step(optimizer)
            scaler.update()
        return record

    def hooked(x):
        (y := x.tanh()).register_hook(lambda gradient: gradient * 0.999)
        return y

    assert_harmless(run(False), run(True))
    assert_harmless(run(False, clip=None), run(True, clip=None))
    assert place_of(gw.diff(run(False), run(True, hooked))) == ("program", "backward", "1", "mul")
    assert place_of(gw.diff(run(False), run(True, clip=0.0101)))[:2] == ("program", "update")


def test_what_only_one_run_logs_is_no_difference():
    with gw.record(model := mlp(dtype=BF16)) as logging:
        loss = train(model)
        history = [loss.item(), model[0].weight.grad.norm(), (model[0].weight > 0).sum()]
    assert len(history) == 3
    assert_harmless(recorded(mlp()), logging)


@pytest.mark.parametrize("change", [lambda loss: loss + 1, lambda loss: loss * 1.0001])
def test_a_loss_that_differs_lies_outside_the_model(change):
    with gw.record(model := mlp()) as other:
        change(model(X).square().mean()).backward()
    assert place_of(gw.diff(recorded(mlp()), other))[:3] == ("program", "forward", None)


def test_a_run_without_a_backward_is_not_called_rounding():
    with gw.record(model := mlp()) as forward:
        model(X).square().mean()
    found = gw.diff(recorded(mlp()), forward)
    assert (found.kind, found.phase) == ("program", "backward")
    assert "b has no backward" in str(found)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_plain_functions_without_a_model_or_gradients(mode):
    def run(function, dtype=torch.float32):
        x = X.to(dtype)
        with mode(), gw.record(values=True) as record:
            function(functional.linear(x, x).float())
        return record

    a = run(lambda h: h.softmax(-1))
    assert_harmless(a, run(lambda h: (h - h.logsumexp(-1, True)).exp(), BF16))
    assert gw.diff(a, run(lambda h: (h * 1.0001).softmax(-1), BF16)).op == "mul"
    assert gw.diff(a, run(lambda h: h)).kind == "program"


@pytest.mark.parametrize(
    "middle",
    [
        lambda x: x.masked_fill(x.new_ones(8, 16).triu(1) > 0, torch.finfo(x.dtype).min).softmax(
            -1
        ),
        lambda x: x / (x.norm(dim=-1, keepdim=True) + torch.finfo(x.dtype).eps),
        lambda x: x / x.abs().sum().item(),
        lambda x: x * (1 / x.abs().sum().item()),
    ],
    ids=["min", "eps", "item", "reciprocal"],
)
@pytest.mark.parametrize("dtype", [torch.float16, BF16])
def test_constants_that_follow_from_the_dtype_are_rounding(middle, dtype):
    assert_harmless(recorded(mlp(middle)), recorded(mlp(middle, dtype)))


def test_a_constant_that_may_follow_from_an_item_is_not_blamed():
    def middle(x):
        return x * math.log(x.abs().sum().item())

    found = gw.diff(recorded(mlp(middle)), recorded(mlp(middle, BF16)))
    assert (found.kind, found.module, found.op) == ("program", "1", None)
    assert ".item()" in found.undecided


class Router(nn.Module):
    """The second score is larger by less than bfloat16 can tell."""

    def __init__(self, how):
        super().__init__()
        self.how = how

    def forward(self, x):
        score = x[:, :1].abs() + 1
        scores = torch.cat([score, score * 1.0001], 1)
        if self.how == "python":
            return x.sin() if scores[0, 1] > scores[0, 0] else x.cos()
        choice = scores.argmax(1)
        if self.how == "where":
            return torch.where(choice[:, None] == 1, x.sin(), x.cos())
        output = torch.zeros_like(x)
        for expert, function in enumerate((torch.cos, torch.sin)):
            (rows,) = torch.where(choice == expert)
            output.index_add_(0, rows, function(x[rows]))
        return output


@pytest.mark.parametrize("how", ["python", "rows"])
def test_a_branch_that_rounding_tipped_is_reported_as_such(how):
    found = gw.diff(recorded(mlp(Router(how))), recorded(mlp(Router(how), BF16)))
    assert (found.kind, found.module, found.op) == ("program", "1", None)
    assert "different branches" in found.undecided


def test_a_tipped_choice_that_changes_no_shape_is_looked_past():
    a, other = recorded(mlp(Router("where"))), mlp(Router("where"), BF16)
    assert_harmless(a, recorded(copy.deepcopy(other)))
    other[3] = nn.Mish()
    assert place_of(gw.diff(a, recorded(other))) == ("program", "forward", "3", "mish")


def test_a_wrong_choice_is_a_kernel_and_not_a_tipped_one():
    def middle(x):
        return x - x.gather(1, x.argmax(1, keepdim=True))

    right = recorded(mlp(middle))
    with kernel("argmax", lambda x, dim, keepdim: x.argmin(dim, keepdim)):
        broken, without_values = recorded(mlp(middle)), recorded(mlp(middle), values=False)
    assert place_of(gw.diff(right, broken)) == ("kernel", "forward", "1", "argmax")
    assert place_of(gw.diff(right, without_values))[:3] == ("program", "forward", "1")


@pytest.mark.parametrize("scale", [1, 1e-3])
def test_an_epsilon_that_torch_rounds_to_float32_is_the_same_one(scale):
    by_hand = mlp(lambda x: (h := x * scale) * (h.square().mean(-1, True) + 1e-5).rsqrt())
    built_in = mlp(lambda x: functional.rms_norm(x * scale, (16,), eps=1e-5), BF16)
    assert_harmless(with_adam(by_hand), with_adam(built_in))


def test_a_module_that_is_given_the_wrong_tensor_is_its_callers_fault():
    def run(wiring):
        inner = nn.ModuleList([nn.Tanh(), nn.Softplus()])
        outer = Apply(lambda x: wiring(x, inner[0](x), inner[1]))
        outer.inner = inner
        return recorded(mlp(outer))

    found = gw.diff(
        run(lambda x, h, last: x + h + last(h)), run(lambda x, h, last: x + h + last(x))
    )
    assert place_of(found) == ("program", "forward", "1", None)
    assert "given different tensors" in str(found)


def test_micro_batches_are_compared_by_their_gradients():
    def accumulated(divisor):
        with gw.record(model := mlp(dtype=BF16)) as record:
            for part in X.to(BF16).split(4):
                (model(part).square().mean() / divisor).backward()
        return record

    assert_harmless(recorded(mlp()), accumulated(2))
    found = gw.diff(recorded(mlp()), accumulated(1))
    assert (found.kind, found.op) == ("program", None)
    assert "different number of times" in found.undecided


def test_an_epsilon_below_the_tolerance_is_found():
    a, b = (recorded(mlp(nn.LayerNorm(16, eps), BF16)) for eps in (1e-12, 2e-12))
    assert place_of(gw.diff(a, b)) == ("program", "forward", "1", "native_layer_norm")


def test_runs_with_the_same_nan_are_compared_around_it():
    a = recorded(mlp(torch.sqrt))
    assert_harmless(a, recorded(mlp(torch.sqrt, torch.float64)))
    assert place_of(gw.diff(a, recorded(mlp(torch.log)))) == ("program", "forward", "1", "log")


def test_an_overflow_is_rounding_and_is_named():
    def middle(x):
        return (x * 20).exp().log1p()

    found = gw.diff(recorded(mlp(middle)), recorded(mlp(middle, torch.float16)))
    worst = found.to_dict()["error_sources"][0]
    assert (found.kind, worst["op"], worst["module"]) == ("rounding", "exp", "1")
    assert found.overflows
    assert str(found).startswith("Rounding that ends in NaN or infinity")


def test_an_overflow_that_reaches_no_result_is_only_rounding():
    def middle(x):
        return x * (x.detach() * 20).exp().clamp(max=1)

    found = gw.diff(recorded(mlp(middle)), recorded(mlp(middle, torch.float16)))
    assert "NaN or infinite, but finite in float64" in str(found)
    assert str(found).startswith("Only rounding")
    assert not found.overflows


@pytest.mark.parametrize(
    ("name", "wrong", "place"),
    [
        ("tanh", lambda x: 2.0002 * (2 * x).sigmoid() - 1.0001, ("forward", "1", "tanh")),
        (
            "tanh",
            lambda x: (2 * (2 * x).sigmoid() - 1).index_fill(1, torch.tensor([3]), math.nan),
            ("forward", "1", "tanh"),
        ),
        ("tanh_backward", lambda g, y: g * (1.0001 - y * y), ("backward", "1", "tanh_backward")),
        ("sqrt", lambda x: x.rsqrt().reciprocal() * 1.0001, ("update", "0", "sqrt")),
    ],
    ids=["forward", "nan", "backward", "update"],
)
def test_a_wrong_kernel_is_found_with_one_run_or_two(name, wrong, place):
    right = with_adam(mlp())
    with kernel(name, wrong):
        broken = with_adam(mlp())
    for runs in [broken], [right, broken], [broken, right], [gw.replay(broken), broken]:
        assert place_of(gw.diff(*runs)) == ("kernel", *place)
    assert gw.diff(right).kind == "rounding"


@each_dtype
@pytest.mark.parametrize(
    "middle",
    [
        lambda x: (x + 1000) - 1000,
        lambda x: functional.layer_norm(x + 300, (16,)),
        lambda x: functional.gelu(x - 5),
        lambda x: functional.elu(x * 1e-4),
        lambda x: (x * 50).log_softmax(-1),
        lambda x: x + x.repeat(1, 4096).cumsum(1)[:, -16:] * 1e-4,
        lambda x: (
            x + x.new_zeros(1, 16).index_add(0, torch.zeros(4096).long(), x.abs().repeat(512, 1))
        ),
        lambda x: x + torch.linalg.inv(x.float().t() @ x.float() + 1e-4 * torch.eye(16))[:8].to(x),
    ],
    ids=["difference", "norm", "gelu", "elu", "softmax", "cumsum", "index_add", "inverse"],
)
def test_cancellation_and_long_sums_are_no_wrong_kernels(middle, dtype):
    assert gw.diff(recorded(mlp(middle, dtype))).kind == "rounding"


def test_swapped_arguments_are_found_at_their_op():
    def attend(order):
        def middle(x):
            parts = [part.view(1, 8, 2, 2).transpose(1, 2) for part in x.split(4, 1)]
            output = functional.scaled_dot_product_attention(*(parts[at] for at in order))
            return x + output.transpose(1, 2).reshape(8, 4).repeat(1, 4)

        return recorded(mlp(middle))

    found = gw.diff(attend([0, 1, 2]), attend([0, 2, 1]))
    assert (found.kind, found.module, found.undecided) == ("program", "1", None)
    assert "attention" in found.to_dict()["ops"][1]["op"]


def test_an_empty_record_is_not_called_equal():
    with gw.record() as empty:
        pass
    with pytest.raises(gw.GraphError, match="run b computes nothing"):
        gw.diff(recorded(mlp()), empty)


def test_one_run_needs_values():
    with pytest.raises(gw.GraphError, match="values=True"):
        gw.diff(recorded(mlp(), values=False))
