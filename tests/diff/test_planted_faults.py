"""Faults that are planted in published architectures, and runs that only compute in other ways."""

import sys
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers

import gradwire as gw

sys.path.append(str(Path(__file__).parents[2]))

from benchmarks import planted_faults

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

with_values = partial(gw.record, values=True)
KINDS = {"changed weight": "input", "wrong kernel": "kernel"}


def diff_of(trial):
    return gw.diff(trial.a.run(with_values), trial.b.run(with_values))


def misplaced(trials):
    """Those that are put in another module. None may be taken for rounding."""
    wrong = []
    for trial in trials:
        found = diff_of(trial)
        summary = f"seed {trial.a.seed}: {trial.fault} in {trial.a.name}'s {trial.module}\n{found}"
        assert found.kind not in ("equal", "rounding"), summary
        expected = KINDS.get(trial.fault, "program"), trial.phase, trial.module, None
        if (found.kind, found.phase, found.module, found.undecided) != expected:
            wrong.append(summary)
    return wrong


def alarms(seeds):
    found = {seed: diff_of(planted_faults.harmless(seed)) for seed in seeds}
    return {seed: each for seed, each in found.items() if each.kind not in ("equal", "rounding")}


def test_some_faults_in_each_model():
    assert misplaced(map(planted_faults.faulty, range(18))) == []


def test_no_alarm_for_any_model():
    assert alarms(range(12)) == {}


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_240_faults():
    trials = list(map(planted_faults.faulty, range(240)))
    assert {trial.fault for trial in trials} == planted_faults.FAULTS.keys()
    assert set(Counter(trial.a.name for trial in trials).values()) == {40}
    assert sum(trial.b.autocast or trial.b.dtype == torch.bfloat16 for trial in trials) == 120
    wrong = misplaced(trials)
    assert len(wrong) <= 4, "\n\n".join(wrong)


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_no_alarm_in_120_pairs():
    assert alarms(range(120)) == {}


def pretrained_step(path, dtype, attention, changes_epsilon=False):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=dtype, attn_implementation=attention
    )
    model.model.layers[17].post_attention_layernorm.variance_epsilon *= 1 + changes_epsilon
    ids = torch.randint(49152, (1, 128), generator=torch.Generator().manual_seed(0))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    with gw.record(model.train()) as record:
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    gw.save(record, path)
    return path


@pytest.mark.pretrained
@pytest.mark.timeout(1200)
def test_a_pretrained_model_in_bfloat16(tmp_path):
    a = pretrained_step(tmp_path / "a.gw", torch.float32, "sdpa")
    found = gw.diff(a, pretrained_step(tmp_path / "b.gw", torch.bfloat16, "eager"))
    assert found.kind == "rounding"
    assert "the update is lost in the weight" in str(found)
    found = gw.diff(a, pretrained_step(tmp_path / "b.gw", torch.bfloat16, "eager", True))
    assert (found.kind, found.op) == ("program", "add")
    assert found.module == "model.layers.17.post_attention_layernorm"
