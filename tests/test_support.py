"""The helpers that other tests trust must be able to fail."""

import os

import pytest
import torch

from support.compare import assert_bit_equal
from support.processes import in_fresh_process

SET_BY_THE_TEST = []


def look_around():
    return os.getpid(), SET_BY_THE_TEST, torch.initial_seed()


def test_a_fresh_process_shares_nothing():
    SET_BY_THE_TEST.append(1)
    process, state, seed = in_fresh_process(look_around)
    assert process != os.getpid()
    assert state == []
    assert seed != torch.initial_seed()


def test_a_fresh_process_reports_errors_and_deaths():
    with pytest.raises(ValueError, match="invalid literal"):
        in_fresh_process(int, "text")
    with pytest.raises(AssertionError, match="died with status 3"):
        in_fresh_process(os._exit, 3)


@pytest.mark.parametrize(
    "other",
    [None, -torch.zeros(2), torch.zeros(1, 2), torch.zeros(2).int(), torch.zeros(2).to_sparse()],
)
def test_bit_equality_is_strict(other):
    with pytest.raises(AssertionError, match=r"value\['a'\]\[0\]"):
        assert_bit_equal({"a": [other]}, {"a": [torch.zeros(2)]})
