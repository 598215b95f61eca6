"""The operator survey's routes for remote tensors. Each sample is compared with a local run.

tests/capture/operator_survey.py runs this for `--route worker` and `--route server`. A served
module runs fewer ops than a worker, so that route also tries the ops that fall back to the client.
"""

import contextlib
import copy
import functools
import multiprocessing
import os

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import gradwire as gw
from support.compare import difference

ROUTES = ("worker", "server")


def _holder():
    """New remote tensors are made from its one parameter."""
    holder = torch.nn.Identity()
    holder.anchor = torch.nn.Parameter(torch.zeros(1))
    return holder


@contextlib.contextmanager
def running_peer(route, address):
    if route == "worker":
        work = functools.partial(gw.worker, address, timeout=10)
    else:
        work = functools.partial(gw.serve, _holder(), address, trainable=True, timeout=10)
    process = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


class Session:
    """One offloaded or served module, beside which samples are put."""

    def __init__(self, route, address):
        self.is_served, self.address, self.latest = route == "server", address, None
        if self.is_served:
            self.holder = gw.Remote(address, timeout=10)
        else:
            self.holder = _holder()
            gw.offload(self.holder, address, timeout=10)

    def tensor(self, tensor):
        """With the same strides and offset, in a storage with the same contents."""
        if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
            return tensor
        count = tensor.untyped_storage().nbytes() // tensor.itemsize
        memory = self.holder.anchor.new_empty(count, dtype=tensor.dtype)
        memory.copy_(tensor.detach().as_strided((count,), (1,), 0))
        remote = memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return remote.detach().requires_grad_(tensor.requires_grad)

    def module(self, module):
        module = copy.deepcopy(module)
        if not self.is_served:
            # An offload keeps every module that it has had, so each gets a new one.
            if self.latest is not None:
                self.latest.close(discard=True)
            self.latest = gw.offload(holder := _holder(), self.address, timeout=10)
            holder.surveyed = module
            holder(None)  # Its new parameters move now.
            return module
        for layer in module.modules():
            for name, parameter in list(layer.named_parameters(recurse=False)):
                if not torch.nn.parameter.is_lazy(parameter):
                    setattr(layer, name, torch.nn.Parameter(self.tensor(parameter)))
        return module

    def sample(self, function, args, kwargs, first_only):
        moved = []

        def move(item):
            if not isinstance(item, torch.Tensor) or (first_only and moved):
                return item
            moved.append(item)
            return self.tensor(item)

        if isinstance(function, torch.nn.Module):
            function = self.module(function)
        is_leaf = lambda item: isinstance(item, torch.Size)  # noqa: E731
        return function, *pytree.tree_map(move, (args, kwargs), is_leaf=is_leaf)


@functools.cache
def session_at(route, address, process):
    return Session(route, address)


class _SeesDropout(TorchDispatchMode):
    has_drawn = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        # In inference mode, a function that has dropout inside arrives here whole.
        if not any(word in op.name() for word in ("bernoulli_.float", "dropout", "attention")):
            return op(*args, **kwargs or {})
        before = torch.get_rng_state()
        result = op(*args, **kwargs or {})
        self.has_drawn |= not before.equal(torch.get_rng_state())
        return result


def judge(route, address, run, sample, first_only, is_close):
    """`run(sample)` gives values and gradients by name. A worker's dropout masks are not the CPU's,
    so of a sample with dropout only the shapes are compared. All other draws must be equal."""

    def run_locally():
        return run((copy.deepcopy(sample[0]), *sample[1:]) if is_module else sample)

    is_module = isinstance(sample[0], torch.nn.Module)
    try:
        expected = run_locally()
    except Exception:
        return None  # Plain PyTorch has no gradient for this sample, so there is no oracle.
    actual = run(session_at(route, address, os.getpid()).sample(*sample, first_only))
    actual = {name: value.cpu() for name, value in actual.items()}
    # For tensor subclasses, some of torch's formulas give None in place of zeros.
    actual |= {name: torch.zeros_like(expected[name]) for name in expected.keys() - actual.keys()}
    if actual.keys() != expected.keys():
        return "wrong", f"it gave {sorted(actual)}, expected {sorted(expected)}"
    for name in expected:
        if found := difference(actual[name], expected[name]):
            with _SeesDropout() as mode:
                run_locally()
            has_same_shapes = all(actual[key].shape == expected[key].shape for key in actual)
            if route == "worker" and mode.has_drawn and has_same_shapes:
                break
            return "rounding" if is_close(actual, expected) else "wrong", f"{name}: {found}"
    return "equal", ""
