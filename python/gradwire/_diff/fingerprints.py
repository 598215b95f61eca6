"""A few numbers that identify a tensor, and the search for tensors with the same ones.

A fingerprint begins with a sketch: random projections of the elements in row-major order. The
distance between two sketches estimates that between their tensors, and a sketch's length its
tensor's. Two sums follow, which do not depend on the order of the elements. They recognise a tensor
that another run keeps transposed, or with its batch in another place.
"""

import math
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from gradwire._format.steps import NONE

SKETCH = 16
WIDTH = SKETCH + 2
_POSITIVE, _SQUARES = SKETCH, SKETCH + 1
_ROW, _ROWS, _ROW_MIXES = 256, 256, 4
_CHUNK = _ROW * _ROWS
"""So many elements stay in the processor's cache from one sum to the next."""
_DENSE = 4096
_HUGE = 1e30
"""From here on a number is a mask's constant, which depends on the dtype."""


@cache
def _projections() -> tuple[Tensor, Tensor, Tensor]:
    """For a short tensor's elements, and for a long one's rows and columns."""
    generator = torch.Generator().manual_seed(0)

    def draw(count: int, length: int) -> Tensor:
        shape = count, length
        numbers = torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")
        return numbers / numbers.square().sum(0).sqrt()

    return draw(SKETCH, _DENSE), draw(_ROW_MIXES, _ROWS), draw(SKETCH // _ROW_MIXES, _ROW).t()


def _chunk_weight(index: int) -> float:
    """No two chunks have the same, and their mean square is 1."""
    return math.sqrt(2) * math.cos(index * index + 0.75)


def _fill(row: Tensor, elements: Tensor, is_tamed: bool, order_free: bool) -> None:
    dense, rows, columns = _projections()
    count, positive, squares = elements.numel(), 0.0, 0.0
    mixed = row.new_zeros(_ROW_MIXES, _ROW) if count > _DENSE else None
    for index, start in enumerate(range(0, max(count, 1), _CHUNK)):
        size = min(count - start, _CHUNK)
        chunk = (elements if size == count else elements[start : start + size]).double()
        if is_tamed:
            chunk = chunk.where(chunk.abs() < _HUGE, chunk.sign() * math.e).nan_to_num(math.pi)
        if order_free:
            positive += chunk.relu().sum().item()
            squares += chunk.dot(chunk).item()
        if mixed is None:
            torch.mv(dense[:, :size], chunk, out=row[:SKETCH])
        else:
            matrix = functional.pad(chunk, (0, -size % _ROW)) if size % _ROW else chunk
            used = rows if size == _CHUNK else rows[:, : -(-size // _ROW)]
            mixed.addmm_(used, matrix.view(-1, _ROW), alpha=_chunk_weight(index))
    if mixed is not None:
        torch.mm(mixed, columns, out=row[:SKETCH].view(_ROW_MIXES, -1))
    row[_POSITIVE], row[_SQUARES] = positive, squares


def elements_of(tensor: Tensor) -> Tensor:
    """In row-major order, as real numbers in one dimension."""
    tensor = tensor.to_dense().resolve_conj().resolve_neg().contiguous()
    if not tensor.data_ptr():  # Some derivatives are zeros with no memory.
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).view(-1)


def take(row: Tensor, elements: Tensor, order_free: bool = True) -> bool:
    """Writes a fingerprint into `row`, and returns whether the elements were all moderate.

    NaNs, infinities and huge numbers are replaced by small ones, so that the rest still counts.
    """
    _fill(row, elements, False, order_free)
    is_moderate = float(row[:SKETCH].abs().max()) < _HUGE / 1e6
    if not is_moderate:
        _fill(row, elements, True, order_free)
    return is_moderate


def divide(row: Tensor, scale: float) -> None:
    row /= scale
    row[_SQUARES] /= scale


def lengths(rows: Tensor) -> Tensor:
    return rows[..., :SKETCH].square().sum(-1).sqrt()


def _order_free(rows: Tensor) -> Tensor:
    return torch.stack([rows[..., _POSITIVE], rows[..., _SQUARES].sqrt()], -1)


def agree_in_any_order(ours: Tensor, theirs: Tensor, tolerances: Tensor) -> Tensor:
    """A long sum has rounding errors of its own."""
    ours, theirs = _order_free(ours), _order_free(theirs)
    return ((ours - theirs).abs() <= tolerances[..., None] + 1e-13 * ours).all(-1)


def find_partners(
    ours: Tensor, our_tolerances: Tensor, theirs: Tensor, their_tolerances: Tensor, ordered: bool
) -> list[int]:
    """For each of our rows, one of theirs that agrees with it, or NONE. A row of NaN has none.

    Agreement in one number all but implies it in the others, so only the two rows that are nearest
    in that number are tried.
    """

    def keys_of(rows: Tensor) -> Tensor:
        return rows[:, 0].contiguous() if ordered else _order_free(rows).sum(-1)

    known = (~theirs[:, 0].isnan()).nonzero()[:, 0]
    partners = torch.full((len(ours),), NONE, device="cpu")
    if len(known):
        keys, order = keys_of(theirs[known]).sort(stable=True)
        places = torch.searchsorted(keys, keys_of(ours))
        for nearest in (places - 1, places):
            tried = known[order[nearest.clamp(0, len(known) - 1)]]
            tolerances = our_tolerances.maximum(their_tolerances[tried])
            if ordered:
                agrees = lengths(ours - theirs[tried]) <= tolerances
            else:
                agrees = agree_in_any_order(ours, theirs[tried], tolerances)
            partners = tried.where(agrees, partners)
    return partners.tolist()
