"""A stage's program for its present mode and its most general inputs."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gradwire import _C
from gradwire._capture.modules.module_trace import shape_of
from gradwire._describe.network import ACTIVATION, BUFFER, INPUT, PARAMETER, Call, Network, Value
from gradwire._describe.sources.arguments import read_op
from gradwire._format.inspection.listings import Term
from gradwire._format.outline import MAX_DEPTH
from gradwire._objects.walking import instances_in
from gradwire._stages import Stage

_NEVER_CALLED = {"ModuleDict", "ModuleList"}
_FREE_SIZES = "A cut is priced with each free size at 1, such as for a batch of one."


def _value(dtype: Any, sizes: Iterable[Any], role: str = ACTIVATION, name: Any = None) -> Value:
    shape = [size if type(size) is int and 0 <= size < 1 << 63 else str(size) for size in sizes]
    label = None if name is None else str(name)
    return Value(shape, str(dtype).removeprefix("torch."), role, label)


def _items(nested: Any) -> Iterable[tuple[Any, Any]]:
    return nested.items() if isinstance(nested, dict) else enumerate(nested)


def _filled(outputs: Any, results: list[Value | None]) -> Any:
    """What a stage returns, given its `outputs` of positions in `results`.

    Every container becomes a dict, unlike in `_objects.walking`, so that the next stage's pattern
    can look up a key or an index in the same way.
    """
    if isinstance(outputs, dict | list | tuple):
        return {key: _filled(item, results) for key, item in _items(outputs)}
    return results[outputs] if type(outputs) is int and outputs < len(results) else None


def _fits(value: Any, expected: Value) -> bool:
    def outline(item: Value) -> Any:
        return item.dtype, [size if type(size) is int else None for size in item.shape or ()]

    return isinstance(value, Value) and outline(value) == outline(expected)


class StageReader:
    """Adds stages' payloads to a network.

    A payload is a live stage's or is listed from a message. `read_tensor` gives the dtype, the
    sizes and the `requires_grad` of a tensor in whichever form it has them.
    """

    def __init__(
        self, network: Network, read_tensor: Callable[[Any], tuple[str, Any, bool]]
    ) -> None:
        self._network = network
        self._read_tensor = read_tensor
        self._classes: dict[str, str] = {}
        self._open: list[Call] = []
        self._numbers: Counter[str] = Counter()
        self._weights: dict[str, Value] = {}
        self._returned: Any = None

    def add_stage(self, payload: dict[str, Any], follows: bool) -> None:
        """A stage that `follows` takes what the one before it returned, where that fits."""
        network, plan = self._network, payload["plan"]
        modes = [mode for mode in plan["modes"] if mode["training"] == payload["training"]]
        variant = (modes or plan["modes"])[0]["routes"][-1]
        if variant.get("refusal") is not None:
            network.notes.append(f"The stage cannot run in this mode: {variant['refusal']}")
            return
        handed = dict.fromkeys(plan["arguments"][:1], self._returned if follows else None)
        inputs = list(self._inputs(variant["inputs"], "", handed))
        taken = set(network.outputs).intersection(inputs)
        # A later stage of the same model continues the open calls, except the innermost one.
        is_part = bool(taken) and self._classes[""] == plan["modules"][""]
        del self._open[max(len(self._open) - 1, 1) if is_part else 0 :]
        self._classes = plan["modules"]
        self._weights = {key: item for key, item in self._weights.items() if key in plan["tied"]}
        held = [self._add_tensor(tensor, BUFFER) for tensor in variant["constants"]]
        parameters = set(plan["parameters"])
        for name in variant["reads"]:
            if name not in self._weights:
                role = PARAMETER if name in parameters else BUFFER
                self._weights[name] = self._add_tensor(payload["tensors"][name], role, name)
            held.append(self._weights[name])
        results = self._add_body(variant["body"], [None, None, *held, *inputs])
        self._returned = _filled(variant["outputs"], results)
        network.outputs = [value for value in network.outputs if value not in taken]
        network.outputs += filter(None, results[len(variant["updates"]) :])
        if _FREE_SIZES not in network.notes:
            network.notes.append(_FREE_SIZES)

    def _add_tensor(self, tensor: Any, role: str, name: str | None = None) -> Value:
        dtype, sizes, requires_grad = self._read_tensor(tensor)
        value = self._network.add_value(_value(dtype, sizes, role, name))
        value.requires_grad = requires_grad
        return value

    def _call(self, scope: str) -> Call:
        """A module's ops count as one call for as long as no other module's come between."""
        parts = scope.split(".")[:MAX_DEPTH] if scope else []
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

    def _inputs(self, pattern: dict[str, Any], name: str, handed: Any) -> Iterator[Value | None]:
        if pattern["kind"] == "tensor":
            value = _value(pattern["dtype"], pattern["shape"], INPUT, name)
            yield handed if _fits(handed, value) else self._network.add_value(value)
        elif pattern["kind"] == "number":
            yield None
        elif pattern["kind"] != "constant":
            for key, item in _items(pattern["items"]):
                inner = handed.get(key) if isinstance(handed, dict) else None
                yield from self._inputs(item, f"{name}[{key!r}]" if name else str(key), inner)

    def _add_body(self, body: dict[str, Any], arguments: list[Value | None]) -> list[Value | None]:
        program = body["program"]
        is_listed = isinstance(program, Term)
        _, ops, outputs = program.details if is_listed else _C.list_program(program.encoded, Term)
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
                    inner = [resolve(term) for term in instances_in(args, Term)][1:]
                    values += self._add_body(region["body"], inner)
                    continue
                name = str(region["name"])
            values += results
            # An op with no tensor result only computes or checks sizes, and is left out.
            if made := [value for value in results if value is not None]:
                op, _ = read_op(name, (args, kwargs), resolve)
                op.call, op.outputs = self._call(scope), made
                self._network.add_op(op)
        return [resolve(term) for term in instances_in(outputs, Term)]

    @staticmethod
    def _result(body: dict[str, Any], index: int | None) -> Value | None:
        if index is None:
            return Value(None, None)
        shape = body["shapes"][index]
        return None if shape is None else _value(shape[0], shape[1:])


def read_stages(stages: Iterable[Stage]) -> Network:
    network = Network("stage")
    reader = StageReader(network, lambda tensor: (*shape_of(tensor), tensor.requires_grad))
    for stage in stages:
        reader.add_stage(stage._to_payload(), follows=True)
    return network
