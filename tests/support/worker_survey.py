"""The operator survey's third route: each sample runs on a worker, and is compared with home's.

tests/capture/operator_survey.py runs this for `--route worker`.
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


@contextlib.contextmanager
def running_worker(address):
    work = functools.partial(gw.worker, address, timeout=10)
    process = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


class Far:
    """One offloaded module, beside which samples are put."""

    def __init__(self, address):
        self.holder = torch.nn.Identity()
        self.holder.anchor = torch.nn.Parameter(torch.zeros(1), requires_grad=False)
        self.offload = gw.offload(self.holder, address, timeout=10)

    def tensor(self, tensor):
        """With the same strides and offset, in a storage with the same contents."""
        if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
            return tensor
        count = tensor.untyped_storage().nbytes() // tensor.itemsize
        memory = self.holder.anchor.new_empty(count, dtype=tensor.dtype)
        memory.copy_(tensor.detach().as_strided((count,), (1,), 0))
        far = memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return far.detach().requires_grad_(tensor.requires_grad)

    def sample(self, function, args, kwargs, first_only):
        moved = []

        def move(item):
            if not isinstance(item, torch.Tensor) or (first_only and moved):
                return item
            moved.append(item)
            return self.tensor(item)

        if isinstance(function, torch.nn.Module):
            self.holder.surveyed = function = copy.deepcopy(function)
            self.holder(None)  # Its new parameters move now.
        is_leaf = lambda item: isinstance(item, torch.Size)  # noqa: E731
        return function, *pytree.tree_map(move, (args, kwargs), is_leaf=is_leaf)


@functools.cache
def far_at(address, process):
    return Far(address)


class _SeesDraws(TorchDispatchMode):
    has_drawn = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        before = torch.get_rng_state() if torch.Tag.nondeterministic_seeded in op.tags else None
        result = op(*args, **kwargs or {})
        self.has_drawn |= before is not None and not before.equal(torch.get_rng_state())
        return result


def judge(address, run, sample, first_only, is_close):
    """`run(sample)` gives values and gradients by name. A worker's draws are not the CPU's, so of a
    sample that draws, only the shapes are compared."""

    def at_home():
        return run((copy.deepcopy(sample[0]), *sample[1:]) if is_module else sample)

    is_module = isinstance(sample[0], torch.nn.Module)
    try:
        expected = at_home()
    except Exception:
        return None  # Plain PyTorch has no gradient for this sample, so there is no oracle.
    actual = run(far_at(address, os.getpid()).sample(*sample, first_only))
    actual = {name: value.cpu() for name, value in actual.items()}
    # For tensor subclasses, some of torch's formulas give None in place of zeros.
    actual |= {name: torch.zeros_like(expected[name]) for name in expected.keys() - actual.keys()}
    if actual.keys() != expected.keys():
        return "wrong", f"it gave {sorted(actual)}, expected {sorted(expected)}"
    for name in expected:
        if found := difference(actual[name], expected[name]):
            with _SeesDraws() as mode:
                at_home()
            if mode.has_drawn and all(actual[key].shape == expected[key].shape for key in actual):
                break
            return "rounding" if is_close(actual, expected) else "wrong", f"{name}: {found}"
    return "equal", ""
