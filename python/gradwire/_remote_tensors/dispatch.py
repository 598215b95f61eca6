"""Takes the ops that the callback in C cannot queue as they stand, and chooses their server.

An op over lists of tensors, such as `_foreach_add_`, is first split into one op for each server.
An op belongs to the server of the remote tensor that it writes. If it writes none, it belongs to
that of its largest remote tensor, and those that have no copy on the client count first. That
server's proxy then decides whether the op runs there or on the client (placement.py).
"""

import functools
import inspect
import types
from typing import Any, NoReturn

import torch
from torch import Tensor

from gradwire import _C, _torch
from gradwire._contract import RemoteCallbacks
from gradwire._objects.walking import map_instances
from gradwire._remote_tensors import call_planner, functions, operators, reshaping
from gradwire._remote_tensors.functions import Kind
from gradwire._remote_tensors.operators import OpCall
from gradwire._remote_tensors.tensor import (
    QUICK_MEMBERS,
    WRAP_ONLY_THE_FRONT,
    RemoteTensor,
    download,
)
from gradwire.errors import GraphError

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


def place_and_run(op: Any, args: Arguments, kwargs: Keywords | None) -> Any:
    kwargs = kwargs or {}
    if "c10d" in op.namespace:
        return op(*map_instances(_lend_to_collective, args, RemoteTensor), **kwargs)
    if op.name().startswith(operators.OVER_LISTS) and len(parts := _split_by_place(args)) > 1:
        return _run_in_parts(op, args, kwargs, parts)
    return _run(op, args, kwargs)


def _lend_to_collective(tensor: RemoteTensor) -> Tensor:
    """A module's output has a copy on the client, which a collective such as `all_gather` can read.
    A weight's copy is refused, since a broadcast into it would never reach the server."""
    if tensor._local_copy is None or tensor._handle.memory.is_weight:
        raise GraphError(f"a collective cannot use a remote tensor, so {WRAP_ONLY_THE_FRONT}")
    return tensor._lend_memory("a collective")


def _run(op: Any, args: Arguments, kwargs: Keywords) -> Any:
    call = OpCall.of(op, args, kwargs)
    remote = [each for each in call.written if isinstance(each, RemoteTensor)][:1]
    remote = remote or [each for each in call.tensors if isinstance(each, RemoteTensor)]
    if not remote:
        return op(*args, **kwargs)
    chosen = max(remote, key=lambda each: (each._local_copy is None, each.numel()))
    return chosen._handle.proxy.place(call)


def _split_by_place(args: Arguments) -> list[list[int]]:
    """Groups the indices of an op's lists by the servers and flags of the tensors at each index.

    The flags count because a server permits fewer ops on a sealed gradient than on other tensors.
    """
    lists = [each for each in args if isinstance(each, list) and each]
    if len({*map(len, lists)}) > 1:
        raise RuntimeError(f"the op's lists must have one length, not {[*map(len, lists)]}")
    parts: dict[tuple[Any, ...], list[int]] = {}
    for index, row in enumerate(zip(*lists, strict=True)):
        place = tuple(
            (each._handle.proxy, each._handle.flags) if isinstance(each, RemoteTensor) else None
            for each in row
        )
        parts.setdefault(place, []).append(index)
    return list(parts.values())


def _run_in_parts(op: Any, args: Arguments, kwargs: Keywords, parts: list[list[int]]) -> Any:
    names = operators.argument_names(op)

    def select(name: str, value: Any, indices: list[int]) -> Any:
        if isinstance(value, list) and value:
            return [value[index] for index in indices]
        return value[indices] if name == "scalars" and isinstance(value, Tensor) else value

    results: dict[int, Tensor] = {}
    for indices in parts:
        part = tuple(select(*pair, indices) for pair in zip(names, args, strict=False))
        if (made := _run(op, part, kwargs)) is not None:
            results.update(zip(indices, made, strict=True))
    return [results[index] for index in sorted(results)] if results else None


def _check_data_assignment(target: Tensor, value: Tensor) -> None:
    """Fetches the values before `target.data = value` gives them to a local tensor."""
    if isinstance(value, RemoteTensor) and not isinstance(target, RemoteTensor):
        value._prepare_to_be_data()


def _refuse_higher_order(name: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise GraphError(
        f"{name} is a higher-order op, which takes Python functions and so cannot run on a server. "
        "Keep that layer local, or pass it copies from .cpu()"
    )


def _add_quick_members() -> None:
    """Overrides each of torch's methods and attributes with a `_C.RemoteMethod`, which saves the
    microsecond that torch takes to look up `__torch_function__` and to call it."""
    for name, member in vars(_torch.TensorBase).items():
        if name in vars(RemoteTensor) or inspect.getattr_static(Tensor, name) is not member:
            continue
        if isinstance(member, types.GetSetDescriptorType) and not name.startswith("__"):
            accessors: Any = member.__get__, member.__set__, member.__delete__
            read, write, delete = map(_C.RemoteMethod, accessors)
            setattr(RemoteTensor, name, property(read, write, delete))
        elif isinstance(member, types.MethodDescriptorType):
            setattr(RemoteTensor, name, _C.RemoteMethod(member))
        else:
            continue
        QUICK_MEMBERS.add(name)
    for name in reshaping.METHODS:
        setattr(RemoteTensor, name, functools.partialmethod(reshaping.reshape_in_place, name))


@functools.cache
def install() -> None:
    """Tells C and torch about remote tensors, before the first one is made."""
    callbacks = RemoteCallbacks(
        tensor_class=RemoteTensor,
        make_tensor=_torch.make_bare_wrapper,
        forbid_pointer=_torch.forbid_pointer,
        place_and_run=place_and_run,
        in_inference_mode=torch.is_inference_mode_enabled,
        default_dtype=torch.get_default_dtype,
        # True means that the function is caught while gradients are enabled too.
        functions={
            function: known.kind in (Kind.LINEAR, Kind.DEVICE_DEPENDENT)
            for function, known in functions.BY_FUNCTION.items()
        },
        conditions=call_planner.CONDITIONS,
        catch_remote=_C.catch_remote,
        no_torch_function=_torch.NO_TORCH_FUNCTION,
        current_task=_torch.current_task,
        python_function=types.FunctionType,
        bind_method=types.MethodType,
        without_dispatch=_torch.without_dispatch,
        as_strided=Tensor.as_strided,
        as_subclass=Tensor.as_subclass,
        count_writes=_torch.count_writes,
        autocasts=_torch.autocasts,
        autocast_dtype=functools.partial(torch.get_autocast_dtype, "cpu"),
    )
    _C.set_remote_callbacks(callbacks)
    _add_quick_members()
    _torch.never_compile(place_and_run)
    _torch.allow_foreach(RemoteTensor)
    _torch.break_graphs_at(RemoteTensor)
    _torch.check_data_assignments(_check_data_assignment)
    _torch.handle_higher_order_ops(RemoteTensor, _refuse_higher_order)
    # tensor_split reads its indices through a pointer before the callback could fetch them.
    _torch.convert_arguments(
        torch.ops.aten.tensor_split.tensor_indices_or_sections,
        lambda tensor, indices, *rest: (tensor, *download([indices]), *rest),
    )
