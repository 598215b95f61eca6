"""Records the backward of a node that cannot be rebuilt, so that ops travel and code does not.

A trace is trusted only after it has given the node's own results on other random gradients.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradwire import _C, _torch
from gradwire._capture.lifter.calling import Gradients, NodeCall
from gradwire._capture.recorder.recorder import TraceRecorder
from gradwire._contract import BackwardTrace, LiftedOp
from gradwire._objects.nodes import nodes_under
from gradwire._torch import redispatching
from gradwire.errors import GraphError

Arrange = Callable[[Tensor], Tensor]

_ESCAPES = {"__array__", "__dlpack__", "data_ptr", "numpy", "storage", "tolist", "untyped_storage"}
# A constructor reads the tensors in a list as numbers, and hides that from dispatch modes.
_CONSTRUCTORS = {"as_tensor", "asarray", "new", "new_tensor", "sparse_coo_tensor", "tensor"}
_NUMBERS = {"__bool__", "__complex__", "__float__", "__index__", "__int__"}
_ENGINE_CALLS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


class _Escapes(TorchFunctionMode):
    """Refuses what a backward can do with a gradient that no dispatch mode sees."""

    def __init__(self, recorder: TraceRecorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if func in _ENGINE_CALLS:
            raise GraphError("its backward runs another backward")
        if name in _ESCAPES and self._recorder.is_traced(args):
            through = "NumPy" if name in ("numpy", "__array__") else f"{name}()"
            raise GraphError(f"its backward reads the gradient through {through}")
        lists = [item for item in (*args, *(kwargs or {}).values()) if type(item) in (list, tuple)]
        numbers = args if name in _NUMBERS else lists if name in _CONSTRUCTORS else None
        if numbers and self._recorder.is_traced(numbers):
            raise GraphError(f"it depends on the gradient's values, as numbers for {name}()")
        if name == "__set__" and func.__self__ in (Tensor.grad, Tensor.data):
            raise GraphError("its backward assigns to a tensor's .grad or .data")
        return func(*args, **(kwargs or {}))


class _WithoutOut(redispatching.SideMode):
    """No message may run an `out=` overload, so its plain twin and a copy are traced."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        plain = _torch.without_out(func) if "out" in kwargs else None
        if plain is None:
            return redispatching.run(func, *args, **kwargs)
        out = kwargs.pop("out")
        result = redispatching.run(plain, *args, **kwargs)
        if result.shape != out.shape:
            raise GraphError(f"{func.name()} resizes the tensor given as its out=")
        return out.copy_(result)


def _with_gaps(values: Tensor, step: int = 2) -> Tensor:
    room = values.new_empty([size + 1 for size in values.shape] + [step])
    return room.as_strided(values.shape, room.stride()[:-1]).copy_(values)


def _reversed_with_gaps(values: Tensor) -> Tensor:
    order = list(reversed(range(values.dim())))
    return _with_gaps(values.permute(order), step=3).permute(order)


def _same(expected: Tensor | None, actual: Tensor | None, exactly: bool = True) -> bool:
    if expected is None or actual is None:
        return expected is actual
    if len({(each.shape, each.dtype, each.layout) for each in (expected, actual)}) > 1:
        return False
    if expected.is_meta:
        return True
    is_exact = exactly and expected.is_cpu
    expected, actual = (tensor.detach().cpu().to_dense() for tensor in (expected, actual))
    if is_exact or not expected.numel():
        return torch.allclose(expected, actual, rtol=0, atol=0, equal_nan=True)
    # Other devices sum in an order that changes from run to run. A sum's error follows the size of
    # its terms, so one that happens to be near zero is judged by the largest.
    tolerance = torch.finfo(expected.dtype).eps ** 0.5
    largest = max(1.0, expected.abs().nan_to_num(nan=0.0, posinf=0.0).max().item())
    return torch.allclose(expected, actual, rtol=0, atol=tolerance * largest, equal_nan=True)


def _all_same(expected: Gradients, actual: Gradients, exactly: bool = True) -> bool:
    return all(_same(*pair, exactly) for pair in zip(expected, actual, strict=True))


def _has_custom_node(results: Gradients) -> bool:
    nodes = nodes_under(result for result in results if result is not None)
    return any(isinstance(node, _torch.PythonNode) for node in nodes)


class _Tracer:
    def __init__(self, call: NodeCall) -> None:
        self._call = call
        self._generator = torch.Generator().manual_seed(0)

    def _random(self, like: Any) -> Tensor:
        wide = torch.complex128 if like.dtype.is_complex else torch.float64
        wide = torch.float32 if like.dtype.itemsize <= 4 and not like.dtype.is_complex else wide
        values = torch.randn(like.shape, dtype=wide, generator=self._generator, device="cpu")
        return values.to(like.device, like.dtype)

    def _stand_ins(self) -> list[Tensor]:
        return [self._random(output) for output in self._call.outputs]

    def trace(self, arrange: Arrange, arrange_check: Arrange) -> BackwardTrace:
        gradients = [arrange(values) for values in self._stand_ins()]
        recorder = TraceRecorder()
        for gradient in gradients:
            recorder.add_parameter(gradient)
        with recorder, _WithoutOut(), _Escapes(recorder):
            results = self._call(gradients)
        trace = recorder.to_program(results)
        self.check(trace, arrange_check)
        return trace

    def check(self, trace: BackwardTrace, arrange: Arrange) -> None:
        program, constants = trace
        values = self._stand_ins()
        expected = self._call([arrange(item.clone()) for item in values])
        if not _all_same(expected, program.run([*map(arrange, values), *constants])):
            raise GraphError(
                "a trace of its backward gives other gradients than the backward itself: it runs "
                "compiled kernels, uses raw pointers or keeps state"
            )

    def trace_strided(self, contiguous: BackwardTrace) -> tuple[_C.Program | None, list[Tensor]]:
        """A trace for any strides. Without one, gradients will be made contiguous."""
        with suppress(Exception):
            return self.trace(_reversed_with_gaps, _with_gaps)
        program, constants = contiguous
        for arrange in (_reversed_with_gaps, _with_gaps):
            values = self._stand_ins()
            try:
                expected = self._call([arrange(item) for item in values])
            except Exception:
                continue  # The sender's would fail too, so there is no gradient to differ from.
            if not _all_same(expected, program.run([*values, *constants]), exactly=False):
                raise GraphError("its backward depends on the strides of its gradient")
        return None, []

    def sources(self, trace: BackwardTrace) -> list[list[int] | None]:
        """Which inputs get None, and not zeros, when some outputs have no gradient."""
        program, constants = trace
        count = len(self._call.outputs)
        if self._call.materializes:
            return [None] * len(self._call.edges)
        sources: list[list[int] | None] = [[] for _ in self._call.edges]
        for only in [*range(count), None]:
            values = self._stand_ins()
            filled = [item if at == only else item.zero_() for at, item in enumerate(values)]
            given = [item.clone() if at == only else None for at, item in enumerate(values)]
            replayed = partial(program.run, [*filled, *constants])
            try:
                results = self._call(given)
            except Exception:
                # The sender's own backward would fail too, so there is no gradient to differ from.
                results = [None] * len(sources) if only is None else replayed()
            else:
                pairs = zip(results, replayed(), strict=True)
                if not all(result is None or _same(result, other) for result, other in pairs):
                    raise GraphError("its backward treats an unused output otherwise than zeros")
            for position, result in enumerate(results):
                if result is not None:
                    sources[position] = None if only is None else [*(sources[position] or ()), only]
        return sources

    def differentiates_twice(self, trace: BackwardTrace) -> bool:
        """Whether its own derivatives, by the gradients and the saved tensors, are the node's."""
        program, constants = trace
        # Twins without a history keep this backward out of the user's graph.
        saved = self._call.saved
        trained = (tensor for tensor in saved if tensor is not None and tensor.requires_grad)
        twins = {id(tensor): tensor.detach().requires_grad_() for tensor in trained}
        values = [item.requires_grad_() for item in self._stand_ins()]
        inputs = [*values, *twins.values()]

        def swap(tensors: Sequence[Any]) -> list[Any]:
            return [twins.get(id(tensor), tensor) for tensor in tensors]

        try:
            with torch.enable_grad():
                expected = self._call([item.clone() for item in values], swap(saved))
                # The trace holds only the forward of a Function that the backward applies.
                if twins and _has_custom_node(expected):
                    return False
                results = program.run([*(item.clone() for item in values), *swap(constants)])
                state = self._generator.get_state()
                pulled = self._pull_back(expected, inputs)
                self._generator.set_state(state)
                also_pulled = self._pull_back(results, inputs)
                return _all_same([*expected, *pulled], [*results, *also_pulled])
        except Exception:
            return False

    def _pull_back(self, results: Gradients, inputs: list[Tensor]) -> Gradients:
        outputs = [result for result in results if result is not None and result.requires_grad]
        if not outputs:
            return [None] * len(inputs)
        seeds = list(map(self._random, outputs))
        return torch.autograd.grad(outputs, inputs, seeds, allow_unused=True)


def _operands(key: str, positions: Sequence[int]) -> list[_C.Operand]:
    return [_C.Operand(**{key: position}) for position in positions]


def dead_end(used: list[int]) -> LiftedOp:
    """For a node that has lost all its edges, as a view does whose base is detached in place."""
    outputs = _operands("output", used)
    return LiftedOp("gw::dead_end", tuple(outputs), None, outputs, 0)


def _histories(call: NodeCall, outputs: list[_C.Operand]) -> dict[int, _C.Operand | int]:
    """By id, what gives a saved tensor its history again: an edge, or an output's position."""
    histories: dict[int, _C.Operand | int] = {}
    edges = call.saved_inputs()
    for tensor in call.saved:
        if id(tensor) in edges:
            histories[id(tensor)] = operand = _C.Operand(edge=edges[id(tensor)])
            operand.value = tensor
    for tensor in call.saved_outputs():
        if tensor.output_nr in call.used:
            histories[id(tensor)] = position = call.used.index(tensor.output_nr)
            outputs[position].value = tensor
    return histories


def _trace(name: str, call: NodeCall) -> LiftedOp:
    tracer = _Tracer(call)
    outputs = _operands("output", call.used)
    histories = _histories(call, outputs)
    with torch.no_grad():
        contiguous = tracer.trace(Tensor.contiguous, Tensor.contiguous)
        # Code that clips or skips, unseen, does so only for extreme gradients.
        tracer.check(contiguous, lambda values: values * torch.finfo(values.dtype).max ** 0.4)
        strided = tracer.trace_strided(contiguous)
        sources = tracer.sources(contiguous)
        constants = [*contiguous.constants, *strided[1]]
        twice = all(id(item) in histories for item in constants if item.requires_grad)
        twice = twice and tracer.differentiates_twice(contiguous)
    traces: list[Any] = []
    for program, constants in (contiguous, strided):
        traces += program, [histories.get(id(item), item) if twice else item for item in constants]
    arguments = _operands("edge", call.edges), outputs, (name, *traces, sources, twice)
    return LiftedOp("gw::traced", arguments, None, outputs, 0)


def trace_node(name: str, call: NodeCall) -> LiftedOp:
    # A second derivative reaches the outputs that were saved, even if nothing else uses them.
    unused = {tensor.output_nr for tensor in call.saved_outputs()}.difference(call.used)
    if unused and call.materializes:
        wider = copy.copy(call)
        wider.used = sorted([*call.used, *unused])
        with suppress(GraphError):
            return _trace(name, wider)
    return _trace(name, call)
