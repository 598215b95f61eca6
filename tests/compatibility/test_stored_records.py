"""The records of format 1.2 load and replay for ever. As a program, this writes missing ones."""

from functools import partial

import pytest
import torch
from torch import nn

import gradwire as gw
from support.mutations import load_mutations
from support.processes import in_fresh_process
from support.steps import replayed_weights
from support.stored import FOLDER_1_2 as FOLDER
from support.stored import ramp, with_ramps, write_missing

FILES = {"record.gw": False, "record-with-values.gw": True}

# A record has the path of each source file, and that must not be the writer's.
TRAINING = """
hidden = model(x)
hidden[:, 0] = hidden.topk(2).values.sum(1)
hidden.square().mean().backward()
optimizer.step()
"""


def train(values=False, dropout=0.0, epsilon=1e-5):
    model = with_ramps(
        nn.Sequential(nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3, epsilon), nn.Dropout(dropout))
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, fused=True)
    names = {"model": model, "optimizer": optimizer, "x": ramp(5, 4)}
    with gw.record(model, values=values) as record:
        exec(compile(TRAINING, "train.py", "exec"), names)
    return model, record


@pytest.mark.parametrize("name", FILES)
def test_a_stored_record_replays_to_the_weights_of_its_step(name):
    stored = gw.load(FOLDER / name)
    found = replayed_weights(gw.replay(stored["run"]))
    torch.testing.assert_close({key: found[key] for key in stored["weights"]}, stored["weights"])


def test_a_stored_record_is_compared_with_this_torch():
    assert gw.diff(FOLDER / "record.gw", train()[1]).kind in ("equal", "rounding")
    assert gw.diff(FOLDER / "record-with-values.gw").kind == "rounding"
    found = gw.diff(train(epsilon=2e-5)[1], FOLDER / "record.gw")
    assert (found.kind, found.module, found.file, found.line) == ("program", "1", "train.py", 2)


@pytest.mark.parametrize("count", [100, pytest.param(3000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FILES)
def test_a_changed_record_with_repaired_checksums_loads_or_is_refused(name, count):
    assert in_fresh_process(load_mutations, (FOLDER / name).read_bytes(), count) < count


def write(values, path):
    model, record = train(values, dropout=0.25 * values)
    gw.save({"run": record, "weights": dict(model.state_dict())}, path)


if __name__ == "__main__":
    write_missing({name: partial(write, values) for name, values in FILES.items()}, FOLDER)
