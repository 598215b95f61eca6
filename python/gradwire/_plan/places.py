"""The places at which a model can be cut: the work before each, and what would cross it."""

from collections.abc import Callable, Iterable
from functools import cache
from itertools import accumulate, chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradwire import _torch
from gradwire._capture.modules.module_trace import shape_of
from gradwire._capture.recorder.record import recording
from gradwire._describe import analysis
from gradwire._describe.network import INPUT, PARAMETER, Network, Op, Value, value_with
from gradwire._describe.sources.example import Example, leaving_no_trace
from gradwire._describe.sources.record import read_record
from gradwire._format import codecs
from gradwire._messages.public import dumps
from gradwire._objects.walking import map_instances, tensors_in
from gradwire._remote_tensors import RemoteTensor
from gradwire._serving.client.remote import Remote
from gradwire.errors import GraphError

_ATTENTION_BACKWARD = 2.5
"""The cost of attention's backward as a multiple of its forward, as in torch's FLOP counter."""


class Place(NamedTuple):
    after: str | None
    """The name of the module to cut after, as `split` takes it. None at the model's two ends."""
    depth: int
    """How deep in the model that module lies."""
    work: int
    """The floating-point operations of all that comes before it."""
    size: int | None
    """The bytes that a link here carries, both ways together. None at the last place."""
    sends_input: bool = False
    """Whether one of `_raw_inputs` would cross it."""


def _work(op: Op, training: bool) -> int:
    """An op's floating-point operations, with those of its backward if `training`.

    A product's backward is one more such product for each factor that needs a gradient.
    """
    flops = op.flops or 0
    if not training or not any(value.requires_grad for value in op.outputs):
        return flops
    if "attention" in op.name:
        return int(flops * (1 + _ATTENTION_BACKWARD))
    factors = [value for value in op.inputs if (value.shape or [])[1:]]
    return flops * (1 + min(sum(bool(value.requires_grad) for value in factors), 2))


def _sizer(codec: str | None, training: bool) -> Callable[[Value], int | None]:
    """The bytes of a value on a link, with those of its gradient."""

    def coded(tensor: Tensor | None, value: Value) -> int | None:
        if codec is None or tensor is None:
            return value.bytes
        if tensor.is_meta:
            raise GraphError("a codec is priced on real values, and the meta device has none")
        return len(dumps(tensor.detach().contiguous(), graph=False, codec=codec))

    @cache
    def size_of(value: Value) -> int | None:
        there = coded(value.activation, value)
        if there is None or not (training and value.requires_grad):
            return there
        is_by_shape = codec in codecs.LOSSY
        return there + ((there if is_by_shape else coded(value.gradient, value)) or 0)

    return size_of


def _values_in(nested: Any) -> Iterable[Value]:
    for tensor in {id(each): each for each in tensors_in(nested)}.values():
        value = value_with(shape_of(tensor))
        value.activation, value.requires_grad = tensor, tensor.requires_grad
        yield value


def _refuse_remote_parts(model: nn.Module) -> None:
    """Raises for a model with a Remote or offloaded layers, which `split` does not take."""
    remotes = (path for path, module in model.named_modules() if isinstance(module, Remote))
    offloaded = (name for name, each in model.named_parameters() if isinstance(each, RemoteTensor))
    if (name := next(chain(remotes, offloaded), None)) is not None:
        raise GraphError(
            f"{name or 'the model'} is on another machine already. Plan with the whole model, "
            "before gradwire.Remote or gradwire.offload"
        )


def _is_inference(weight: Tensor) -> bool:
    return not nn.parameter.is_lazy(weight) and weight.is_inference()


def _copy_of(example: Example) -> Example:
    """Copies the example, since the model may write to it, or it may hold inference tensors."""
    copies = {id(each): each.clone() for each in tensors_in(example) if type(each) is Tensor}
    copied: Example = map_instances(lambda each: copies.get(id(each), each), example)
    return copied


def _find_gradients(model: nn.Module, example: Example, output: Any) -> None:
    """Runs a backward for the record to watch, which touches no `.grad`."""
    roots = [each for each in tensors_in(output) if each.requires_grad]
    leaves = [each for each in (*model.parameters(), *tensors_in(example)) if each.requires_grad]
    if roots and leaves:
        torch.autograd.grad(roots, leaves, list(map(torch.randn_like, roots)), allow_unused=True)


def _tied_spans(network: Network) -> dict[Value, range]:
    """For each trained parameter, the ends of the calls after which a cut would tie it."""
    weights = analysis.held_weights(network)
    spans: dict[Value, range] = {}
    for op in network.ops:
        for value in filter(None, map(weights.get, op.inputs)):
            if value.role == PARAMETER and value.requires_grad:
                first = spans[value].start if value in spans else op.index + 1
                spans[value] = range(first, op.index + 1)
    return {value: span for value, span in spans.items() if span}


def _raw_inputs(network: Network) -> set[Value]:
    """The inputs, and what is computed from them with no parameter, such as a flattened image."""
    given = {value for op in network.ops for value in op.inputs if value.role == INPUT}
    learned: set[Value] = set()
    for op in network.ops:
        if op.parameters or not learned.isdisjoint(op.inputs):
            learned.update(op.outputs)
        elif not given.isdisjoint(op.inputs):
            given.update(op.outputs)
    return given


def survey(
    model: nn.Module, example: Example, codec: str | None, training: bool
) -> tuple[list[Place], list[str]]:
    """The places in order, and what the user should know of them."""
    _refuse_remote_parts(model)
    # With gradients if the weights allow it, since a stage runs the ops that the model runs then.
    with_grad = training or not any(map(_is_inference, model.parameters()))
    with _torch.outside_inference(), torch.set_grad_enabled(with_grad), leaving_no_trace(model):
        example = _copy_of(example)
        with recording(model, values=codec is not None) as recorded:
            output = model(*example.args, **example.kwargs)
        if training and codecs.lossless_part(codec):
            _find_gradients(model, example, output)
        network = read_record(recorded)
    analysis.complete(network)
    size_of = _sizer(codec, training)
    inputs, outputs = ([size_of(each) for each in _values_in(end)] for end in (example, output))
    if None in (*inputs, *outputs):
        raise GraphError("plan cannot size a nested tensor among the model's arguments or results")
    returned = sum(filter(None, outputs))
    work = [0, *accumulate(_work(op, training) for op in network.ops)]
    sizes = analysis.crossing_bytes(network, size_of)
    raw_counts = analysis.crossing_bytes(network, _raw_inputs(network).__contains__)
    tied = _tied_spans(network) if training else {}
    places = [Place(None, 0, 0, sum(filter(None, inputs)) + returned, True)]
    # Of the calls that end after the same op, the outermost comes last, and is the one kept.
    calls = sorted(network.calls, key=lambda call: (call.end or 0, -call.depth))
    calls = [call for call in calls if call.path and call.cut_bytes is not None]
    for end, call in {call.end: call for call in calls if call.end}.items():
        if (size := sizes[end - 1]) is not None and not any(end in each for each in tied.values()):
            is_raw = bool(raw_counts[end - 1])
            places.append(Place(call.name, call.depth, work[end], size + returned, is_raw))
    places.append(Place(None, 0, work[-1], None))

    notes = list(network.notes)
    if tied:
        name = max(tied, key=lambda value: len(tied[value])).name
        notes.append(
            f"No cut is offered between two uses of a trained weight, such as {name}. "
            "Freeze it to allow those."
        )
    if not work[-1]:
        notes.append("The model has no product or convolution, so only the links are counted.")
    return places, notes
