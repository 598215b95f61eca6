"""A stage's program for its present mode and its most general inputs."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gradwire import _C
from gradwire.capture.journal import shape_of
from gradwire.description.network import BUFFER, INPUT, PARAMETER, Call, Network, Op, Value
from gradwire.description.sources.arguments import (
    argument_names,
    flattened,
    part_arguments,
    short_name,
    terms_in,
)
from gradwire.inspection.listings import Term
from gradwire.stages import Stage

_NEVER_CALLED = {"ModuleDict", "ModuleList"}
_MAX_DEPTH = 256
_FREE_SIZES = "A cut is priced with each free size at 1, such as for a batch of one."


def _value(dtype: Any, sizes: Iterable[Any], role: str | None = None, name: Any = None) -> Value:
    shape = [size if type(size) is int and 0 <= size < 1 << 63 else str(size) for size in sizes]
    value = Value(
        shape, str(dtype).removeprefix("torch."), name=None if name is None else str(name)
    )
    value.role = role or value.role
    return value


class _Reader:
    def __init__(self, network: Network, classes: dict[str, str], program_of: Any) -> None:
        self._network = network
        self._classes = classes
        self._program_of = program_of
        self._open: list[Call] = []
        self._numbers: Counter[str] = Counter()

    def _call(self, scope: str) -> Call:
        """A module's ops count as one call for as long as no other module's come between."""
        parts = scope.split(".")[:_MAX_DEPTH] if scope else []
        paths = [".".join(parts[:length]) for length in range(len(parts) + 1)]
        paths = [path for path in paths if self._classes.get(path) not in _NEVER_CALLED] or [""]
        for depth, path in enumerate(paths):
            if depth == len(self._open) or self._open[depth].path != path:
                self._numbers[path] += 1
                parent = self._open[depth - 1] if depth else None
                call = Call(path, str(self._classes[path]), self._numbers[path], parent, {})
                self._open[depth:] = [self._network.add_call(call)]
        del self._open[len(paths) :]
        return self._open[-1]

    def inputs(self, pattern: dict[str, Any], name: str) -> Iterator[Value | None]:
        if pattern["kind"] == "tensor":
            yield self._network.add_value(_value(pattern["dtype"], pattern["shape"], INPUT, name))
        elif pattern["kind"] == "number":
            yield None
        elif pattern["kind"] != "constant":
            items = pattern["items"]
            for key, item in items.items() if isinstance(items, dict) else enumerate(items):
                yield from self.inputs(item, f"{name}[{key!r}]" if name else str(key))

    def add_body(self, body: dict[str, Any], arguments: list[Value | None]) -> list[Value | None]:
        _, ops, outputs = self._program_of(body["program"])
        regions = body["regions"]
        values: list[Value | None] = [*(None for _ in regions), *arguments]
        shapes = iter(body.get("results", ()))

        def resolve(term: Term) -> Value | None:
            return values[int(term.details)] if term.kind == "value" else None

        for (name, _, count, terms), scope in zip(ops, body["scopes"], strict=True):
            args, kwargs = terms[0], terms[1] if len(terms) > 1 else {}
            results = [self._result(body, next(shapes, None)) for _ in range(count)]
            if name == "gw::call":
                region, args = regions[args[0].details], args[1:]
                if region["kind"] == "context":
                    inner = [resolve(term) for term in terms_in(args)][1:]
                    values += self.add_body(region["body"], inner)
                    continue
                name = str(region["name"])
            values += results
            # The rest compute or check sizes.
            if made := [value for value in results if value is not None]:
                inputs, settings = part_arguments(argument_names(name), args, kwargs, resolve)
                op = Op(short_name(name), self._call(scope), flattened(inputs), made, settings)
                self._network.add_op(op)
        return [resolve(term) for term in terms_in(outputs)]

    @staticmethod
    def _result(body: dict[str, Any], index: int | None) -> Value | None:
        if index is None:
            return Value(None, None)
        shape = body["shapes"][index]
        return None if shape is None else _value(shape[0], shape[1:])


def add_stage(
    network: Network,
    payload: dict[str, Any],
    shape: Callable[[Any], tuple[str, Any]],
    program_of: Callable[[Any], Any],
) -> None:
    """The two functions read a tensor and a program of the payload, which is live or listed."""
    plan = payload["plan"]
    modes = [mode for mode in plan["modes"] if mode["training"] == payload["training"]]
    route = (modes or plan["modes"])[0]["routes"][-1]
    if route.get("refusal") is not None:
        network.notes.append(f"The stage cannot run in this mode: {route['refusal']}")
        return
    reader = _Reader(network, plan["modules"], program_of)
    parameters = set(plan["parameters"])
    held = [_value(*shape(tensor), BUFFER) for tensor in route["constants"]]
    for name in route["reads"]:
        role = PARAMETER if name in parameters else BUFFER
        held.append(_value(*shape(payload["tensors"][name]), role, name))
    arguments = [None, None, *map(network.add_value, held), *reader.inputs(route["inputs"], "")]
    reader.add_body(route["body"], arguments)
    if _FREE_SIZES not in network.notes:
        network.notes.append(_FREE_SIZES)


def read_stages(stages: Iterable[Stage]) -> Network:
    network = Network("stage")
    for stage in stages:
        add_stage(
            network,
            stage.to_payload(),
            shape_of,
            lambda program: _C.list_program(program.encoded, Term),
        )
    return network
