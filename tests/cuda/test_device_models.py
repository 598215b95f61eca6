"""Whole networks under autocast: on their device, to the CPU, and from the CPU.

`make test-gpu` runs them on a GPU, and the default suite runs the same bodies on the stand-in.
"""

import contextlib
import warnings

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import gradwire as gw
from support import host_device
from support.models import Lstm, resnet18, transformer_encoder
from support.processes import in_fresh_process
from support.routes import both_routes, send

CPU = torch.device("cpu")


def resnet():
    return resnet18(classes=8, width=4), torch.randn(4, 3, 64, 64)


def transformer():
    """Its attention has no dropout, so it takes the device's fused kernel."""
    model, x = transformer_with_attention_dropout()
    model.layers[0].self_attn.dropout = 0.0
    return model, x


def transformer_with_attention_dropout():
    return transformer_encoder(layers=1), torch.randn(2, 8, 32)


def lstm():
    model = Lstm()
    model.lstm.dropout = 0.0
    return model, torch.randn(2, 5, 16)


def gradients(output, leaves, weights):
    (output * weights.to(output.device)).sum().backward()
    return torch.cat([leaves[name].grad.cpu().flatten() for name in sorted(leaves)])


def crosses(build, route, home, away, dtype):
    torch.manual_seed(0)
    model, x = build()
    model, x = model.to(home), x.to(home)

    def forward():
        # No other kind of device can draw a fused kernel's mask again.
        unfused = build is transformer_with_attention_dropout and home != away
        with (
            torch.autocast(home.type, dtype),
            sdpa_kernel(SDPBackend.MATH) if unfused else contextlib.nullcontext(),
        ):
            return model(x).float()

    y, message = send(route, forward, model=model)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "replaying the record gave values that differ by round")
        received = gw.loads(message, map_location=away)
    assert received.device == away
    assert torch.equal(received.cpu(), y.cpu()) or route == "recorded"
    weights = torch.randn(y.shape)
    found = gradients(received, gw.leaves(received), weights)
    expected = gradients(y, dict(model.named_parameters()), weights)
    # Where a record is recomputed in half precision, some of its ReLUs choose differently.
    tolerance = 0.4 if build is resnet and route == "recorded" and home != away else 0.05
    assert (found - expected).norm() <= tolerance * expected.norm()


def crosses_every_way(build, route, device, dtype):
    crosses(build, route, device, device, dtype)
    crosses(build, route, device, CPU, dtype)
    # oneDNN's LSTM has no half-precision kernels on older processors.
    has_kernels = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    with torch.backends.mkldnn.flags(enabled=has_kernels, allow_tf32=None):
        crosses(build, route, CPU, device, torch.bfloat16)


def on_stand_in(build, route):
    crosses_every_way(build, route, host_device.install_as_cuda(), torch.bfloat16)


each_model = pytest.mark.parametrize(
    "build", [resnet, transformer, transformer_with_attention_dropout, lstm]
)


@both_routes
@each_model
def test_a_model_crosses_on_the_stand_in(build, route):
    in_fresh_process(on_stand_in, build, route)


@pytest.mark.gpu
@both_routes
@each_model
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_model_crosses_on_a_gpu(build, route, dtype):
    crosses_every_way(build, route, torch.device("cuda", 0), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_recorded_dropout_is_bit_equal_on_a_gpu(dtype):
    x = torch.randn(1000, dtype=dtype, device="cuda", requires_grad=True)
    for tenths in range(1, 10):
        y, message = send("recorded", lambda: nn.functional.dropout(x, tenths / 10))  # noqa: B023
        assert torch.equal(gw.loads(message), y)
