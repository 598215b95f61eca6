"""Ops that only CUDA has, or has in its own way, give on the CPU the gradients of their definition.

Each case has a call of the op, and its definition in plain torch. On a GPU the real kernel runs.
On the stand-in, the definition plays the kernel, with the further results that CUDA's has.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn import functional

import gradwire as gw
from gradwire._replay.builtins import dropout_scale
from support import host_device
from support.processes import in_fresh_process
from support.routes import ROUTES, send

aten = torch.ops.aten
HALF = torch.float16


class Case(NamedTuple):
    op: str
    inputs: list[torch.Tensor]
    arguments: Callable  # From the inputs to the op's arguments.
    definition: Callable  # From the inputs to its first result.
    others: Callable = lambda *_: ()  # From the inputs to its other results.
    keywords: dict = {}  # noqa: RUF012


def attention(kind, queries, keys, causal=True, bias=None, key_heads=4, scale=None):
    def definition(query, key, value, bias=0):
        key, value = (each.repeat_interleave(4 // key_heads, 1) for each in (key, value))
        scores = query @ key.mT * (scale or 16**-0.5) + bias
        shift = keys - queries if kind == "flash" else 0
        seen = torch.arange(keys) <= torch.arange(queries)[:, None] + (shift if causal else keys)
        powers = scores.exp() * seen
        return powers / powers.sum(-1, keepdim=True).clamp(min=1e-30) @ value

    def arguments(query, key, value, bias=None):
        if kind == "flash":
            return query, key, value, 0.0, causal
        bias = None if bias is None else bias.expand(2, 4, queries, keys)
        return query, key, value, bias, True, 0.0, causal

    def others(*_):
        sums, seeds = torch.zeros(2, 4, queries), (torch.tensor(0), torch.tensor(0))
        if kind == "efficient":
            return sums, *seeds
        return sums, None, None, queries, keys, *seeds, None

    shapes = [(2, 4, queries, 16), *[(2, key_heads, keys, 16)] * 2, *([bias] if bias else [])]
    inputs = [torch.randn(shape, dtype=HALF) for shape in shapes]
    op = f"_scaled_dot_product_{kind}_attention"
    return Case(op, inputs, arguments, definition, others, {"scale": scale})


def softmax(op, definition):
    x = torch.randn(4, 8, dtype=HALF)
    return Case(op, [x], lambda x: (x, 1, True), lambda x: definition(x, 1))


def statistics(x, axes, keepdim=False):
    variance, mean = torch.var_mean(x, axes, correction=0, keepdim=keepdim)
    return mean, (variance + 1e-5).rsqrt()


def layer_norm(affine):
    return Case(
        "native_layer_norm",
        [torch.randn(shape, dtype=HALF) for shape in [(4, 8), 8, 8][: 3 if affine else 1]],
        lambda x, weight=None, bias=None: (x, [8], weight, bias, 1e-5),
        lambda x, *weights: functional.layer_norm(x, [8], *weights),
        lambda x, *_: statistics(x, 1, keepdim=True),
    )


def batch_norm(op, dtype):
    reserve = [torch.zeros(0, dtype=torch.uint8)] * op.startswith("cudnn")
    return Case(
        op,
        [torch.randn(4, 3, 2, 2, dtype=HALF), *torch.randn(2, 3, dtype=dtype)],
        lambda x, w, b: (x, w, b, torch.zeros_like(w), torch.ones_like(w), True, 0.1, 1e-5),
        lambda x, w, b: functional.batch_norm(x, None, None, w, b, training=True),
        lambda x, *_: (*statistics(x, [0, 2, 3]), *reserve),
    )


def group_norm():
    return Case(
        "native_group_norm",
        [torch.randn(shape, dtype=HALF) for shape in [(2, 4, 6), 4, 4]],
        lambda x, weight, bias: (x, weight, bias, 2, 4, 6, 2, 1e-5),
        lambda x, *weights: functional.group_norm(x, 2, *weights),
        lambda x, *_: statistics(x.view(2, 2, 12), 2),
    )


def average_pool():
    inputs, definition = [torch.randn(1, 2, 4, 4, 4, dtype=HALF)], nn.AvgPool3d(2)
    return Case("avg_pool3d", inputs, lambda x: (x, [2, 2, 2]), definition)


def rms_norm():
    return Case(
        "_fused_rms_norm",
        [torch.randn(4, 8, dtype=HALF), torch.randn(8, dtype=HALF)],
        lambda x, weight: (x, [8], weight, 0.5),
        lambda x, weight: functional.rms_norm(x, [8], weight, 0.5),
        lambda x, _: [(x.square().mean(1, keepdim=True) + 0.5).rsqrt()],
    )


def recurrent(mode, lengths=None, **options):
    kind = {"RNN_RELU": partial(nn.RNN, nonlinearity="relu"), "RNN_TANH": nn.RNN}
    with warnings.catch_warnings(action="ignore"):  # That one layer has no use for dropout.
        network = (kind | {"LSTM": nn.LSTM, "GRU": nn.GRU})[mode](3, 4, **options)
    names, weights = zip(*network.named_parameters(), strict=True)
    count = network.num_layers * (1 + network.bidirectional)
    sizes = [sum(length > step for length in lengths) for step in range(5)] if lengths else []
    shape = (sum(sizes), 3) if lengths else (2, 5, 3) if network.batch_first else (5, 2, 3)

    def states(x):
        hidden = x.new_ones(count, 2, network.proj_size or 4)
        return hidden, x.new_ones(count, 2, 4) if mode == "LSTM" else None

    def run(x, *weights):
        start = states(x) if mode == "LSTM" else states(x)[0]
        x = nn.utils.rnn.PackedSequence(x, torch.tensor(sizes)) if lengths else x
        y, _ = torch.func.functional_call(
            network, dict(zip(names, weights, strict=True)), (x, start)
        )
        return y.data if lengths else y

    def arguments(x, *weights):
        number = ["RNN_RELU", "RNN_TANH", "LSTM", "GRU"].index(mode)
        shapes = number, 4, network.proj_size, network.num_layers, network.batch_first
        modes = network.dropout, True, network.bidirectional, sizes, None
        return x, weights, len(weights) // count, None, *states(x), *shapes, *modes

    def others(x, *_):
        hidden, cell = states(x)
        return (
            hidden,
            torch.empty(0) if cell is None else cell,
            torch.zeros(8).byte(),
            torch.zeros(8),
        )

    return Case("_cudnn_rnn", [torch.randn(shape), *weights], arguments, run, others)


def gru_cell():
    def definition(inputs, hiddens, state, input_bias, hidden_bias):
        reset, update, new = (inputs + input_bias).chunk(3, 1)
        other = (hiddens + hidden_bias).chunk(3, 1)
        new = (new + (reset + other[0]).sigmoid() * other[2]).tanh()
        return torch.lerp(new, state, (update + other[1]).sigmoid())

    inputs = [torch.randn(shape) for shape in [(2, 12), (2, 12), (2, 4), 12, 12]]
    return Case(
        "_thnn_fused_gru_cell",
        inputs,
        lambda *inputs: inputs,
        definition,
        lambda *_: [torch.zeros(2, 20)],
    )


def grid_sampler():
    inputs = [torch.randn(2, 3, 4, 4), torch.randn(2, 5, 5, 2)]
    definition = partial(functional.grid_sample, align_corners=True)
    return Case("cudnn_grid_sampler", inputs, lambda *both: both, definition)


def affine_grid():
    definition = partial(functional.affine_grid, size=[2, 3, 4, 5], align_corners=True)
    inputs = [torch.randn(2, 2, 3)]
    return Case("cudnn_affine_grid_generator", inputs, lambda x: (x, 2, 3, 4, 5), definition)


def log_sigmoid():
    definition, others = functional.logsigmoid, lambda _: [torch.empty(0)]
    return Case("log_sigmoid_forward", [torch.randn(9)], lambda x: (x,), definition, others)


CASES = {
    "flash": partial(attention, "flash", 8, 8),
    "flash_with_more_keys": partial(attention, "flash", 4, 8),
    "flash_with_more_queries": partial(attention, "flash", 8, 4),
    "flash_grouped_and_scaled": partial(attention, "flash", 4, 8, False, key_heads=2, scale=0.1),
    "efficient_with_more_keys": partial(attention, "efficient", 8, 16),
    "efficient_with_a_bias": partial(attention, "efficient", 8, 16, False, (4, 1, 16)),
    "efficient_causal_with_a_bias": partial(attention, "efficient", 8, 16, True, (8, 16)),
    "cudnn_attention": partial(attention, "cudnn", 64, 128, scale=0.1),
    "softmax": partial(softmax, "_softmax", torch.softmax),
    "log_softmax": partial(softmax, "_log_softmax", torch.log_softmax),
    "layer_norm": partial(layer_norm, True),
    "layer_norm_without_weights": partial(layer_norm, False),
    "batch_norm": partial(batch_norm, "native_batch_norm", HALF),
    "cudnn_batch_norm": partial(batch_norm, "cudnn_batch_norm", torch.float32),
    "group_norm": group_norm,
    "rms_norm": rms_norm,
    "average_pool": average_pool,
    "relu_rnn": partial(recurrent, "RNN_RELU", bias=False),
    "tanh_rnn": partial(recurrent, "RNN_TANH", batch_first=True),
    "packed_gru": partial(recurrent, "GRU", [5, 3], bidirectional=True),
    "lstm": partial(recurrent, "LSTM", num_layers=2, bidirectional=True),
    "projected_lstm": partial(recurrent, "LSTM", proj_size=2),
    "projected_lstm_without_biases": partial(recurrent, "LSTM", proj_size=2, bias=False),
    # On a GPU, this call would need cuDNN's dropout state.
    "one_layer_with_dropout": partial(recurrent, "GRU", dropout=0.5),
    "gru_cell": gru_cell,
    "grid_sampler": grid_sampler,
    "affine_grid": affine_grid,
    "log_sigmoid": log_sigmoid,
}


def call(case, inputs):
    results = getattr(aten, case.op)(*case.arguments(*inputs), **case.keywords)
    return results if isinstance(results, torch.Tensor) else results[0]


def reaches_the_cpu(case, device):
    plain = [each.detach().float().requires_grad_() for each in case.inputs]
    expected = case.definition(*plain)
    weights = torch.randn(expected.shape)
    wanted = torch.autograd.grad(expected, plain, weights)
    for route in ROUTES:
        inputs = [each.detach().to(device).requires_grad_() for each in case.inputs]
        names = {str(place): each for place, each in enumerate(inputs)}
        y, message = send(route, partial(call, case, inputs), names=names)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "replaying the record gave values that differ by")
            received = gw.loads(message, map_location="cpu")
        assert received.dtype == y.dtype
        received.backward(weights.to(y.dtype))
        found = [gw.leaves(received)[name].grad.float() for name in names]
        torch.testing.assert_close(found, list(wanted), rtol=1e-2, atol=1e-2)


def on_stand_in(name):
    torch.manual_seed(0)
    device, case = host_device.install_as_cuda(), CASES[name]()
    inputs = [each.detach().float() for each in case.inputs]
    dtype = torch.float32 if "softmax" in name else case.inputs[0].dtype
    results = case.definition(*inputs).detach().to(dtype), *case.others(*inputs)
    host_device.implement(case.op, lambda *_, **__: results if results[1:] else results[0])
    reaches_the_cpu(case, device)


@pytest.mark.parametrize("name", CASES)
def test_an_op_reaches_the_cpu_from_the_stand_in(name):
    in_fresh_process(on_stand_in, name)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in CASES if name != "one_layer_with_dropout"])
def test_an_op_reaches_the_cpu_from_a_gpu(name):
    reaches_the_cpu(CASES[name](), torch.device("cuda", 0))


def load_lifted_batch_norm():
    device = host_device.install_as_cuda()
    host_device.implement(
        "cudnn_batch_norm", lambda *args: (*aten.native_batch_norm(*args), torch.zeros(0).byte())
    )
    model, x = nn.BatchNorm1d(3).to(device), torch.randn(4, 3).to(device)
    tensors = model.weight, model.bias, model.running_mean, model.running_var
    y = aten.cudnn_batch_norm(x, *tensors, True, 0.1, 1e-5)[0]
    _, mean = gw.loads(gw.dumps([y, model.running_mean]), map_location="cpu")
    assert torch.equal(mean, model.running_mean.cpu())


def test_loading_a_lifted_batch_norm_updates_no_statistics():
    in_fresh_process(load_lifted_batch_norm)


def replay_half_precision_batch_norm():
    torch.manual_seed(0)
    device, model = host_device.install(), nn.BatchNorm1d(3).bfloat16()
    x = torch.randn(8, 3).bfloat16() + 4
    sent, message = send("recorded", lambda: [model(x), model.eval()(x)])
    with warnings.catch_warnings(action="ignore"):  # About rounding.
        received = gw.loads(message, map_location=device)
    torch.testing.assert_close([each.cpu() for each in received], sent, rtol=2e-2, atol=2e-2)


def test_a_widened_batch_norm_updates_its_half_precision_statistics():
    in_fresh_process(replay_half_precision_batch_norm)


def test_dropouts_scale_is_that_of_each_devices_kernel():
    differ = 0
    for probability in torch.linspace(0.01, 0.99, 99, dtype=torch.float64).tolist():
        scales = [
            torch.tensor(dropout_scale(probability, torch.float32, torch.device(kind)))
            for kind in ("cpu", "cuda")
        ]
        assert scales[0] == aten.native_dropout(torch.ones(5000), probability, True)[0].max()
        # Dropout.cu holds the share that is kept in the type that it sums in.
        assert scales[1] == 1 / torch.tensor(1 - probability, dtype=torch.float32)
        differ += bool(scales[0] != scales[1])
        assert dropout_scale(probability, torch.float64, torch.device("cuda")) == 1 / (
            1 - probability
        )
    assert differ
