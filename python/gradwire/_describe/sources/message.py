"""A message's metadata. No op of it is run, and none of its data is read."""

from typing import Any

from gradwire import _C
from gradwire._capture.node_table import kept_arguments
from gradwire._describe.network import INPUT, PARAMETER, VALUE, Network, Value, value_with
from gradwire._describe.sources import stage
from gradwire._describe.sources.arguments import read_op, short_name
from gradwire._describe.sources.step import read_step
from gradwire._format import steps
from gradwire._format.inspection import listings
from gradwire._format.inspection.listings import Term
from gradwire._format.outline import NO_RESULTS, read_notes
from gradwire._objects.walking import instances_in
from gradwire.errors import FormatError

# These only change what a tensor is to autograd.
_PASSING = {"gw::attach", "gw::freeze"}


def _tensor_terms(nested: Any) -> list[Term]:
    return [term for term in instances_in(nested, Term) if term.kind == "tensor"]


class _Rows:
    """A message's tensors, as values."""

    def __init__(self, message: _C.Message, network: Network) -> None:
        self._message = message
        self._network = network
        self._names: dict[int, str] = {}
        for entry in message.names():
            self._names.setdefault(entry.row, entry.name)
        flagged = message.flagged(True)
        self._anchors = {item.row: item.anchor for item in flagged if item.anchor != _C.NO_ROW}
        self._by_row: dict[int, Value | None] = {}
        self._counted: set[int] = set()

    def read_tensor(self, term: Term) -> tuple[str, Any, bool]:
        sent = self._message.tensor(term.details)
        return sent.dtype, sent.sizes, bool(sent.flags & _C.TENSOR_REQUIRES_GRAD)

    def value(self, row: int, name: str | None = None) -> Value | None:
        """None for the zeros that stand in where no gradient needs a tensor's values."""
        row = self._anchors.get(row, row)  # A frozen weight is used through a view of it.
        if row not in self._by_row:
            sent, name = self._message.tensor(row), self._names.get(row, name)
            role = PARAMETER if sent.flags & _C.TENSOR_PARAMETER else INPUT
            value = value_with((sent.dtype, sent.sizes), role)
            value.name, value.requires_grad = name, bool(sent.flags & _C.TENSOR_REQUIRES_GRAD)
            has_bytes = sent.storage < 0 or self._message.storage(sent.storage).blocks
            is_real = name or sent.flags or has_bytes
            self._by_row[row] = self._network.add_value(value) if is_real else None
        return self._by_row[row]

    def saved_bytes(self, terms: Any) -> int:
        """The bytes of these tensors that are sent only for backward, and not yet counted."""
        total = 0
        for term in _tensor_terms(terms):
            storage = self._message.tensor(term.details).storage
            if storage >= 0 and storage not in self._counted:
                self._counted.add(storage)
                blocks = self._message.storage(storage).blocks
                total += sum(block.size for block in blocks if block.role == "saved")
        return total

    def shapes_in(self, results: Any) -> list[Any]:
        """The dtype and sizes of each result that an op is given, or None if it is no tensor."""
        shapes: list[Any] = []
        for item in results if isinstance(results, list | tuple) else [results]:
            shapes += [self.read_tensor(term)[:2] for term in _tensor_terms(item)] or [None]
        return shapes


def _read_graph(message: _C.Message, network: Network) -> None:
    if (notes := read_notes(message)) is not None:
        network.add_outline(notes.outline)
    rows, is_lifted = _Rows(message, network), message.capture_method == "lifted"
    values: list[Value | None] = []
    saved_bytes = 0

    def resolve(term: Term) -> Value | None:
        if term.kind == "value":
            return values[int(term.details)]
        return rows.value(term.details) if term.kind == "tensor" else None

    _, ops, outputs = message.listing(_C.SECTION_GRAPH, Term)
    for index, (name, flags, count, terms) in enumerate(ops):
        args, kwargs = terms[0], terms[1] if flags & _C.OP_KEYWORDS else {}
        saved_bytes += rows.saved_bytes(terms) if is_lifted else 0
        if name in _PASSING and count == 1:
            values.append(resolve(args[0]))
            continue  # What it saves counts for the next op.
        # With None for `given`, the result has the shape of the first argument.
        given = terms[-1] if flags & _C.OP_GIVEN else None if name == "aten::detach" else ()
        title = short_name(name)
        if name == "gw::traced":
            title, given, args = str(args[2][0])[:200], args[1], args[:1]
        elif name == "gw::copy_slices":
            title, given, args = "CopySlices", args[1], [[args[0], *args[4][1]]]
        op, _ = read_op(name, (args, kwargs), resolve)
        if flags & _C.OP_GIVEN:
            kept = kept_arguments().get(name, ())
            op.settings = {key: item for key, item in op.settings.items() if key in kept}
        # The notes have the shapes of a recorded op's results, and a lifted op is given its own.
        shapes: list[Any] = rows.shapes_in(given)
        if notes is not None and notes.op_results[index] != NO_RESULTS:
            noted = notes.results[notes.op_results[index]][:count]
            shapes = [None if shape < 0 else notes.outline.shapes[shape] for shape in noted]
        elif given is None and op.inputs:
            shapes = [(op.inputs[0].dtype, op.inputs[0].shape)]
        shapes += [(None, None)] * (count - len(shapes))
        results = [None if shape is None else value_with(shape) for shape in shapes[:count]]
        values += results
        op.name, op.outputs = title, [value for value in results if value is not None]
        op.call = None if notes is None else network.call_at(notes.op_calls[index])
        op.watched = bool(network.calls)
        op.saved_bytes, saved_bytes = saved_bytes if is_lifted else None, 0
        network.add_op(op)
    returned = (term for term in instances_in(outputs[0], Term) if term.kind == "value")
    network.outputs += filter(None, map(resolve, returned))


def _read_object(message: _C.Message, network: Network) -> None:
    obj = listings.object_of(message)
    found = list(listings.walk(obj))
    rows = _Rows(message, network)
    stages = [listings.contents_of(term) for _, term in found if listings.is_stage(term)]
    reader = stage.StageReader(network, rows.read_tensor)
    for payload in stages:
        reader.add_stage(payload, follows=isinstance(obj, list | tuple))
    if not stages:
        for path, term in found:
            value = rows.value(term.details, path) if term.kind == "tensor" else None
            if value is not None and value.role == INPUT:
                value.role = VALUE
        network.notes.append("The message holds values only, and no graph.")


def read_message(message: _C.Message) -> Network:
    network = Network("message")
    for step in steps.listed_in(listings.object_of(message)):
        return read_step(step)
    try:
        (_read_object if message.capture_method is None else _read_graph)(message, network)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise FormatError(f"malformed message: it cannot be described: {error!r}") from error
    return network
