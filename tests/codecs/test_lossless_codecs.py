import io

import pytest
import torch

import gradwire as gw
from support.compare import assert_bit_equal, bits
from support.processes import in_fresh_process

pytestmark = pytest.mark.parametrize("codec", ["sparse", "zstd"])

DTYPES = [torch.uint8, torch.float8_e5m2, torch.bfloat16, torch.float32, torch.int64, torch.cdouble]


def half_zero(count, dtype):
    """Random bit patterns, NaNs among them, with half of the elements zero."""
    noise = torch.randint(256, (count, dtype.itemsize), dtype=torch.uint8)
    return (noise * (torch.rand(count, 1) < 0.5)).view(dtype).view(count)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("count", [0, 1, 129, 4097, 300_001])
def test_every_bit_arrives(codec, dtype, count):
    x = half_zero(count, dtype)
    blob = gw.dumps(x, codec=codec)
    assert_bit_equal(gw.loads(blob), x)
    assert_bit_equal(gw.load(io.BytesIO(blob)), x)
    if count > 4000:
        assert len(blob) < 0.8 * len(gw.dumps(x))


def test_negative_zero_and_nan_payloads_are_values(codec):
    x = torch.zeros(1000, dtype=torch.int32)
    x[:4] = torch.tensor([-(2**31), 0x7F800001, -1, 1], dtype=torch.int32)
    blob = gw.dumps(x.view(torch.float32), codec=codec)
    assert len(blob) < 1000
    assert torch.equal(bits(gw.loads(blob)), bits(x))


@pytest.mark.parametrize("count", [1, 63, 1000, 100_000])
def test_noise_never_grows(codec, count):
    x = torch.randint(1, 256, (count,), dtype=torch.uint8)
    assert len(gw.dumps(x, codec=codec)) <= len(gw.dumps(x))


def test_views_keep_their_strides_and_overlaps(codec):
    x, y = torch.randn(2, 200, 300).relu().unbind()
    sent = [x.t(), x[3:], y[::3, 5:200:2], y[1, :1].expand(9), x[1::2, ::2]]
    blob = gw.dumps(sent, codec=codec)
    received = gw.loads(blob)
    assert len(blob) < 0.8 * len(gw.dumps(sent))
    assert_bit_equal(received, sent)
    assert received.pop(2).is_contiguous(), "its gaps are wide"
    assert [each.stride() for each in received] == [(1, 300), (300, 1), (0,), (600, 2)]
    received[1].fill_(7)
    assert (received[0][:, 3:] == 7).all()


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("key", [None, b"a key of sixteen bytes"])
def test_files(codec, tmp_path, mmap, key):
    sent = {"coded": torch.randn(700_000).relu(), "raw": torch.randint(-(2**62), 2**62, (99,))}
    gw.save(sent, tmp_path / "x.gw", codec=codec, key=key)
    assert (tmp_path / "x.gw").stat().st_size < 0.7 * sent["coded"].nbytes
    assert_bit_equal(gw.load(tmp_path / "x.gw", mmap=mmap, key=key), sent)


def gradients_after(blob):
    y = gw.loads(blob)
    y.sum().backward()
    return {name: leaf.grad for name, leaf in gw.leaves(y).items()}


@pytest.mark.parametrize("recorded", [False, True])
def test_a_graph_gives_the_same_gradients_elsewhere(codec, recorded):
    layers = [torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 256), torch.nn.ReLU()]
    model = torch.nn.Sequential(*layers)
    x = torch.randn(512, 64)
    with gw.record() as record:
        y = model(x)
    options = {"model": model, "record": record if recorded else None}
    blob = gw.dumps(y, codec=codec, **options)
    assert len(blob) < 0.85 * len(gw.dumps(y, **options))
    y.sum().backward()
    expected = {name: weight.grad for name, weight in model.named_parameters()}
    assert_bit_equal(in_fresh_process(gradients_after, blob), expected)


def test_a_reply_is_exact(codec):
    x = torch.randn(10_000, requires_grad=True)
    sent = x * 2
    received = gw.loads(gw.dumps(sent, graph=False, codec=codec))
    received.relu().square().sum().backward()
    reply = gw.dumps_grads(received, codec=codec)
    assert len(reply) < 0.7 * x.nbytes
    gw.backward(sent, reply)
    assert_bit_equal(x.grad, torch.autograd.grad((x * 2).relu().square().sum(), x)[0])


def test_limits_count_the_decoded_size(codec):
    blob = gw.dumps(torch.zeros(1 << 20), codec=codec)
    assert len(blob) < 1 << 18
    with pytest.raises(gw.LimitError, match="tensor_bytes"):
        gw.loads(blob, limits=gw.Limits(tensor_bytes=1 << 20))
