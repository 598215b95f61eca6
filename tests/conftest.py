"""Settings that every test shares."""

import os

# Before torch loads, and inherited by child processes: gradients are bit-equal only at one
# thread count, and the suite's workers already fill the cores.
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch

pytest.register_assert_rewrite("support")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
