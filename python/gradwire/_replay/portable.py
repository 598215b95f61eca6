"""Equivalents for the ops that cannot run, or differentiate, on another kind of device as they are.

Each is made of ops that every device has, so its values and gradients agree to rounding. It
returns the op's leading results; the others are workspaces that only the op's own backward reads.
`moving` gives it float32 in place of half precision, as the fused kernels compute.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gradwire import _C
from gradwire.errors import GraphError

aten = torch.ops.aten


def _refuse_dropout(probability: float) -> None:
    if probability:
        raise GraphError(
            "a fused kernel drew its own dropout mask, which no other kind of device can draw "
            "again; load it on the kind that made it, or with graph=False"
        )


def _attention(arguments: dict[str, Any], _: Any, lower_right: bool = False) -> Sequence[Tensor]:
    """A causal mask's diagonal starts at the first query and key, or else ends at the last."""
    _refuse_dropout(arguments["dropout_p"])
    query, key, is_causal = arguments["query"], arguments["key"], arguments["is_causal"]
    mask = arguments.get("attn_mask", arguments.get("attn_bias"))
    queries, keys = query.size(-2), key.size(-2)
    diagonal = keys - queries if lower_right else 0
    # The kernels take a bias and a causal mask together, which the public function refuses.
    if is_causal and (diagonal or mask is not None):
        seen = query.new_ones(queries, keys, dtype=torch.bool).tril(diagonal)
        mask, is_causal = seen if mask is None else mask.where(seen, -torch.inf), False
    attend = partial(functional.scaled_dot_product_attention, scale=arguments["scale"])
    has_groups = query.shape[1] != key.shape[1]
    output = attend(
        query, key, arguments["value"], mask, is_causal=is_causal, enable_gqa=has_groups
    )
    # The ops that follow were recorded for the fused kernels' layout, which is the query's.
    stride = torch.empty_like(query, device="meta").stride
    order = [*sorted(range(query.dim() - 1), key=stride, reverse=True), query.dim() - 1]
    laid_out = output.permute(order).contiguous()
    return [laid_out.permute([order.index(axis) for axis in range(query.dim())])]


_flash_attention = partial(_attention, lower_right=True)


def _efficient_attention(arguments: dict[str, Any], given: Any) -> Sequence[Tensor]:
    """This kernel's output always has the sequence outside the heads."""
    return [_attention(arguments, given)[0].transpose(1, 2).contiguous().transpose(1, 2)]


def _plain(op: Any, arguments: dict[str, Any], given: Any) -> Sequence[Tensor]:
    """An op that every device has. With its results given, it updates no running statistics."""
    # A softmax's operand has already been widened.
    values = tuple(False if name == "half_to_float" else item for name, item in arguments.items())
    results = op(*values) if given is None else _C.call_with_outputs(op, values, given)
    return [results] if isinstance(results, Tensor) else list(results)


def _batch_norm(arguments: dict[str, Any], given: Any) -> Sequence[Tensor]:
    """cuDNN and MIOpen save the mean and the reciprocal deviation, as the plain op does."""
    return _plain(aten.native_batch_norm.default, arguments, given and given[:3])


def _rms_norm(arguments: dict[str, Any], given: Any) -> Sequence[Tensor]:
    tensor, weight, epsilon = arguments["input"], arguments["weight"], arguments["eps"]
    mean = tensor.square().mean(list(range(-len(arguments["normalized_shape"]), 0)), keepdim=True)
    if given is not None:
        # The node kept the reciprocal root, and not epsilon.
        epsilon = given[1].detach().reshape(mean.shape).pow(-2) - mean.detach()
    root = (mean + (torch.finfo(tensor.dtype).eps if epsilon is None else epsilon)).rsqrt()
    output = tensor * root
    return output if weight is None else output * weight, root


def _lstm_layer(arguments: dict[str, Any], _: Any) -> Sequence[Tensor]:
    sequence, hidden, cell = arguments["input"], arguments["hx_"], arguments["cx_"]
    has_biases, reverse = arguments["has_biases"], arguments["reverse"]
    weights = [arguments[f"weight{index}"] for index in range(4 if has_biases else 2)]
    state = [item.reshape(1, *item.shape[-2:]) for item in (hidden, cell)]
    sequence = sequence.flip(0) if reverse else sequence
    output, *last = aten.lstm.input(sequence, state, weights, has_biases, 1, 0, True, False, False)
    output = output.flip(0) if reverse else output
    return output, last[0].reshape(hidden.shape), last[1].reshape(cell.shape)


def _recurrent(arguments: dict[str, Any], _: Any) -> Sequence[Tensor]:
    # Dropout acts only between layers.
    if arguments["train"] and arguments["num_layers"] > 1:
        _refuse_dropout(arguments["dropout"])
    network = (aten.rnn_relu, aten.rnn_tanh, aten.lstm, aten.gru)[arguments["mode"]]
    state = [arguments["hx"], arguments["cx"]] if network is aten.lstm else arguments["hx"]
    # A layer has two weights in each direction, or three with a projection.
    has_biases = arguments["weight_stride0"] >= 4
    options = (has_biases, arguments["num_layers"], 0, True, arguments["bidirectional"])
    if arguments["batch_sizes"]:
        sizes = torch.tensor(arguments["batch_sizes"], device="cpu")
        results = network.data(arguments["input"], sizes, state, arguments["weight"], *options)
    else:
        options += (arguments["batch_first"],)  # type: ignore[assignment]
        results = network.input(arguments["input"], state, arguments["weight"], *options)
    return tuple(results)


def _gates(arguments: dict[str, Any], side: str) -> Tensor:
    gates: Tensor = arguments[f"{side}_gates"]
    bias = arguments[f"{side}_bias"]
    return gates if bias is None else gates + bias


def _lstm_cell(arguments: dict[str, Any], _: Any) -> Sequence[Tensor]:
    gates = _gates(arguments, "input") + _gates(arguments, "hidden")
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * arguments["cx"] + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell


def _gru_cell(arguments: dict[str, Any], _: Any) -> Sequence[Tensor]:
    inputs, hiddens = (_gates(arguments, side).chunk(3, 1) for side in ("input", "hidden"))
    reset, update = ((inputs[index] + hiddens[index]).sigmoid() for index in (0, 1))
    candidate = (inputs[2] + reset * hiddens[2]).tanh()
    return [candidate + update * (arguments["hx"] - candidate)]


def _grid_sampler(arguments: dict[str, Any], _: Any) -> Sequence[Tensor]:
    return [functional.grid_sample(arguments["self"], arguments["grid"], align_corners=True)]


def _affine_grid(arguments: dict[str, Any], _: Any) -> Sequence[Tensor]:
    theta, *sizes = arguments.values()
    return [functional.affine_grid(theta, sizes, align_corners=True)]


def _log_sigmoid(arguments: dict[str, Any], _: Any) -> Sequence[Tensor]:
    """Every device has this op, but only the CPU's fills the buffer that the CPU's node reads."""
    return [functional.logsigmoid(arguments["self"])]


class Equivalent(NamedTuple):
    device_type: str | None
    """The kind that the op belongs to. With None, all have it, and differ in half precision."""
    compute: Callable[[dict[str, Any], Any], Sequence[Tensor]]
    """Takes the op's arguments by name, and its given results or None."""
    outputs: int = 1
    """How many of its results have the first argument's dtype. The rest are statistics."""


# In half precision, devices save their statistics in different dtypes, take different mixtures of
# dtypes, or have no kernel.
_DIFFER_IN_HALF_PRECISION = (
    aten._batch_norm_no_update.default,
    aten._batch_norm_with_update.default,
    aten._log_softmax.default,
    aten._native_batch_norm_legit.default,
    aten._native_batch_norm_legit.no_stats,
    aten._native_batch_norm_legit_no_training.default,
    aten._softmax.default,
    aten.avg_pool3d.default,
    aten.native_batch_norm.default,
    aten.native_group_norm.default,
    aten.native_layer_norm.default,
)

EQUIVALENTS = {
    "aten::_cudnn_rnn": Equivalent("cuda", _recurrent, outputs=3),
    "aten::_fused_rms_norm": Equivalent("cuda", _rms_norm),
    "aten::_scaled_dot_product_cudnn_attention": Equivalent("cuda", _attention),
    "aten::_scaled_dot_product_efficient_attention": Equivalent("cuda", _efficient_attention),
    "aten::_scaled_dot_product_flash_attention": Equivalent("cuda", _flash_attention),
    "aten::_scaled_dot_product_flash_attention_for_cpu": Equivalent("cpu", _attention),
    "aten::_thnn_fused_gru_cell": Equivalent("cuda", _gru_cell),
    "aten::_thnn_fused_lstm_cell": Equivalent("cuda", _lstm_cell, outputs=2),
    "aten::cudnn_affine_grid_generator": Equivalent("cuda", _affine_grid),
    "aten::cudnn_batch_norm": Equivalent("cuda", _batch_norm),
    "aten::cudnn_grid_sampler": Equivalent("cuda", _grid_sampler),
    "aten::log_sigmoid_forward": Equivalent("cuda", _log_sigmoid),
    "aten::miopen_batch_norm": Equivalent("cuda", _batch_norm),
    "aten::mkldnn_rnn_layer": Equivalent("cpu", _lstm_layer, outputs=3),
} | {op.name(): Equivalent(None, partial(_plain, op)) for op in _DIFFER_IN_HALF_PRECISION}
