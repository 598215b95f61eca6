"""The golden files of formats 1.1 and 1.2.

A test module that has some writes the missing ones when it is run as a program, as in
`PYTHONPATH=tests python tests/compatibility/test_stored_graphs.py`.
"""

import math
from pathlib import Path

import torch

FOLDER = Path(__file__).parents[1] / "compatibility" / "version1.1"
FOLDER_1_2 = FOLDER.with_name("version1.2")


def write_missing(writers, folder=FOLDER):
    """Each function is given the path of its name, unless that exists: none is written twice."""
    for name, write in writers.items():
        if not (folder / name).exists():
            write(folder / name)


def ramp(*shape, start=0):
    """Uneven values that come from no generator, and so are the same under every torch."""
    return ((torch.arange(math.prod(shape)) + start) * 7 % 11 / 8 - 0.5625).view(shape)


def with_ramps(model, start=0):
    for at, parameter in enumerate(model.parameters(), start):
        parameter.data = ramp(*parameter.shape, start=at).to(parameter.dtype)
    return model
