"""Further equivalents for the ops of a whole step, which has backward ops too.

A fused kernel's backward reads workspaces that the equivalent of its forward does not make. So it
is replaced as well, by differentiating that equivalent.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from gradwire._replay.portable import EQUIVALENTS, Equivalent
from gradwire.errors import GraphError


def _grouped_product(arguments: dict[str, Any], _: Any) -> Sequence[Tensor]:
    """A matrix is divided into groups at `offs`, and a batch of matrices has one for each group."""
    left, right, bias = arguments["self"], arguments["mat2"], arguments["bias"]
    if bias is not None:
        raise GraphError("a grouped product with a bias has no portable equivalent")
    if arguments["offs"] is None:
        return [left @ right]
    groups = [slice(*ends) for ends in pairwise([0, *arguments["offs"].tolist()])]
    if left.dim() == right.dim():
        return [torch.stack([left[:, group] @ right[group] for group in groups])]
    # The kernels leave what lies past the last group unwritten.
    output = left.new_zeros(left.size(-2), right.size(-1))
    for index, group in enumerate(groups):
        if left.dim() == 2:
            output[group] = left[group] @ right[index]
        else:
            output[:, group] = left[index] @ right[:, group]
    return [output]


def _differentiate(
    forward: str, inputs: str, gradients: str, arguments: dict[str, Any], _: Any
) -> Sequence[Any]:
    """`gradients` names the backward's arguments that belong to the forward's results. `inputs` has
    the forward's arguments in the order of the backward's results, each as "name", or as
    "name=other" if the backward has another name for it."""
    leaves = {}
    for name, _, other in (item.partition("=") for item in inputs.split()):
        if (tensor := arguments[other or name]) is not None:
            leaves[name] = tensor.detach().requires_grad_()
    results = EQUIVALENTS[forward].compute(arguments | leaves, None)
    given = [arguments[name] for name in gradients.split()]
    pairs = [pair for pair in zip(results, given, strict=False) if pair[1] is not None]
    outputs, seeds = zip(*pairs, strict=True)
    return torch.autograd.grad(outputs, [*leaves.values()], seeds, materialize_grads=True)


def _batch_norm_backward(arguments: dict[str, Any], _: Any) -> Sequence[Tensor]:
    names = "grad_output input weight running_mean running_var save_mean save_var"
    tensors = [arguments[name] for name in names.split()]
    backward = torch.ops.aten.native_batch_norm_backward
    return tuple(backward(*tensors, True, arguments["epsilon"], [True] * 3))


def _rms_norm_backward(arguments: dict[str, Any], _: Any) -> Sequence[Any]:
    gradient, weight, root = arguments["grad_out"], arguments["weight"], arguments["rstd"]
    shape = arguments["normalized_shape"]
    normalized = arguments["input"] * root
    scaled = gradient if weight is None else gradient * weight
    mean = (scaled * normalized).mean(list(range(-len(shape), 0)), keepdim=True)
    return (scaled - normalized * mean) * root, (gradient * normalized).sum_to_size(shape)


_LSTM_WEIGHTS = " ".join(f"weight{at}=weight{at + 1}" for at in range(4))
_LSTM_INPUTS = f"input {_LSTM_WEIGHTS} hx_ cx_=cx_tmp"

STEP_EQUIVALENTS = {name: each for name, each in EQUIVALENTS.items() if each.device_type} | {
    "aten::_fused_rms_norm_backward": Equivalent("cuda", _rms_norm_backward),
    "aten::_grouped_mm": Equivalent(None, _grouped_product),
    "aten::cudnn_batch_norm_backward": Equivalent("cuda", _batch_norm_backward),
    "aten::miopen_batch_norm_backward": Equivalent("cuda", _batch_norm_backward),
}
"""Here an op with no `device_type` runs on any device, but not in every dtype."""

for _name, _inputs, _gradients in (
    ("aten::_scaled_dot_product_cudnn_attention", "query key value", "grad_out"),
    ("aten::_scaled_dot_product_efficient_attention", "query key value attn_bias", "grad_out_"),
    ("aten::_scaled_dot_product_flash_attention", "query key value", "grad_out"),
    ("aten::_scaled_dot_product_flash_attention_for_cpu", "query key value", "grad_out"),
    ("aten::log_sigmoid_forward", "self", "grad_output"),
    ("aten::mkldnn_rnn_layer", _LSTM_INPUTS, "grad_output grad_hy grad_cy"),
):
    _compute = partial(_differentiate, _name, _inputs, _gradients)
    _backward = Equivalent(EQUIVALENTS[_name].device_type, _compute)
    STEP_EQUIVALENTS[f"{_name.removesuffix('_forward')}_backward"] = _backward
