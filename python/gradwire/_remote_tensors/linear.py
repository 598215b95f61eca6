"""`linear` with gradients, as one op forward and one backward.

Through autograd it would be 13 ATen ops, most of them transposes and views, and those would be half
of all the ops of a Transformer's step. The client saves what torch saves, and the worker keeps
nothing.
"""

from typing import Any

import torch
from torch import Tensor

from gradwire import _C, _torch
from gradwire._contract import RemoteOpPlan
from gradwire._remote_tensors.functions import linear_backward
from gradwire._remote_tensors.gradient_hooks import download_gradient_of
from gradwire._remote_tensors.tensor import RemoteTensor


def is_supported(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """Whether torch would flatten the input to one matrix, as `linear_backward` assumes.

    The input may be local, as an encoder's output is for each layer of an offloaded decoder. torch
    would flatten it on the client, and each of those views would wait for its gradient.
    """
    tensors = (x, weight) if bias is None else (x, weight, bias)
    are_remote = all(isinstance(each, RemoteTensor) for each in tensors[type(x) is Tensor :])
    if not (are_remote and all(each.is_contiguous() for each in tensors)):
        return False
    has_usual_shapes = x.dim() > 2 and weight.dim() == 2 and min(weight.shape) > 1 and x.numel() > 0
    has_usual_bias = bias is None or bias.shape == weight.shape[:1]
    return has_usual_shapes and has_usual_bias and x.is_floating_point()


def queue_call(plan: RemoteOpPlan, x: Any, weight: Any, bias: Tensor | None = None) -> Any:
    # In a double backward, torch adds up the gradients of its views of the input and the weight
    # before it passes them on. The aliases keep that order, and so the same rounding.
    with _torch.without_dispatch():
        aliases = _as_subclass(x, type(x)), _as_subclass(weight, RemoteTensor)
    if isinstance(x, RemoteTensor):
        x._handle.attach(aliases[0])
    else:
        download_gradient_of(x)
    weight._handle.attach(aliases[1])
    return _apply(plan, *aliases, bias)


class RemoteLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: RemoteOpPlan, x: Any, weight: Any, bias: Tensor | None) -> Any:
        _, for_x, for_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if for_weight else None, weight if for_x else None)
        ctx.set_materialize_grads(False)
        proxy = weight._handle.proxy
        x = x if isinstance(x, RemoteTensor) else proxy.uploads.find(proxy, x)
        return _C.queue_op(proxy.queue, proxy, plan, (x, weight, bias), None)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        if gradient is None:
            return None, None, None, None
        wanted, (x, weight) = ctx.needs_input_grad, ctx.saved_tensors
        if type(x) is Tensor and not torch.is_grad_enabled():
            x = x.detach()  # Otherwise reading it would make its alias wait for the gradient.
        arguments = gradient, x, weight, wanted[3]
        # Where it cannot be one op, as under `create_graph`, `catch_remote` runs ordinary ones.
        found = iter(_C.catch_remote(linear_backward, (), arguments))
        return tuple([next(found) if each else None for each in wanted])


_as_subclass = Tensor.as_subclass
# `Function.apply` only adds support for functorch, under which no call is caught.
_apply = super(torch.autograd.Function, RemoteLinear).apply
