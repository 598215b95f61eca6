"""The Description that `describe` returns."""

from functools import cached_property
from typing import Any, overload

from torch.autograd.graph import Node

from gradwire._capture.modules import origins
from gradwire._describe import analysis, findings
from gradwire._describe.network import Call, Network, Op, Value, known_sum
from gradwire._describe.views import data, dot, page, table
from gradwire._format import files


class Description:
    """A network by op and by module. `print` it, or let a notebook show it.

    `description["layer1.0"]` is a module's first call, and `description["relu#2"]` its second.
    `description[tensor.grad_fn]` is the op that made an autograd node.

    Attributes:
        modules: Each call of a module.
        ops: Each op, in the order of execution.
        values: The inputs, weights and activations.
        notes: What the source could not tell.
        flops: The floating-point operations of the forward. Only a model or a record tells them.
        cuts: For each name that `split(after=...)` takes, the bytes that would cross that cut.
    """

    def __init__(self, network: Network) -> None:
        analysis.complete(network)
        self._network = network
        self._calls = {f"{call.path}#{call.number}": call for call in reversed(network.calls)}
        self.modules: list[Call] = network.calls
        self.ops: list[Op] = network.ops
        self.values: list[Value] = network.values
        self.notes: list[str] = network.notes
        self.flops: int | None = known_sum(op.flops for op in network.ops)
        self.cuts: dict[str, int] = {row["after"]: row["bytes"] for row in data.cut_rows(network)}

    @cached_property
    def findings(self) -> list[findings.Finding]:
        """The first NaN and infinity, dead units and vanishing gradients, if values were kept."""
        return findings.find(self._network)

    @overload
    def __getitem__(self, key: str) -> Call: ...

    @overload
    def __getitem__(self, key: Node) -> Op: ...

    def __getitem__(self, key: str | Node) -> Call | Op:
        if isinstance(key, Node):
            for result in filter(None, map(self._network.results.get, origins.keys_of(key))):
                if result.producer is not None:
                    return result.producer
            raise KeyError(
                f"{key.name()} is the node of no op in the description. Unless it is a leaf's, "
                "describe a tensor whose graph has it, or the record that it was made under"
            )
        call = self._calls.get(key) or self._calls.get(f"{key}#1")
        if call is None:
            raise KeyError(f"no module call {key!r} is in the description")
        return call

    __iter__ = None

    def to_table(self, *, ops: bool = False, depth: int | None = None, full: bool = False) -> str:
        """A row for each module call down to `depth`, or with `ops`, for each op too.

        It folds repeated layers and fits 120 columns, unless it is `full`.
        """
        return table.to_table(self._network, self.findings, ops, depth, full)

    def to_dict(self, *, tensors: bool = False) -> dict[str, Any]:
        """Lists of rows, for JSON and pandas. `tensors` adds the values themselves, as lists."""
        return data.to_dict(self._network, self.findings, tensors)

    def to_dot(self, *, ops: bool = False, depth: int | None = None) -> str:
        """Graphviz source, with a box for each layer down to `depth`, or with `ops`, each op."""
        return dot.to_dot(self._network, ops, depth)

    def to_html(self, file: files.File | None = None) -> str:
        """One page that needs no network. It is also written to `file`, if that is given."""
        return page.written(page.to_html(self._network, self.to_dict()), file)

    def __repr__(self) -> str:
        return self.to_table()

    def _repr_html_(self) -> str:
        return page.in_frame(self.to_html())
