"""What docs/codecs.md promises of "rot8" and "rot4"."""

import math

import pytest
import torch

import gradwire as gw

pytestmark = pytest.mark.parametrize("codec", ["rot8", "rot4"])
each_dtype = pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str
)

TILE = 128
DIVISOR = {"rot8": 250, "rot4": 14.8}
DIVISOR_BESIDE_SPECIALS = {"rot8": 250, "rot4": 12.8}


def across(x, codec):
    return gw.loads(gw.dumps(x, graph=False, codec=codec))


def tiles_of(x):
    return torch.nn.functional.pad(x.double().flatten(), (0, -x.numel() % TILE)).view(-1, TILE)


def bound_of(x, divisor):
    second = tiles_of(x).nan_to_num(0, 0, 0).abs().topk(2).values[:, 1]
    return second.clamp(min=2**-115) / divisor * (2 if x.itemsize == 2 else 1)


def assert_within_bound(x, codec):
    received = across(x, codec)
    assert (received.dtype, received.shape) == (x.dtype, x.shape)
    sent, errors = tiles_of(x), tiles_of(received) - tiles_of(x)
    assert (errors.square().mean(1).sqrt() <= bound_of(x, DIVISOR[codec])).all()
    assert (errors.gather(1, sent.abs().argmax(1, keepdim=True)) == 0).all()


def many_kinds_at_every_scale(dtype):
    """From below float32's subnormals to the largest finite value, as exact float32 values."""
    largest = min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)
    noise = torch.randn(600, TILE, dtype=torch.float64)
    kinds = torch.stack([noise, noise**5, noise.relu(), noise.sign(), noise + 30, noise * 0 + 1])
    kinds /= kinds.abs().amax(2, keepdim=True)
    scales = torch.logspace(-152, math.log2(largest), len(noise), 2, dtype=torch.float64)
    return (kinds * scales[:, None]).clamp(-largest, largest).float().to(dtype)


@each_dtype
def test_the_error_bound_holds_at_every_scale(codec, dtype):
    assert_within_bound(many_kinds_at_every_scale(dtype), codec)


@each_dtype
def test_the_error_bound_holds_at_every_length(codec, dtype):
    for count in [*range(1, 300), 1151, 4096, 4097, 8193, 300_001]:
        assert_within_bound((torch.randn(count) ** 3).to(dtype), codec)


@each_dtype
def test_values_at_the_end_of_the_range_stay_finite(codec, dtype):
    largest = min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)
    x = (torch.randn(500, TILE, dtype=torch.float64) ** 3 / 8).clamp(-1, 1) * largest
    assert across(x.to(dtype), codec).isfinite().all()


@each_dtype
def test_specials_stay_in_place_and_their_neighbours_keep_a_bound(codec, dtype):
    x = many_kinds_at_every_scale(dtype).view(-1, TILE)
    specials = torch.tensor([math.inf, -math.inf, math.nan], dtype=dtype)
    x.scatter_(1, torch.randint(TILE, (len(x), 3)), specials.expand(len(x), 3))
    x[:3], x[3, 0] = specials[:, None], math.nan
    received = across(x, codec)
    for test in torch.isnan, torch.isposinf, torch.isneginf:
        assert torch.equal(test(received), test(x))
    errors = (received.double() - x.double()).abs().where(x.isfinite(), 0)
    assert (errors <= bound_of(x, DIVISOR_BESIDE_SPECIALS[codec])[:, None]).all()


@pytest.mark.parametrize("value", [1, -1e4, torch.finfo(torch.float32).min])
def test_a_mask_keeps_its_zeros(codec, value):
    places = torch.arange(TILE)
    starts, ends = torch.combinations(torch.arange(TILE + 1)).t()[:, :, None]
    spans = (starts <= places) & (places < ends)
    scattered = torch.rand(2000, TILE) < torch.rand(2000, 1)
    mask = torch.cat([spans, ~spans, scattered]) * float(value)
    assert torch.equal(across(mask, codec) == 0, mask == 0)


def test_outlying_channels_cost_less_than_without_rotation(codec):
    x = torch.randn(64, 768)
    x[:, ::40] *= 30
    tiles = x.view(-1, TILE)
    steps = tiles.abs().amax(1, keepdim=True) / {"rot8": 127, "rot4": 7}[codec]
    plain_error = ((tiles / steps).round() * steps - tiles).norm()
    assert (across(x, codec) - x).norm() < 0.5 * plain_error
