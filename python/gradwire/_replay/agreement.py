"""Compares what replaying a graph gave with what its sender had."""

import warnings
from collections.abc import Iterable

import torch
from torch import Tensor

from gradwire import _C
from gradwire._format import devices, storages
from gradwire.errors import GraphError

TF32_EPSILON = 2.0**-10
# A sender's TF32 may move a result this many times as far as a trial did.
_TF32_MARGIN = 3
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
    """Of the dtypes that may have rounded the result on its way, on either side."""
    epsilons = [torch.finfo(replayed.dtype).eps]
    if devices.uses_accelerator(message) or not replayed.is_cpu:
        ops = message.listing(_C.SECTION_GRAPH, lambda *_: None).ops
        dtypes = {message.tensor(row).dtype for row in range(message.counts.tensors)}
        # Under autocast, only the casts show the half precision behind a float32 result.
        dtypes.update(str(op.terms[1].get("dtype")) for op in ops if op.flags & _C.OP_KEYWORDS)
        epsilons += [torch.finfo(_FLOATS[name]).eps for name in dtypes & _FLOATS.keys()]
    return max(epsilons)


def _is_rounding(
    difference: float, replayed: Tensor, message: _C.Message, with_tf32: Iterable[Tensor]
) -> bool:
    if difference == float("inf"):
        return False
    # Rounding, however it adds up, leaves half of the digits alone.
    if difference <= _coarsest_epsilon(message, replayed) ** 0.5:
        return True
    moves = (_relative_difference(*storages.without_repeats(replayed, each)) for each in with_tf32)
    may_be_tf32 = difference <= TF32_EPSILON**0.5
    return may_be_tf32 and any(difference <= _TF32_MARGIN * move for move in moves)


def check_agreement(
    sent: Tensor, replayed: Tensor, message: _C.Message, with_tf32: Iterable[Tensor]
) -> None:
    """`with_tf32` has what the result might have been with TF32. It is read only in doubt."""
    if (sent.shape, sent.dtype, sent.layout) != (replayed.shape, replayed.dtype, replayed.layout):
        raise GraphError(
            f"replaying the record gave {replayed.dtype} of shape {list(replayed.shape)}, but "
            f"{sent.dtype} of shape {list(sent.shape)} was sent; is the default dtype the same?"
        )
    if sent.is_meta or _are_one(sent, replayed) or storages.have_same_bytes(sent, replayed):
        return
    difference = _relative_difference(*storages.without_repeats(sent, replayed))
    if not _is_rounding(difference, replayed, message, with_tf32):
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
