"""The insides of torch's ways to train on several ranks."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn


def _is_instance(value: object, module: str, name: str) -> bool:
    """Without importing the module, which takes long."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def local_optimizer(optimizer: Any) -> torch.optim.Optimizer | None:
    """Of a ZeroRedundancyOptimizer, the optimizer that has this rank's share."""
    is_zero = _is_instance(optimizer, "torch.distributed.optim", "ZeroRedundancyOptimizer")
    return optimizer.optim if is_zero and not optimizer._overlap_with_ddp else None


def unregistered_group(group: Any, prefix: str) -> Any:
    """The same ranks over gloo. Only they take part in making it, it has no effect on the names of
    later groups, and `destroy_process_group` leaves it working."""
    dist: Any = torch.distributed
    place = dist.PrefixStore(prefix, group.get_group_store()), group.rank(), group.size()
    made, gloo = dist.ProcessGroup(*place), dist.ProcessGroup.BackendType.GLOO
    made._set_default_backend(gloo)
    backend = dist.ProcessGroupGloo(*place, dist.default_pg_timeout)
    made._register_backend(torch.device("cpu"), gloo, backend)
    return made


def unreduced_gradients(model: nn.Module) -> Iterator[str]:
    """The paths of FSDP's modules that hold gradients which no `.grad` shows yet."""
    for path, module in model.named_modules():
        if not _is_instance(module, "torch.distributed.fsdp", "FSDPModule"):
            continue
        state = module._get_fsdp_state()
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        for group in filter(None, groups):
            held = [group._partial_reduce_output]
            for each in group.fsdp_params:
                whole = getattr(each, "_unsharded_param", None)
                held += [each.unsharded_accumulated_grad, None if whole is None else whole.grad]
            if any(each is not None for each in held):
                yield path
