"""Compares stages with the modules that they were made from."""

import copy

import torch

import gradwire as gw
from support.compare import assert_bit_equal, backpropagate, gradients_of, tensors_in


def one_step(module, args, kwargs=None):
    """The output, the gradients and the state after one forward and backward, under one seed."""
    module.zero_grad()
    leaves = [tensor.clone().requires_grad_(tensor.is_floating_point()) for tensor in args]
    torch.manual_seed(7)
    output = module(*(leaf.clone() for leaf in leaves), **(kwargs or {}))
    backpropagate(output)
    return {
        "output": [tensor.detach() for tensor in tensors_in(output)],
        "inputs": [leaf.grad for leaf in leaves],
        "gradients": gradients_of(module),
        "state": copy.deepcopy(dict(module.state_dict())),
    }


def assert_same_step(stage, module, *args, exact=True, **kwargs):
    __tracebackhide__ = True
    actual, expected = one_step(stage, args, kwargs), one_step(module, args, kwargs)
    if exact:
        assert_bit_equal(actual, expected)
    else:
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


class Chain(torch.nn.Module):
    """Runs stages in turn, and shows their tensors under the whole model's names."""

    def __init__(self, stages):
        super().__init__()
        self.stages = torch.nn.Sequential(*stages)

    def forward(self, *args):
        return self.stages(args[0] if len(args) == 1 else args)

    def named_parameters(self, *args, **kwargs):
        pairs = [pair for stage in self.stages for pair in stage.named_parameters()]
        return {id(parameter): (name, parameter) for name, parameter in reversed(pairs)}.values()

    def state_dict(self):
        return gw.merge(self.stages)


class Lambda(torch.nn.Module):
    """A module whose forward is `function(self, *args)`, with a Linear(4, 4) as `fc`."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        self.fc = torch.nn.Linear(4, 4)
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)
