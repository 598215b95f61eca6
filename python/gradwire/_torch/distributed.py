"""The insides of torch's ways to train on several ranks."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn


def _is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` that does not import the class's module, since that takes long."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def local_optimizer(optimizer: Any) -> torch.optim.Optimizer | None:
    """The optimizer of this rank's share in a ZeroRedundancyOptimizer, or None for others."""
    is_zero = _is_instance(optimizer, "torch.distributed.optim", "ZeroRedundancyOptimizer")
    return optimizer.optim if is_zero and not optimizer._overlap_with_ddp else None


def unregistered_group(group: Any, prefix: str) -> Any:
    """The same ranks over gloo, with the same timeout. Only they take part in making it, it has no
    effect on the names of later groups, and `destroy_process_group` leaves it working."""
    dist: Any = torch.distributed
    place = dist.PrefixStore(prefix, group.get_group_store()), group.rank(), group.size()
    made, gloo = dist.ProcessGroup(*place), dist.ProcessGroup.BackendType.GLOO
    made._set_default_backend(gloo)
    timeout = group._get_backend(group._device_types[0]).options._timeout
    backend = dist.ProcessGroupGloo(*place, timeout)
    made._register_backend(torch.device("cpu"), gloo, backend)
    return made


def _unreduced_places(model: nn.Module) -> Iterator[tuple[str, Any, str]]:
    """Where FSDP holds gradients that no `.grad` shows yet: a path, an object and its attribute."""
    for path, module in model.named_modules():
        if _is_instance(module, "torch.distributed.fsdp", "FSDPModule"):
            state = module._get_fsdp_state()
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            for group in filter(None, groups):
                yield path, group, "_partial_reduce_output"
                for each in group.fsdp_params:
                    yield path, each, "unsharded_accumulated_grad"
                    if (whole := getattr(each, "_unsharded_param", None)) is not None:
                        yield path, whole, "grad"


def unreduced_gradients(model: nn.Module) -> list[str]:
    """The paths of FSDP's modules that hold such gradients."""
    places = _unreduced_places(model)
    return list({path: None for path, owner, name in places if getattr(owner, name) is not None})


def drop_unreduced_gradients(model: nn.Module) -> None:
    for _, owner, name in _unreduced_places(model):
        setattr(owner, name, None)


# DistributedDataParallel's buckets. An order lists the positions of its reducer's parameters.


def _reduced_parameters(wrapper: Any) -> list[nn.Parameter]:
    named = wrapper.module.named_parameters()
    return [x for name, x in named if x.requires_grad and name not in wrapper.parameters_to_ignore]


def mark_used_parameters(wrapper: Any) -> None:
    """Tells a reducer that finds unused parameters that those with a gradient have been used."""
    wrapper.reducer._reset_state()  # Its hooks would reduce, if a forward awaited its backward.
    for position, parameter in enumerate(_reduced_parameters(wrapper)):
        if parameter.grad is not None:
            wrapper.reducer._autograd_hook(position)


def can_order_buckets(wrapper: Any) -> bool:
    """Whether it reduces in the usual way. Hooks other than the casts may keep state."""
    embeddings = (x for x in wrapper.modules() if isinstance(x, nn.Embedding | nn.EmbeddingBag))
    hook_modules = (getattr(hook, "__module__", "") for hook, _ in wrapper._comm_hooks)
    return not (
        wrapper.find_unused_parameters
        or wrapper.static_graph
        or wrapper._delay_all_reduce_params
        or wrapper._use_python_reducer
        or any(each.sparse for each in embeddings)
        or any(not each.endswith("ddp_comm_hooks.default_hooks") for each in hook_modules)
        or any(hasattr(each, "_in_backward_optimizers") for each in wrapper.parameters())
    )


def _has_final_buckets(wrapper: Any) -> bool:
    """Whether a DDP wrapper has rebuilt its buckets, which it does once.

    If its next forward would rebuild them, this does so now. Every rank must call it.
    """
    if not wrapper._has_rebuilt_buckets:
        with contextlib.suppress(RuntimeError):  # A forward pass awaits its backward.
            wrapper._has_rebuilt_buckets = wrapper.reducer._rebuild_buckets()
    return bool(wrapper._has_rebuilt_buckets)


def bucket_order(wrapper: Any) -> list[int] | None:
    """The order of a wrapper's parameters in its buckets, or None before it has rebuilt them."""
    if not _has_final_buckets(wrapper):
        return None
    parameters = _reduced_parameters(wrapper)
    positions = {id(each): at for at, each in enumerate(parameters)}
    try:
        buckets = wrapper.reducer._get_zeros_like_grad_buckets()
        return [positions[id(each)] for bucket in buckets for each in bucket.parameters()]
    except (torch.OutOfMemoryError, KeyError):  # Parameters may have been frozen since.
        return None


def fits_buckets(wrapper: Any, order: Any) -> bool:
    """Whether a wrapper can still take this order of buckets. Every rank must call it."""
    positions = list(range(len(_reduced_parameters(wrapper))))
    return not _has_final_buckets(wrapper) and order is not None and sorted(order) == positions


def order_buckets(wrapper: Any, order: list[int]) -> None:
    """Shows the reducer a backward pass whose gradients come in this order, and are zero."""

    def announce(_: torch.Tensor) -> None:
        for position in order:
            wrapper.reducer._autograd_hook(position)

    parameters = _reduced_parameters(wrapper)
    gradients = [each.grad for each in parameters]
    for parameter in parameters:
        parameter.grad = None
    wrapper.reducer.prepare_for_forward()
    wrapper.reducer.prepare_for_backward([])
    with torch.inference_mode(False), torch.enable_grad():
        start = torch.zeros((), device=parameters[0].device, requires_grad=True)
        start.register_hook(announce)
        start.backward()
    _has_final_buckets(wrapper)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
