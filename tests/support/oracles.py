"""What plain hooks see of a model, to compare descriptions with."""

from collections import Counter, OrderedDict
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import torch
from torch import nn
from torch.utils import _pytree as pytree

import gradwire as gw

from .models import resnet18, small_decoder, transformer_encoder


class Reusing(nn.Module):
    """It has adaptive pooling, log-softmax, functional ops and a layer that runs twice."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3, stride=2, padding=1)
        self.shared = nn.Linear(16, 16)
        self.pool = nn.AdaptiveAvgPool2d(2)
        self.head = nn.Sequential(nn.Linear(16, 5), nn.LogSoftmax(1))

    def forward(self, x):
        x = self.pool(torch.relu(self.conv(x))).flatten(1)
        return self.head(self.shared(torch.tanh(self.shared(x))) + x)


class Running(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


DESCRIBED = {
    "resnet18": (lambda: resnet18(10, width=4), lambda: torch.randn(2, 3, 64, 64)),
    "transformer": (transformer_encoder, lambda: torch.randn(2, 7, 32)),
    "reusing": (Reusing, lambda: torch.randn(2, 3, 10, 10)),
    "decoder": (small_decoder, lambda: torch.randint(64, (2, 9))),
}


def nodes_under(*tensors):
    """Each node once, in an order that depends only on the shape of the graph."""
    found = {}
    pending = [tensor.grad_fn for tensor in tensors]
    while pending:
        node = pending.pop()
        if node is not None and node not in found:
            found[node] = None
            pending.extend(following for following, _ in node.next_functions)
    return list(found)


def _tensors_in(nested):
    return [item for item in pytree.tree_leaves(nested, _is_opaque) if torch.is_tensor(item)]


def _is_opaque(item):
    return not isinstance(item, tuple | list | dict)


@contextmanager
def hooked(model):
    """Yields each call's input shapes, outputs and gradients, by path and call number."""
    calls, stack, numbers = {}, [], Counter()

    def before(path, args, kwargs):
        inputs = _tensors_in((args, kwargs))
        numbers[path] += 1
        stack.append((path, numbers[path]))
        calls[stack[-1]] = SimpleNamespace(inputs=[list(item.shape) for item in inputs])

    def after(output):
        outputs = _tensors_in(output)
        call = calls[stack.pop()]
        call.outputs = [item.detach().clone() for item in outputs]
        call.gradients = [None] * len(outputs)
        for index, item in enumerate(outputs):
            if item.requires_grad:
                item.register_hook(lambda g, at=index: call.gradients.__setitem__(at, g.clone()))

    with ExitStack() as hooks:
        for path, module in model.named_modules():
            hooks.enter_context(
                module.register_forward_pre_hook(
                    lambda _, args, kwargs, path=path: before(path, args, kwargs), with_kwargs=True
                )
            )
            hooks.enter_context(module.register_forward_hook(lambda _, __, output: after(output)))
        yield calls


def expected_paths(model, x):
    """For each node of `nodes_under(model(x))`, the path of its module."""
    marks, stack = [], []

    def mark():
        marks.append((torch.autograd._get_sequence_nr(), stack[-1] if stack else None))

    with ExitStack() as hooks:
        for path, module in model.named_modules():
            hooks.enter_context(
                module.register_forward_pre_hook(lambda *_, at=path: (stack.append(at), mark())[1])
            )
            hooks.enter_context(module.register_forward_hook(lambda *_: (stack.pop(), mark())[1]))
        output = model(x)
    owners = {id(item): name.rpartition(".")[0] for name, item in model.named_parameters()}
    return [
        owners[id(node.variable)]
        if hasattr(node, "variable")
        else [path for start, path in marks if start <= node._sequence_nr()][-1]
        for node in nodes_under(output)
    ]


HOSTILE_NAME = '</script><img src=x onerror="alert(1)">"];x->y\\N&lt;$data\x1b[2J\u202e\n'


def hostile_message():
    """Its module, that module's class, its setting and its parameters all have HOSTILE_NAME."""
    layer = type(HOSTILE_NAME, (nn.Linear,), {"__constants__": ["note"]})(2, 2)
    layer.note = HOSTILE_NAME[:40]
    model = nn.Sequential(OrderedDict({HOSTILE_NAME: layer}))
    with gw.record(model) as record:
        output = model(torch.ones(1, 2))
    return gw.dumps({HOSTILE_NAME: output}, record=record, model=model)
