"""Makes a server's own optimizer step, on the gradients that the client holds handles for.

`step="auto"` and `step="manual"` differ only in the trigger: the step of the client's optimizer
(`optimizers`), or `Remote.step`, which is `step_manually` here.
"""

import functools
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from gradwire import _torch
from gradwire._remote_tensors.sealed import WithheldGradient, is_sealed, withheld_error
from gradwire._remote_tensors.tensor import Flag, RemoteTensor, is_on
from gradwire._serving.client.proxy import ServerProxy
from gradwire._sessions import requests
from gradwire.errors import GraphError

Gradients = Mapping[Any, Tensor | None]


def is_fixed(tensor: Any) -> bool:
    """Whether it is a parameter of a server that trains nothing."""
    handle = tensor._handle if is_sealed(tensor) else None
    return handle is not None and handle.proxy.description.tensors[handle.number].is_fixed


def step_servers(gradients: Gradients, check_only: bool = False) -> None:
    """Makes the servers of these sealed parameters step their own optimizers on these gradients.

    Several servers are all asked first, so that none steps if another cannot.
    """
    # For each server, the handle of each gradient by the handle of its parameter.
    handles: dict[ServerProxy, dict[int, int]] = {}
    for parameter, gradient in gradients.items():
        own = handles.setdefault(server := parameter._handle.proxy, {})
        if gradient is not None:
            own[parameter._handle.number] = _handle_of(server, gradient)
    for server in handles if check_only or len(handles) > 1 else ():
        server.ask(requests.Step(True, server.settings.timeout), handles[server])
    for server in () if check_only else handles:
        server.ask(requests.Step(False, server.settings.timeout), handles[server])
        server.step_is_due = False


def _handle_of(server: ServerProxy, gradient: Any) -> int:
    if isinstance(gradient, WithheldGradient):
        raise withheld_error()
    if not (is_on(server, gradient) and gradient._handle.flags & Flag.GRADIENT):
        raise GraphError(
            "a server's own optimizer takes only the gradients that its backward gave. To assign "
            "others, serve the module with trainable=True"
        )
    return int(gradient._handle.number)


def step_manually(
    server: ServerProxy, parameters: list[RemoteTensor], grad_scale: float, local: Iterable[Tensor]
) -> bool:
    """Returns whether it stepped. `local` are the gradients that share an optimizer with these.

    It leaves no gradients, unless it raises for a misuse of a GradScaler.
    """
    gradients = {each: each.grad for each in parameters if each.grad is not None}
    if server.found_inf is not None and grad_scale != 1.0 and gradients:
        raise GraphError(
            "a GradScaler has unscaled the server's gradients already, since its optimizer holds "
            "the Remote's parameters: call Remote.step() without grad_scale"
        )
    # A GradScaler keeps a flag for each device, and `found_inf` is only the CPU's. So the server
    # follows what the scaler has done, which is to step the client's optimizer or to skip it.
    is_skipped = server.found_inf is not None and not server.awaits_manual_step
    if is_skipped and gradients and not server.found_inf and all(map(_is_finite, local)):
        raise GraphError(
            "a GradScaler has unscaled the server's gradients, and its optimizer has not stepped: "
            "call scaler.step(optimizer) before Remote.step(), or Remote.zero_grad() to skip a step"
        )
    try:
        if is_skipped:
            return False
        if server.unfinished_passes:
            raise GraphError("a backward pass failed part-way, so its gradients were dropped")
        if server.awaits_manual_step and not gradients:
            raise GraphError(
                "the optimizer has stepped, and zero_grad() has since cleared the server's "
                "gradients too: call Remote.step() before zero_grad()"
            )
        if grad_scale != 1.0 and gradients:
            if not torch.stack([each.isfinite().all() for each in gradients.values()]).all():
                return False
            for gradient in gradients.values():
                gradient.div_(grad_scale)
        step_servers(gradients)
        return True
    finally:
        server.found_inf, server.awaits_manual_step, server.unfinished_passes = None, False, set()
        for parameter in parameters:
            parameter.grad = None


def _is_finite(gradient: Tensor) -> bool:
    """Zero times infinity or NaN is NaN. Unlike `isfinite`, this works for a sparse gradient."""
    return float((gradient * 0).sum()) == 0


def before_manual_backward(server: ServerProxy, parameters: list[RemoteTensor]) -> None:
    """Notes the running pass, which counts as failed until it has succeeded."""
    if all(each.grad is None for each in parameters):
        server.unfinished_passes.clear()
        if server.awaits_manual_step:
            warnings.warn(
                f"zero_grad() has cleared gradients that the server at {server.peer} never "
                'applied. With step="manual", call Remote.step() after optimizer.step(). To skip '
                "a step on purpose, call Remote.zero_grad()",
                stacklevel=2,
            )
    server.awaits_manual_step = False
    server.unfinished_passes.add(task := _torch.current_task())
    _torch.call_after_task(functools.partial(server.unfinished_passes.discard, task))
