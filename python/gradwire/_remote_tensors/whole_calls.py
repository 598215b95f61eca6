"""Calls that an accelerator runs whole, with gradients: attention, norms and recurrent layers.

The worker calls the function under its own autograd, and keeps that small graph under a handle. The
client's node saves the handle as it would a tensor, so activation checkpointing frees it and makes
it again. A backward is one more such call, and so it can be differentiated too.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire import _C, _torch
from gradwire._contract import RemoteOpPlan
from gradwire._objects.walking import map_instances, tensors_in
from gradwire._remote_tensors import devices, operators, placement, planner
from gradwire._remote_tensors.functions import Function
from gradwire._remote_tensors.gradient_hooks import download_gradient_of
from gradwire._remote_tensors.tensor import Geometry, RemoteTensor
from gradwire.errors import GraphError

_RECURRENT = torch.lstm, torch.gru, torch.rnn_relu, torch.rnn_tanh


def list_batch_sizes(known: Function, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A packed sequence's batch sizes must be on the CPU, so they travel as a list."""
    is_packed = known.function in _RECURRENT and isinstance(args[3], list | tuple)
    return (args[0], args[1].tolist(), *args[2:]) if is_packed else args


def with_batch_sizes(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if function in _RECURRENT and isinstance(args[3], list | tuple):
        args = args[0], torch.tensor(args[1], device=_torch.CPU), *args[2:]
    return function(*args, **kwargs)


# On the client.


def proxy_of(arguments: Any) -> Any:
    return next(x._handle.proxy for x in tensors_in(arguments) if isinstance(x, RemoteTensor))


def queue_call(known: Function, plan: Any, draws: bool, /, *args: Any, **kwargs: Any) -> Any:
    """NotImplemented leaves the call to run as ATen ops."""
    arguments = list_batch_sizes(known, args), kwargs
    proxy, tensors = proxy_of(arguments), list(tensors_in(arguments))
    if not all(isinstance(tensors[at], RemoteTensor) for at in plan.written):
        return NotImplemented
    options = {"seed": proxy.draw_seed() if draws else None}

    def queue(inputs: Sequence[Tensor], wanted: list[int]) -> list[Tensor]:
        operands = (placement.operand_for(proxy, each) for each in inputs)
        args, kwargs = map_instances(lambda _: next(operands), arguments)
        return _queue(proxy, plan, args, kwargs, wanted, options)

    return plan.returns(list(_apply(queue, tensors, is_backward=False)))


def _dtype_of(result: Any) -> torch.dtype:
    return result.geometry[5]  # type: ignore[no-any-return]


def _queue(
    proxy: Any, plan: RemoteOpPlan, args: Any, kwargs: Any, wanted: list[int], options: Any
) -> list[Tensor]:
    """Returns the results, and last the graph's handle if any gradient is wanted."""
    autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
    dtypes = list(map(_dtype_of, plan.results))
    options = options | {"wanted": wanted, "dtypes": dtypes, "autocast": autocast}
    if wanted:
        graph = planner.plan_result(Geometry((), (), 0, torch.bool))
        plan = plan._replace(name=f"{plan.name},c", results=(*plan.results, graph))
    keywords = kwargs | {"options": options}
    return _C.queue_op(proxy.queue, proxy, plan._replace(returns=list), args, keywords)  # type: ignore[no-any-return]


def _apply(
    queue: Callable[..., list[Tensor]], tensors: list[Tensor], is_backward: bool
) -> Sequence[Tensor]:
    wanted = [at for at, each in enumerate(tensors) if each.requires_grad]
    if not (wanted and torch.is_grad_enabled()):
        return queue(tensors, [])
    for tensor in tensors:
        if not isinstance(tensor, RemoteTensor):
            download_gradient_of(tensor)
    return RemoteCall.apply(queue, wanted, is_backward, *tensors)  # type: ignore[no-any-return]


class RemoteCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queue: Any, wanted: list[int], is_backward: bool, *inputs: Tensor) -> Any:
        *results, graph = queue(inputs, wanted)
        # Saving the inputs makes autograd notice a later write to one of them.
        ctx.save_for_backward(graph, *(inputs[at] for at in wanted))
        ctx.wanted, ctx.input_count, ctx.is_backward = wanted, len(inputs), is_backward
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        graph, *inputs = ctx.saved_tensors
        proxy, given = graph._handle.proxy, list(tensors_in(gradients))
        if not all(map(_torch.has_storage, given)):
            raise GraphError(
                "a batched backward, as with is_grads_batched or vectorize, cannot pass through "
                "attention, a norm or a recurrent layer on an accelerator: use a loop"
            )
        # A function's first output depends on all its inputs. Otherwise, as for attention's weights
        # or a double backward, only the worker can tell which inputs get no gradient at all.
        asks = ctx.is_backward or gradients[0] is None
        like = [*inputs, torch.empty(len(inputs), dtype=torch.bool, device="meta")]
        plan = planner.plan_new_tensors(operators.GRADIENTS, like, dense=True)

        def queue(tensors: Sequence[Tensor], wanted: list[int]) -> list[Tensor]:
            operands = (placement.operand_for(proxy, each) for each in tensors[len(inputs) :])
            arguments = graph, map_instances(lambda _: next(operands), gradients)
            return _queue(proxy, plan, arguments, {}, wanted, {"allow_unused": asks})  # type: ignore[arg-type]

        *results, is_used = _apply(queue, inputs + given, is_backward=True)
        pairs = zip(ctx.wanted, results, strict=True)
        found = dict(itertools.compress(pairs, is_used.tolist()) if asks else pairs)
        return None, None, None, *map(found.get, range(ctx.input_count))


# On the worker.


class _Graph(NamedTuple):
    leaves: list[Tensor]
    outputs: list[Tensor]


def _finish(outputs: list[Tensor], leaves: list[Tensor], options: dict[str, Any]) -> list[Tensor]:
    """Casts the outputs to the client's dtypes, and adds a handle if there is a graph to keep."""
    outputs = [each.to(dtype) for each, dtype in zip(outputs, options["dtypes"], strict=True)]
    if not leaves:
        return [each.detach() for each in outputs]
    handle = torch.zeros((), dtype=torch.bool, device=_torch.CPU)
    vars(handle)["graph"] = _Graph(leaves, outputs)
    return [*(each.detach() for each in outputs), handle]


def _with_leaves(arguments: Any, wanted: list[int], first: int = 0) -> tuple[Any, list[Tensor]]:
    """Makes a leaf of each wanted tensor, of which the first has the position `first`."""
    leaves, places = [], iter(range(first, 1 << 32))

    def convert(tensor: Tensor) -> Tensor:
        if next(places) in wanted:
            leaves.append(tensor := tensor.detach().requires_grad_())
        return tensor

    return map_instances(convert, arguments), leaves


def _autocast(device: torch.device, dtype: torch.dtype | None) -> Any:
    return torch.autocast(device.type, dtype, cache_enabled=False) if dtype else _torch.NO_CONTEXT


def run_call(
    function: Callable[..., Any], device: torch.device, /, *args: Any, options: Any, **kwargs: Any
) -> list[Tensor]:
    (args, kwargs), leaves = _with_leaves((args, kwargs), options["wanted"])
    if options["seed"] is not None:
        devices.seed_device(device, options["seed"])
    with torch.set_grad_enabled(bool(leaves)), _autocast(device, options["autocast"]):
        outputs = list(tensors_in(with_batch_sizes(function, *args, **kwargs)))
        return _finish(outputs, leaves, options)


def _apart(tensors: Sequence[Tensor], from_tensors: list[Tensor]) -> tuple[Tensor, ...]:
    """Autograd may give one tensor as two gradients, and the client takes each for new memory."""
    seen, found = set(map(_torch.storage_id, from_tensors)), []
    for tensor in tensors:
        found.append(tensor.clone() if _torch.storage_id(tensor) in seen else tensor)
        seen.add(_torch.storage_id(tensor))
    return tuple(found)


def run_backward(handle: Tensor, gradients: Any, *, options: Any) -> list[Tensor]:
    """Returns a gradient for each leaf, and a mask that is False where zeros stand for None.

    The positions in `wanted` count the graph's leaves, and then the given gradients.
    """
    graph: _Graph = vars(handle)["graph"]
    gradients, leaves = _with_leaves(gradients, options["wanted"], first=len(graph.leaves))
    pairs = zip(graph.outputs, gradients, strict=True)
    used = [(output, each) for output, each in pairs if each is not None and output.requires_grad]
    keeps_graph = bool(options["wanted"])
    with (
        torch.set_grad_enabled(keeps_graph),
        _autocast(graph.leaves[0].device, options["autocast"]),
    ):
        found = torch.autograd.grad(
            [output for output, _ in used],
            graph.leaves,
            [gradient for _, gradient in used],
            retain_graph=True,
            create_graph=keeps_graph,
            allow_unused=options["allow_unused"],
        )
        is_used = torch.tensor([each is not None for each in found], device=_torch.CPU)
        pairs = zip(found, graph.leaves, strict=True)
        filled = [torch.zeros_like(leaf) if each is None else each for each, leaf in pairs]
        results = [*_apart(filled, from_tensors=[gradient for _, gradient in used]), is_used]
        return _finish(results, graph.leaves + leaves if keeps_graph else [], options)
