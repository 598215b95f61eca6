import io
import math

import pytest
import torch

import gradwire as gw
from support.compare import assert_bit_equal

LOSSY = ["fp16", "bf16", "int8", "rot8", "rot4"]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
GROUP = 128


def across(value, codec, **options):
    return gw.loads(gw.dumps(value, graph=False, codec=codec, **options))


def across_exponents(dtype, groups=2000):
    """Each group has a scale of its own, from below float32's subnormals to the largest finite."""
    largest = min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)
    scales = torch.logspace(-152, math.log2(largest), groups, 2, dtype=torch.float64)
    x = (torch.rand(groups, GROUP, dtype=torch.float64) * 2 - 1) * scales[:, None]
    x[-1, :2] = torch.tensor([largest, -largest])
    return x.to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("codec", "narrow"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_a_cast_is_torchs_own(codec, narrow, dtype):
    x = across_exponents(dtype).view(-1)[3:]
    assert_bit_equal(across(x, codec), x.float().to(narrow).to(dtype))


@pytest.mark.parametrize(
    ("codec", "relative", "absolute", "largest"),
    [("fp16", 2**-11, 2**-25, 65519), ("bf16", 2**-8, 2**-134, 3.39e38)],
)
def test_a_cast_keeps_its_error_bound(codec, relative, absolute, largest):
    x = across_exponents(torch.float32).clamp(-largest, largest)
    error = (across(x, codec).double() - x).abs()
    assert (error <= (x.double().abs() * relative).clamp(min=absolute)).all()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_int8_keeps_its_error_bound(dtype):
    x = across_exponents(dtype)
    received = across(x, "int8")
    assert received.dtype == dtype
    bound = x.double().abs().amax(1, keepdim=True).clamp(min=2**-119) / 251
    if dtype.itemsize == 2:
        bound = 2 * bound
    assert ((received.double() - x.double()).abs() <= bound).all()


@pytest.mark.parametrize("codec", LOSSY)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_zeros_infinities_and_nan_stay_in_place(codec, dtype):
    x = torch.randn(1000, dtype=dtype).relu()
    x[[0, 130, 999]] = torch.tensor([math.inf, math.nan, -math.inf], dtype=dtype)
    x[256:384] = math.nan
    received = across(x, codec)
    tolerance = 0.4 if codec == "rot4" else 0.04
    torch.testing.assert_close(received, x, rtol=0, atol=tolerance, equal_nan=True)
    assert (received[x == 0] == 0).all()


def test_fp16_shows_overflow_to_a_loss_scaler():
    assert across(torch.full((100,), 65520.0), "fp16").isposinf().all()


@pytest.mark.parametrize(
    ("codec", "share"),
    [("fp16", 0.5), ("bf16", 0.5), ("int8", 33 / 128), ("rot8", 135 / 512), ("rot4", 71 / 512)],
)
def test_sizes_and_streams(codec, share):
    x = torch.randn(1_500_001)
    file = io.BytesIO()
    gw.save(x, file, graph=False, codec=codec)
    assert 0 < file.tell() - share * x.nbytes < 512
    file.seek(0)
    assert_bit_equal(gw.load(file), across(x, codec))


@pytest.mark.parametrize("codec", LOSSY)
def test_only_activations_change(codec):
    model = torch.nn.BatchNorm1d(1000)
    activation = model(torch.randn(4, 1000))
    activation.square().sum().backward(retain_graph=True)
    torch.nn.init.normal_(model.weight)
    named, mixed = torch.randn(2, 1000)
    exact = {
        "weight": model.weight,
        "view of a weight": model.weight.detach()[10:],
        "named": named,
        "labels": torch.randint(2**40, (1000,)),
        "complex": torch.randn(1000, dtype=torch.cfloat),
        "loss": torch.randn(()),
        "two dtypes": [mixed, mixed.view(torch.int32)],
    }
    received = across((exact, activation), codec, model=model, names={"named": named})
    assert_bit_equal(received[0], exact)
    assert_bit_equal(received[0]["weight"].grad, model.weight.grad)
    assert not torch.equal(received[1], activation)


def test_bytes_between_views_do_not_widen_the_error():
    x = torch.randn(300, 100)
    x[:, 90:] = 1e30
    views = [x[:, :80], x[:, 10:90], x[1:, 5:85]]
    torch.testing.assert_close(across(views, "int8"), views, rtol=0, atol=0.03)


@pytest.mark.parametrize("codec", LOSSY)
def test_a_graph_and_its_reply_stay_exact(codec):
    x = torch.randn(1000, requires_grad=True)
    y = x.sin()
    with pytest.warns(UserWarning, match="graph=False"):
        received = gw.loads(gw.dumps(y, codec=codec))
    assert_bit_equal(received, y)
    received.sum().backward()
    gw.backward(y, gw.dumps_grads(received, codec=codec))
    assert_bit_equal(x.grad, x.cos())


@pytest.mark.parametrize("codec", LOSSY)
def test_the_reply_across_a_cut_is_coded(codec):
    x = torch.randn(10_000, requires_grad=True)
    gradient = torch.randn(10_000)
    sent = x + 1
    received = across(sent, codec)
    received.backward(gradient)
    reply = gw.dumps_grads(received, codec=codec)
    assert len(reply) < 0.52 * x.nbytes
    gw.backward(sent, reply)
    assert_bit_equal(x.grad, across(gradient, codec))
