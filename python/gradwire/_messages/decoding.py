"""From a verified message to its object."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gradwire import _C, _torch
from gradwire._contract import FlaggedRow, TensorRow
from gradwire._format import outline, storages
from gradwire._messages import collectors, sparse
from gradwire._objects import attributes, views
from gradwire._objects.naming import Binder
from gradwire._replay.context import LoadContext
from gradwire.errors import FormatError, GraphError

Join = Callable[[dict[int, Tensor]], Mapping[int, Tensor]]
"""Gives a history to the differentiable tensors of a cut, by row. The results must share the
memory and version counters of the tensors given, as `detach()` does."""

Fill = Callable[[list[Any]], None]
"""Writes the values that travelled apart from a message into its tensors, by row."""


class _Assembly:
    """Turns a message's plain tensors into what they were. Each step relies on the one before."""

    def __init__(
        self,
        message: _C.Message,
        tensors: list[Any],
        flagged: list[FlaggedRow],
        context: LoadContext,
    ) -> None:
        self._message = message
        self._tensors = tensors
        self._rows = flagged
        self._context = context
        self._bound: dict[int, Tensor] = {}
        self._grad_dtypes: dict[int, torch.dtype | None] = {}
        self._replayed: dict[int, Tensor] = {}
        self._collector: collectors.GradientCollector | None = None
        # Any number of rows and names can refer to one large row.
        self._described: dict[int, TensorRow] = {}
        self._devices: dict[int, torch.device] = {}

    def _describe(self, row: int) -> TensorRow:
        if row not in self._described:
            self._described[row] = self._message.tensor(row)
        return self._described[row]

    def _device_of(self, storage: int) -> torch.device:
        if storage not in self._devices:
            self._devices[storage] = self._context.device(self._message.storage(storage).device)
        return self._devices[storage]

    def bind(self, binder: Binder, everything: bool) -> None:
        """Puts the reader's own tensors in the places of named leaves.

        It also makes the sparse tensors, whose parts may lie in bound ones.
        """
        entries = [(entry, self._describe(entry.row)) for entry in self._message.names()]
        entries = [(entry, sent) for entry, sent in entries if everything or sent.in_object]
        self._bound = binder.bound
        for entry, sent in entries:
            if sent.layout == "strided":
                binder.bind(entry, sent, self._tensors[entry.row], self._device_of(sent.storage))
        by_reference = {entry.row for entry, _ in entries if entry.digest}
        sparse_rows = [row.row for row in self._rows if row.is_sparse]
        if sparse_rows:
            to_make = [row for row in sparse_rows if row not in by_reference]
            sparse.check_cost(self._message, to_make, self._bound.values())
        for flagged in self._rows:
            if flagged.anchor in self._bound:
                self._tensors[flagged.row] = self._anchored(flagged)
            elif flagged.is_sparse and flagged.row not in by_reference:
                self._tensors[flagged.row] = self._sparse(flagged.row)
        for entry, sent in entries:
            if sent.layout != "strided":
                binder.bind(entry, sent, self._tensors[entry.row], None)
        for row, own in self._bound.items():
            self._tensors[row] = own
        if self._message.id != _C.NO_ID:
            names: dict[int, list[str]] = {}
            for entry, _ in entries:
                if not entry.flags & _C.NAME_ALIAS:
                    names.setdefault(entry.row, []).append(entry.name)
            self._collector = collectors.GradientCollector(self._message.id, names)
        weights = _C.TENSOR_PARAMETER | _C.TENSOR_REQUIRES_GRAD
        if (
            binder.asked
            and not entries
            and any(row.flags & weights == weights for row in self._rows)
        ):
            raise GraphError(
                "the message names no leaf to bind; pass model= or names= to dumps too"
            )

    def _anchored(self, flagged: FlaggedRow) -> Tensor:
        """The same place in the reader's tensor, whose version counter then guards it."""
        own = self._bound[flagged.anchor]
        sent, anchor = self._describe(flagged.row), self._describe(flagged.anchor)
        dtype = getattr(torch, sent.dtype)
        start = (own.storage_offset() - anchor.offset) * own.element_size()
        if start % dtype.itemsize:
            raise GraphError(
                f"the graph reads a bound tensor as {dtype}, and here it does not begin at a whole "
                "element of that type in its storage; bind a clone of it"
            )
        offset = start // dtype.itemsize + sent.offset
        memory = storages.storage_bytes(own)
        return storages.view_bytes(memory, dtype, sent.sizes, sent.strides, offset, sent.flags)

    def _sparse(self, row: int) -> Tensor:
        sent = self._describe(row)
        return sparse.assemble(sent, [self._tensors[part] for part in sent.parts])

    def _tag(self, row: int, leaf: Tensor) -> None:
        if self._collector is not None:
            collectors.tag_leaf(self._collector, row, leaf)

    def make_leaves(self) -> None:
        for row, flags, *_ in self._rows:
            requires_grad = bool(flags & _C.TENSOR_REQUIRES_GRAD)
            if row in self._bound:
                continue
            if flags & _C.TENSOR_PARAMETER:
                self._tensors[row] = _torch.make_subclass(
                    nn.Parameter, self._tensors[row], requires_grad
                )
            if requires_grad:
                self._tag(row, self._tensors[row].requires_grad_())
        if rows := [row.row for row in self._rows if row.flags & _C.TENSOR_GRAD_DTYPE]:
            self._grad_dtypes = attributes.read_grad_dtypes(self._message, rows)
        for row, dtype in self._grad_dtypes.items():
            if row not in self._bound:
                self._tensors[row].grad_dtype = dtype

    def replay(self, model: nn.Module | None) -> None:
        from gradwire._capture.modules import annotating, origins
        from gradwire._messages.tf32_trials import Tf32Trials
        from gradwire._replay.agreement import check_agreement
        from gradwire._replay.budget import held_to

        # A weight that its sender had frozen gets no gradient through the message.
        trainable = {row.row for row in self._rows if row.flags & _C.TENSOR_REQUIRES_GRAD}
        inputs = list(self._tensors)
        for row in self._bound.keys() - trainable:
            inputs[row] = inputs[row].detach()
        notes = outline.read_notes(self._message)
        ends: list[int] | None = [] if notes and notes.outline.calls else None

        def run(ends: list[int] | None = None) -> dict[int, Tensor]:
            with held_to(self._message.limits):
                return self._message.replay(inputs, self._context, ends)

        self._replayed, trials = run(ends), Tf32Trials(self._message, run)
        with_history = {row.row for row in self._rows if row.flags & _C.TENSOR_HISTORY}
        for row, result in self._replayed.items():
            if not isinstance(result, Tensor) or (row in with_history and result.grad_fn is None):
                raise GraphError("replaying the graph did not give a tensor its history")
            check_agreement(self._tensors[row], result, self._message, trials.results_for(row))
            self._tensors[row] = result if row in with_history else result.detach()
        origins.remember(model)
        if notes and ends:
            annotating.mark_loaded_nodes(notes, ends, self._replayed.values(), model)
        bound = {row: self._bound[row] for row in self._bound.keys() & trainable}
        if self._collector is not None and bound:
            collectors.tap_bound_leaves(self._collector, bound, self._replayed.values())
            for row in bound:
                if self._describe(row).in_object:
                    self._collector.problem = (
                        f"{self._collector.names[row][0]!r} is both in the object and bound, so "
                        "its gradient from this message cannot be told from any other"
                    )

    def _cut(self, row: int, values: Tensor) -> Tensor:
        """Gives a cut's tensor a `clone` node over a stand-in leaf.

        Unlike the leaf or a view of it, the result takes in-place ops.
        """
        leaf = values.detach().requires_grad_()
        self._tag(row, leaf)
        result: Tensor = _C.call_with_outputs(torch.ops.aten.clone.default, (leaf,), values)
        return result

    def cut(self, join: Join | None) -> None:
        if self._collector is not None:
            self._collector.is_cut = True
        if join is not None and any(self._tensors[row].requires_grad for row in self._grad_dtypes):
            raise GraphError(
                "a leaf with a grad_dtype of its own would get a rounded gradient over a link: "
                "send it converted to that dtype"
            )
        kinds = _C.TENSOR_HISTORY | (0 if join is None else _C.TENSOR_REQUIRES_GRAD)
        values = {row.row: self._tensors[row.row] for row in self._rows if row.flags & kinds}
        if join is None:
            joined: Mapping[int, Tensor] = {
                row: self._cut(row, item) for row, item in values.items()
            }
        else:
            joined = join(values) if values else {}
        for row, tensor in joined.items():
            self._tensors[row] = tensor

    def restore_views(self) -> None:
        for row, flags, _, base, *_ in self._rows:
            frozen = bool(flags & _C.TENSOR_FROZEN)
            if (base != _C.NO_ROW or frozen) and row not in self._replayed:
                base_tensor = None if base == _C.NO_ROW else self._tensors[base]
                self._tensors[row] = views.restore_view(self._tensors[row], base_tensor, frozen)

    def restore_grads(self) -> None:
        for row, flags, grad, *_ in self._rows:
            if flags & _C.TENSOR_RETAINS_GRAD and self._tensors[row].requires_grad:
                self._tensors[row].retain_grad()
            if grad != _C.NO_ROW and row not in self._bound:
                self._tensors[row].grad = self._tensors[grad]


def decode(
    message: _C.Message,
    context: LoadContext,
    *,
    graph: bool = True,
    model: nn.Module | None = None,
    names: Mapping[str, Tensor] | None = None,
    mapped: bool = False,
    join: Join | None = None,
    fill: Fill | None = None,
) -> Any:
    """Rebuilds a message's object. `join`, if given, replaces the stand-in leaves under a cut."""
    context = context.for_message(message)
    replays = graph and message.capture_method is not None
    with _torch.unobserved(), _torch.outside_inference():
        tensors = message.read_tensors(replays, context, mapped)
        if fill is not None:
            fill(tensors)
        flagged = message.flagged(replays)
        bound: set[int] = set()
        if flagged or replays or message.names():
            assembly = _Assembly(message, tensors, flagged, context)
            binder = Binder(model, names)
            try:
                with _torch.building_graph():
                    assembly.bind(binder, replays)
                    assembly.make_leaves()
                    if replays:
                        assembly.replay(model)
                    else:
                        assembly.cut(join)
                    assembly.restore_views()
                    assembly.restore_grads()
            except (AttributeError, RuntimeError, TypeError, ValueError) as error:
                raise FormatError(f"malformed message: torch refuses a tensor: {error}") from error
            bound = set(binder.bound)
        if message.has_notes:
            attributes.restore_attributes(message, tensors, bound, context)
        return message.decode_object(tensors, context)


_torch.never_compile(decode)
