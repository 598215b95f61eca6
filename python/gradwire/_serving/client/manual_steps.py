"""`Remote.step`: the same step of a server's own optimizer, at a moment that the client chooses."""

import torch

from gradwire import _torch
from gradwire._remote_tensors.tensor import RemoteTensor
from gradwire._serving.client import steps
from gradwire._serving.client.proxy import ServerProxy
from gradwire.errors import GraphError


def step(server: ServerProxy, parameters: list[RemoteTensor], grad_scale: float) -> bool:
    """Returns whether it stepped. In any case it leaves no gradients."""
    gradients = {each: each.grad for each in parameters if each.grad is not None}
    found_inf, problem = server.found_inf, _problem_with(server, bool(gradients))
    if found_inf is not None and grad_scale != 1.0 and gradients:
        raise GraphError(
            "a GradScaler has unscaled the server's gradients already, since its optimizer holds "
            "the Remote's parameters: call Remote.step() without grad_scale"
        )
    try:
        if found_inf is not None and bool(found_inf):
            return False
        if problem is not None:
            raise GraphError(problem)
        if grad_scale != 1.0 and gradients:
            if not torch.stack([each.isfinite().all() for each in gradients.values()]).all():
                return False
            for gradient in gradients.values():
                gradient.div_(grad_scale)
        if gradients:
            steps.step_servers({server: gradients})
        return True
    finally:
        server.found_inf, server.pass_has_failed, server.awaits_manual_step = None, False, False
        for parameter in parameters:
            parameter.grad = None


def _problem_with(server: ServerProxy, has_gradients: bool) -> str | None:
    if server.pass_has_failed:
        return "a backward pass failed part-way, so its gradients were dropped and not applied"
    if server.awaits_manual_step and not has_gradients:
        return (
            "the optimizer has stepped, and zero_grad() has since cleared the server's gradients "
            "too: call Remote.step() before zero_grad()"
        )
    return None


class _Pass:
    """Only the engine's list of callbacks holds it, so it is freed unfinished if the pass fails."""

    def __init__(self, server: ServerProxy) -> None:
        self._server: ServerProxy | None = server

    def finish(self) -> None:
        self._server = None

    def __del__(self) -> None:
        if self._server is not None:
            self._server.pass_has_failed = True


def before_accumulating(server: ServerProxy, parameters: list[RemoteTensor]) -> None:
    """Spoils the gradients if the running backward pass fails."""
    server.pass_has_failed &= any(each.grad is not None for each in parameters)
    server.awaits_manual_step = False
    _torch.call_after_task(_Pass(server).finish)
