"""Tensor subclasses that follow torch's flatten protocol, which travel as their inner tensors.

Autograd sees only the outer tensor. So across a cut, `_Unwrap` gives its history to plain tensors,
and on the reader `_Wrap` gives theirs to the rebuilt one. A gradient of the same class, as a jagged
tensor's is, travels as those of the floating-point inner tensors. A plain one, as a quantized
weight's is, travels as that of a *carrier*: zeros of the outer shape, which cost no bytes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradwire import _torch
from gradwire._format import storages
from gradwire._objects.instance_attributes import attributes_of
from gradwire._objects.kinds import Family, class_name
from gradwire.errors import GraphError, LimitError

# On a plain tensor that has an outer one's history: that tensor, and which of its parts this is.
PART_OF = "_gradwire_part_of"


class _Details(NamedTuple):
    meta: Any
    sizes: list[int] | None
    """None, like the strides, for a tensor with a ragged dimension."""
    strides: list[int] | None
    requires_grad: bool
    is_parameter: bool
    carrier: Tensor | None
    grad: Tensor | None


def follows_protocol(cls: type) -> bool:
    return issubclass(cls, Tensor) and hasattr(cls, "__tensor_unflatten__")


def _flatten(tensor: Any) -> tuple[dict[str, Any], Any]:
    tensor = tensor.detach()
    names, meta = tensor.__tensor_flatten__()
    return {name: getattr(tensor, name) for name in names}, meta


def _differentiable(inner: dict[str, Any]) -> list[str]:
    floating = (name for name, x in inner.items() if x.is_floating_point() or x.is_complex())
    return [name for name in floating if inner[name].numel()]


def _geometry(tensor: Tensor) -> tuple[list[int] | None, list[int] | None]:
    if all(type(size) is int for size in tensor.shape):
        return list(tensor.shape), list(tensor.stride())
    return None, None


def _unflatten(cls: Any, inner: dict[str, Any], meta: Any, sizes: Any, strides: Any) -> Any:
    geometry = (None, None) if sizes is None else (torch.Size(sizes), tuple(strides))
    return cls.__tensor_unflatten__(inner, meta, *geometry)


class _Unwrap(torch.autograd.Function):
    """Gives the carrier, and then the differentiable inner tensors."""

    @staticmethod
    def forward(ctx: Any, outer: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        inner, meta = _flatten(outer)
        ctx.names, (sizes, strides) = _differentiable(inner), _geometry(outer)
        ctx.cls, ctx.form = type(outer.detach()), (meta, sizes, strides)
        ctx.others = {name: None if name in ctx.names else each for name, each in inner.items()}
        carrier = torch.zeros((), dtype=outer.dtype, device=outer.device).expand(sizes or ())
        return carrier, *(inner[name].detach() for name in ctx.names)

    @staticmethod
    def backward(ctx: Any, plain: Tensor | None, *inner: Any) -> Any:
        if not inner or inner[0] is None:
            return plain
        found = {name: each.contiguous() for name, each in zip(ctx.names, inner, strict=True)}
        wrapped = _unflatten(ctx.cls, ctx.others | found, *ctx.form)
        return wrapped if plain is None else wrapped + plain


class _Wrap(torch.autograd.Function):
    """The outer tensor comes in a list, so that it is no input."""

    @staticmethod
    def forward(ctx: Any, outer: list[Tensor], carrier: Tensor, *parts: Tensor) -> Tensor:
        inner, ctx.meta = _flatten(outer[0])
        ctx.cls, ctx.names, ctx.has_run = type(outer[0]), _differentiable(inner), False
        ctx.others = {name: each for name, each in inner.items() if name not in ctx.names}
        return outer[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if type(gradient) is Tensor:
            return None, gradient, *[None] * len(ctx.names)
        inner, meta = _flatten(gradient) if type(gradient) is ctx.cls else ({}, None)
        others = [(each, inner.get(name)) for name, each in ctx.others.items() if each.numel()]
        is_alike = meta == ctx.meta and _differentiable(inner) == ctx.names
        if not (is_alike and all(b is not None and torch.equal(a, b) for a, b in others)):
            raise GraphError(
                f"the gradient of a {class_name(ctx.cls)} has another form than the tensor itself, "
                "so it cannot cross the cut: send plain tensors"
            )
        # The gradients of two passes are added part by part, which is wrong for codes and a scale.
        if ctx.has_run and len(ctx.names) > 1:
            raise GraphError(f"only one backward pass can cross a cut through a {ctx.cls.__name__}")
        ctx.has_run = True
        return None, None, *(inner[name] for name in ctx.names)


def differentiable_parts(outer: Any) -> Sequence[Tensor]:
    """Plain tensors whose gradients reach `outer`."""
    with _torch.building_graph():
        parts = [outer.to_local()] if is_distributed_class(type(outer)) else _Unwrap.apply(outer)
    for index, part in enumerate(parts):
        vars(part)[PART_OF] = outer, index
    return parts


def owner_of(tensor: Tensor) -> Tensor:
    """The tensor that the user sent, of which this may be a part."""
    owner: Tensor = tensor.__dict__[PART_OF][0] if PART_OF in tensor.__dict__ else tensor
    return owner


def _check_history(value: Tensor, graph: bool) -> None:
    if graph and value.grad_fn is not None:
        raise GraphError(
            f"the graph of a {class_name(type(value))} cannot travel; send a cut with graph=False, "
            "or its values with detach()"
        )


def take_apart(value: Tensor, graph: bool, grads: bool) -> tuple[Any, Any]:
    _check_history(value, graph)
    inner, meta = _flatten(value)
    carrier = None
    if value.requires_grad and not graph:
        carrier, *parts = differentiable_parts(value)
        inner.update(zip(_differentiable(inner), parts, strict=True))
    grad = value.grad if grads and value.is_leaf else None
    is_parameter = isinstance(value, nn.Parameter)
    details = _Details(meta, *_geometry(value), value.requires_grad, is_parameter, carrier, grad)
    return (class_name(type(value.detach())), tuple(details)), inner


def _check_jagged(tensor: Any) -> None:
    """Checks a jagged tensor's offsets and lengths, which torch's kernels use unchecked."""
    offsets, lengths = tensor.offsets(), tensor.lengths()
    if offsets.dim() != 1 or (lengths is not None and lengths.shape != (len(offsets) - 1,)):
        raise ValueError("its offsets and lengths do not fit each other")
    if not storages.may_walk(offsets):
        raise LimitError(
            "the offsets of jagged tensors repeat the bytes that are stored for them too often; "
            "have the sender clone() them"
        )
    ragged = next(at for at, size in enumerate(tensor.shape) if type(size) is not int)
    starts, room = offsets[:-1], tensor.values().size(ragged - 1)
    ends = offsets[1:] if lengths is None else starts + lengths
    if not tensor.is_meta and bool(((starts < 0) | (ends < starts) | (ends > room)).any()):
        raise ValueError("its offsets reach outside of its values")


def _build(cls: Any, sent: Any, inner: dict[str, Any]) -> Any:
    details = _Details(*sent)
    plain = {name: each.detach() if each.requires_grad else each for name, each in inner.items()}
    tensor = _unflatten(cls, plain, details.meta, details.sizes, details.strides)
    if tensor.layout == torch.jagged:
        _check_jagged(tensor)
    if details.carrier is not None:
        with _torch.building_graph():
            parts = (inner[name] for name in _differentiable(inner))
            return _Wrap.apply([tensor], details.carrier, *parts)
    return _as_leaf(tensor, details.requires_grad, details.is_parameter, details.grad)


def _as_leaf(tensor: Tensor, requires_grad: bool, is_parameter: bool, grad: Any) -> Tensor:
    leaf = nn.Parameter(tensor, requires_grad) if is_parameter else tensor
    if grad is not None:
        leaf.grad = grad
    return leaf.requires_grad_() if requires_grad else leaf


# A DTensor's mesh holds process groups, which cannot travel, so only its local shard is sent. A
# reader that is the same rank of the same mesh gets a DTensor again. Any other reader gets a plain
# tensor if the shard is the whole tensor, and otherwise an error.


class OnlyAPart(Exception):
    """The reader cannot rebuild a DTensor, and the message holds less than all of it.

    Its arguments are the error's text, the local part, and whether the message forbids taking that
    part, as every message since format 1.2 does.
    """


def is_distributed_class(cls: type) -> bool:
    return any(class_name(base) == "torch.distributed.tensor.DTensor" for base in cls.__mro__)


def _placement_name(placement: Any) -> tuple[str, Any]:
    name = type(placement).__name__
    if name not in ("Partial", "Replicate", "Shard"):
        raise GraphError(f"a DTensor that is placed by {name} cannot travel; send its to_local()")
    return name, getattr(placement, "dim" if name == "Shard" else "reduce_op", None)


def take_distributed_apart(value: Any, graph: bool, grads: bool) -> tuple[Any, Any]:
    _check_history(value, graph)
    is_cut = value.requires_grad and not graph
    local = differentiable_parts(value)[0] if is_cut else value.detach().to_local()
    mesh, placements = value.device_mesh, list(map(_placement_name, value.placements))
    place = mesh.mesh.tolist(), mesh.mesh_dim_names, torch.distributed.get_rank(), placements, True
    grad = value.grad if grads and value.is_leaf else None
    leaf = None if is_cut else (value.requires_grad, isinstance(value, nn.Parameter), grad)
    return ("torch.distributed.tensor.DTensor", (place, *_geometry(value), leaf)), local


def _build_distributed(cls: Any, details: Any, local: Tensor) -> Any:
    (ranks, names, rank, placements, *needs_mesh), sizes, strides, leaf = details
    is_rank = cls is not None and torch.distributed.is_initialized()
    world = torch.distributed.get_world_size() if is_rank else 0
    # Any other mesh makes process groups, which every rank would have to join in.
    is_world = ranks == list(range(world)) or torch.tensor(ranks).numel() == world == 1
    is_replica = all(name == "Replicate" for name, _ in placements)
    if not (is_world and (is_replica or rank == torch.distributed.get_rank())):
        if not is_replica and torch.tensor(ranks).numel() > 1:
            raise OnlyAPart(
                f"the message holds only rank {rank}'s part of a DTensor of shape {list(sizes)}, "
                f"and this process is not that rank of a mesh {ranks} over all ranks, with "
                "torch.distributed.tensor imported. Send its full_tensor() or its to_local(), or "
                "save a sharded model with gw.save_checkpoint(group=)",
                local,
                bool(needs_mesh),
            )
        return local
    from torch.distributed import tensor as distributed
    from torch.distributed.device_mesh import DeviceMesh

    kinds = {name: getattr(distributed, name) for name in ("Partial", "Replicate", "Shard")}
    placed = [kinds[name]() if each is None else kinds[name](each) for name, each in placements]
    mesh = DeviceMesh(local.device.type, ranks, mesh_dim_names=names)
    with _torch.building_graph():
        tensor = cls.from_local(local, mesh, placed, shape=torch.Size(sizes), stride=tuple(strides))
    return tensor if leaf is None else _as_leaf(tensor, *leaf)


def _own_attributes(value: Tensor) -> list[str]:
    """The attributes that the class or torch gave the tensor, and not the user.

    `detach` makes a new instance, which has only the attributes that the class sets.
    """
    made = {*attributes_of(value.detach()), _torch.PARAMETER_MARK}
    added = (name for name in attributes_of(value) if name not in made)
    return [*made, *(x for x in added if hasattr(type(value), x) or _torch.is_process_local(x))]


def families(graph: bool, grads: bool) -> tuple[Family, Family]:
    """The options are those of `dumps`."""
    return (
        Family(
            "distributed_tensor",
            is_distributed_class,
            lambda value: take_distributed_apart(value, graph, grads),
            _build_distributed,
            is_container=False,
            builds_without_class=True,
            own_attributes=_own_attributes,
        ),
        Family(
            "tensor_subclass",
            follows_protocol,
            lambda value: take_apart(value, graph, grads),
            _build,
            own_attributes=_own_attributes,
            remedy="import it, and name it in allow=",
        ),
    )
