"""Equivalents for the ops that belong to one kind of device, for `map_location`.

Each is made of ops that every device has, so its values and gradients agree to rounding. It
returns the op's leading results; the others are workspaces that only the op's own backward reads.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gradwire import _torch
from gradwire._contract import ResolvedOp
from gradwire._replay.builtins import attach
from gradwire.errors import GraphError

aten = torch.ops.aten


def _refuse_dropout(probability: float) -> None:
    if probability:
        raise GraphError(
            "a fused kernel drew its own dropout mask, which no other kind of device can draw "
            "again; load it on the kind that made it, or with graph=False"
        )


def _attention(arguments: dict[str, Any], _: Any) -> Sequence[Tensor]:
    _refuse_dropout(arguments["dropout_p"])
    query, key = arguments["query"], arguments["key"]
    output = functional.scaled_dot_product_attention(
        query,
        key,
        arguments["value"],
        arguments.get("attn_mask", arguments.get("attn_bias")),
        is_causal=arguments["is_causal"],
        scale=arguments["scale"],
        enable_gqa=query.shape[1] != key.shape[1],
    )
    # The ops that follow were recorded for the fused kernels' layout, which is the query's.
    order = [*sorted(range(query.dim() - 1), key=query.stride, reverse=True), query.dim() - 1]
    laid_out = output.permute(order).contiguous()
    return [laid_out.permute([order.index(axis) for axis in range(query.dim())])]


def _efficient_attention(arguments: dict[str, Any], given: Any) -> Sequence[Tensor]:
    """This kernel's output always has the sequence outside the heads."""
    return [_attention(arguments, given)[0].transpose(1, 2).contiguous().transpose(1, 2)]


def _batch_norm(arguments: dict[str, Any], _: Any) -> Sequence[Tensor]:
    results: Sequence[Tensor] = aten.native_batch_norm(*arguments.values())
    return results


def _rms_norm(arguments: dict[str, Any], given: Any) -> Sequence[Tensor]:
    tensor, weight, epsilon = arguments["input"], arguments["weight"], arguments["eps"]
    wide = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    mean = wide.square().mean(list(range(-len(arguments["normalized_shape"]), 0)), keepdim=True)
    if given is not None:
        # The node kept the reciprocal root, and not epsilon.
        epsilon = given[1].reshape(mean.shape).pow(-2) - mean.detach()
    root = (mean + (torch.finfo(wide.dtype).eps if epsilon is None else epsilon)).rsqrt()
    output = wide * root
    return (output if weight is None else output * weight).to(tensor.dtype), root.detach()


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
    _refuse_dropout(arguments["dropout"] if arguments["train"] else 0)
    network = (aten.rnn_relu, aten.rnn_tanh, aten.lstm, aten.gru)[arguments["mode"]]
    state = [arguments["hx"], arguments["cx"]] if network is aten.lstm else arguments["hx"]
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
    admit, forget, candidate, emit = (
        _gates(arguments, "input") + _gates(arguments, "hidden")
    ).chunk(4, 1)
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
    device_type: str
    compute: Callable[[dict[str, Any], Any], Sequence[Tensor]]
    """Takes the op's arguments by name, and its given results or None."""


EQUIVALENTS = {
    "aten::_cudnn_rnn": Equivalent("cuda", _recurrent),
    "aten::_fused_rms_norm": Equivalent("cuda", _rms_norm),
    "aten::_scaled_dot_product_cudnn_attention": Equivalent("cuda", _attention),
    "aten::_scaled_dot_product_efficient_attention": Equivalent("cuda", _efficient_attention),
    "aten::_scaled_dot_product_flash_attention": Equivalent("cuda", _attention),
    "aten::_scaled_dot_product_flash_attention_for_cpu": Equivalent("cpu", _attention),
    "aten::_thnn_fused_gru_cell": Equivalent("cuda", _gru_cell),
    "aten::_thnn_fused_lstm_cell": Equivalent("cuda", _lstm_cell),
    "aten::cudnn_affine_grid_generator": Equivalent("cuda", _affine_grid),
    "aten::cudnn_batch_norm": Equivalent("cuda", _batch_norm),
    "aten::cudnn_grid_sampler": Equivalent("cuda", _grid_sampler),
    "aten::log_sigmoid_forward": Equivalent("cuda", _log_sigmoid),
    "aten::miopen_batch_norm": Equivalent("cuda", _batch_norm),
    "aten::mkldnn_rnn_layer": Equivalent("cpu", _lstm_layer),
}


def stand_in(overload: Any) -> Callable[..., Any]:
    """A function with the op's signature. Given results take the history of the computed ones."""
    compute = EQUIVALENTS[overload.name()].compute
    schema = _torch.schema_of(overload)

    def run(*args: Any, given: Any = None, **kwargs: Any) -> Any:
        arguments = {
            item.name: args[at] if at < len(args) else kwargs.get(item.name, item.default_value)
            for at, item in enumerate(schema.arguments)
        }
        results: list[Any] = list(compute(arguments, given))
        results += [None] * (len(schema.returns) - len(results))
        if given is not None:
            pairs = zip(results, given if isinstance(given, tuple) else (given,), strict=True)
            results = [
                attach(result, values) if _both_matter(result, values) else values
                for result, values in pairs
            ]
        return tuple(results) if len(results) > 1 else results[0]

    return run


def _both_matter(result: Tensor | None, values: Any) -> bool:
    return result is not None and result.requires_grad and isinstance(values, Tensor)


def after_moves(resolved: ResolvedOp, places: Mapping[str, torch.device]) -> ResolvedOp:
    """The op, or its equivalent. `places` says where each device's tensors have gone."""
    overload = resolved.overload
    name = overload.name()
    left = {
        torch.device(old).type for old, new in places.items() if torch.device(old).type != new.type
    }
    if name in EQUIVALENTS and EQUIVALENTS[name].device_type in left:
        return resolved._replace(function=stand_in(overload), overload=None)
    kinds = sorted({device.type for device in places.values()})
    if left and "meta" not in kinds and not any(_torch.has_kernel(name, kind) for kind in kinds):
        raise GraphError(
            f"{name} cannot move to {' or '.join(kinds)}, and has no portable equivalent; load "
            "the message on the kind of device that made it, or with graph=False"
        )
    return resolved
