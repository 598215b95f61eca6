"""What a server does for an accelerator that it need not do for its CPU."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from gradwire import _torch
from gradwire._objects.walking import map_instances, tensors_in
from gradwire._remote_tensors import operators
from gradwire._remote_tensors.failures import DeviceLost
from gradwire._replay import checks, moving

# A client sends these only where it cannot send the call whole, as under a dispatch mode. Their
# arguments and results are then those of the CPU's kernels, which a GPU's do not match.
_MADE_FOR_THE_CPU = (
    "aten::mkldnn",
    "aten::native_layer_norm",
    "aten::native_group_norm",
    "aten::native_batch_norm",
)


def adapt(op: Any, function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """`function`, or what runs in its place on that device."""
    name = op.name()
    if device.type == "cpu":
        return function
    if name.startswith(_MADE_FOR_THE_CPU) or not _torch.has_kernel(name, device.type):
        return partial(_on_cpu, op, device)
    if places := moving.CPU_ARGUMENTS.get(name):
        return lambda *args, **kwargs: function(*moving.on_cpu(args, places), **kwargs)
    return function


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).synchronize(device)


def check_context(device: torch.device) -> None:
    """After a device-side assert or an illegal access, every call on a GPU fails from then on."""
    try:
        synchronize(device)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise DeviceLost(
            f"a kernel has failed on {device}, which this process cannot use any more: {cause}. "
            "The usual cause is an index that is out of range. A worker on a CPU names the op"
        ) from None


@contextlib.contextmanager
def checks_in_background() -> Iterator[None]:
    """Has the checks of ops' indices run on the device, where they need not be waited for."""
    token = checks.asserts_on_device.set(True)
    try:
        yield
    finally:
        checks.asserts_on_device.reset(token)


def seed_device(device: torch.device, seed: float) -> None:
    generator = torch.default_generator if device.type == "cpu" else torch.get_device_module(device)
    generator.manual_seed(int(seed))


def draw(function: Callable[..., Any], device: torch.device, /, *args: Any, seed: float) -> Any:
    if device.type == "cpu":
        return function(*args, generator=torch.Generator().manual_seed(int(seed)))
    seed_device(device, seed)
    return function(*args)


def _on_cpu(op: Any, device: torch.device, /, *args: Any, **kwargs: Any) -> Any:
    copies = {id(each): each.cpu() for each in tensors_in((args, kwargs))}
    local_args, local_kwargs = map_instances(lambda each: copies[id(each)], (args, kwargs))
    result = op(
        *local_args, **local_kwargs | ({"device": _torch.CPU} if "device" in kwargs else {})
    )
    for tensor in operators.written_by(op, args, kwargs):
        tensor.copy_(copies[id(tensor)])
    return map_instances(lambda each: each.to(device), result)
