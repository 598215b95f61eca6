"""Each allocation of the extension fails in turn. That is an error, never a crash, a leak or a
wrong result. It needs the build of `make test-sanitized`."""

import contextlib
import ctypes
import gc
import itertools

import pytest
from workloads import VALUES, WORKLOADS, refusals

import gradwire as gw
from gradwire import _C
from support.processes import in_fresh_process

pytestmark = pytest.mark.sanitized


def fail_each_allocation(workload):
    extension = ctypes.CDLL(_C.__file__)
    until_failure = ctypes.c_long.in_dll(extension, "allocations_until_failure")
    live = ctypes.c_long.in_dll(extension, "live_allocations")
    run = workload()
    run()
    gc.collect()
    before = live.value
    for count in itertools.count(1):
        until_failure.value = count
        try:
            run()
        except (MemoryError, gw.LimitError):
            assert until_failure.value == 0
        if until_failure.value > 0:
            break
    until_failure.value = 0
    run()
    gc.collect()
    assert live.value == before
    return count - 1


@pytest.mark.parametrize("workload", [item for item in WORKLOADS if item is not refusals])
def test_the_extensions_allocations_fail_one_by_one(workload):
    count = in_fresh_process(fail_each_allocation, workload)
    print(count, "allocations")
    assert count > 3


def fail_each_python_allocation():
    """With plain values only: torch itself does not survive this."""
    import _testcapi

    gw.loads(gw.dumps(VALUES))
    failures = 0
    for count in range(400):
        loaded = None
        with contextlib.suppress(MemoryError):
            _testcapi.set_nomemory(count, count + 1)
            try:
                loaded = gw.loads(gw.dumps(VALUES))
            finally:
                _testcapi.remove_mem_hooks()
        assert loaded in (None, VALUES)
        failures += loaded is None
    assert loaded is not None
    return failures


def test_pythons_allocations_fail_one_by_one():
    count = in_fresh_process(fail_each_python_allocation)
    print(count, "allocations")
    assert count > 10
