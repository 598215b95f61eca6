"""Repeated calls neither leak references nor give up ones that they do not own."""

import gc
import sys

import pytest
import torch
from workloads import VALUES, each_workload

import gradwire as gw
from support.processes import in_fresh_process

pytestmark = pytest.mark.unsanitized

REPEATS = 100


def census():
    """Blocks of Python's allocator, and references to what the extension hands out most."""
    gc.collect()
    sys._clear_type_cache()
    shared = [None, True, False, (), torch.float32, torch.strided, torch.Tensor, gw.Limits]
    shared += [VALUES["a"], torch.ops.aten.addmm.default, gw.GraphError, gw.FormatError]
    return [sys.getallocatedblocks(), *map(sys.getrefcount, shared)]


def growth(workload):
    run = workload()
    counts = []
    for _ in range(2):
        for _ in range(REPEATS):
            run()
        counts.append(census())
    return [after - before for before, after in zip(*counts, strict=True)]


@each_workload
def test_counts_stay_level(workload):
    assert max(map(abs, in_fresh_process(growth, workload))) < REPEATS // 2
