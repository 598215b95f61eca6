"""Compares what replaying a graph gave with what its sender had."""

import re
import warnings

import torch
from torch import Tensor

from gradwire import _C
from gradwire._format import devices, storages, tables
from gradwire.errors import GraphError

# TF32 has as many digits as float16. cuDNN uses it for float32 unless told not to, oneDNN if told
# to, and matrix products on an accelerator are often told to.
_TF32_EPSILON = 2.0**-10
_CONVOLUTIONS = re.compile(r"aten::.*(conv(olution|\dd|_)|_rnn)")
_PRODUCTS = re.compile(r"aten::(\w*mm|\w*mv|matmul|linear|_trilinear|\w*attention\w*)\b")
_FLOATS = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def _relative_difference(sent: Tensor, replayed: Tensor) -> float:
    """The largest difference over the largest value. Infinite where they cannot be compared."""
    if not (sent.is_floating_point() or sent.is_complex()):
        return float("inf")
    wide = torch.complex128 if sent.is_complex() else torch.float64
    sent, replayed = (tensor.detach().to_dense().cpu().to(wide) for tensor in (sent, replayed))
    finite = sent.isfinite()
    if not torch.allclose(sent[~finite], replayed[~finite], equal_nan=True):
        return float("inf")
    if not finite.any():
        return 0.0
    difference = (sent[finite] - replayed[finite]).abs().max().nan_to_num(nan=float("inf")).item()
    return difference and difference / max(sent[finite].abs().max().item(), 1e-300)


def _are_one(sent: Tensor, replayed: Tensor) -> bool:
    """A lifted node is given the very tensor that was sent."""
    same_flags = (sent.is_conj(), sent.is_neg()) == (replayed.is_conj(), replayed.is_neg())
    return sent.layout == torch.strided and same_flags and sent.is_set_to(replayed)


def _coarsest_epsilon(message: _C.Message, replayed: Tensor) -> float:
    """Of the precisions that may have rounded the result on its way, on either side."""
    ops = message.listing(tables.GRAPH_SECTION, lambda *_: None).ops
    epsilons = [torch.finfo(replayed.dtype).eps]
    is_accelerated = devices.uses_accelerator(message) or not replayed.is_cpu
    dtypes = {message.tensor(row).dtype for row in range(message.counts.tensors)}
    if is_accelerated:
        # Under autocast, only the casts show the half precision behind a float32 result.
        dtypes.update(str(op.terms[1].get("dtype")) for op in ops if op.flags & tables.OP_KEYWORDS)
        epsilons += [torch.finfo(_FLOATS[name]).eps for name in dtypes & _FLOATS.keys()]
    if "float32" in dtypes and any(
        _CONVOLUTIONS.match(op.name) or (is_accelerated and _PRODUCTS.match(op.name)) for op in ops
    ):
        epsilons.append(_TF32_EPSILON)
    return max(epsilons)


def check_agreement(sent: Tensor, replayed: Tensor, message: _C.Message) -> None:
    if (sent.shape, sent.dtype, sent.layout) != (replayed.shape, replayed.dtype, replayed.layout):
        raise GraphError(
            f"replaying the record gave {replayed.dtype} of shape {list(replayed.shape)}, but "
            f"{sent.dtype} of shape {list(sent.shape)} was sent; is the default dtype the same?"
        )
    if sent.is_meta or _are_one(sent, replayed):
        return
    if storages.have_same_bytes(sent, replayed):
        return
    difference = _relative_difference(*storages.without_repeats(sent, replayed))
    # Rounding, however it adds up, leaves half of the digits alone.
    if difference == float("inf") or (
        difference > torch.finfo(sent.dtype).eps ** 0.5
        and difference > _coarsest_epsilon(message, replayed) ** 0.5
    ):
        raise GraphError(
            f"replaying the record gave other values than were sent (they differ by "
            f"{difference:.3g} of the largest): something that it could not see changed a tensor, "
            "such as a write through NumPy; send the graph without record="
        )
    warnings.warn(
        f"replaying the record gave values that differ by rounding ({difference:.3g} of the "
        "largest) from those sent; the gradients will be those of this recomputation",
        RuntimeWarning,
        stacklevel=2,
    )
