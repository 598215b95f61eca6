"""Published architectures with padded batches, and PyTorch's operator database: no false alarms."""

import json
from pathlib import Path

import pytest
import torch

import gradwire as gw
from support.architectures import ARCHITECTURES, loss_of
from support.processes import run_python


def recorded(name, dtype=torch.float32, attention=None):
    torch.manual_seed(0)
    model, batch = ARCHITECTURES[name].build().to(dtype), ARCHITECTURES[name].batch()
    if attention is not None and hasattr(model, "set_attn_implementation"):
        model.set_attn_implementation(attention)
    batch = {
        key: item.to(dtype) if item.is_floating_point() else item for key, item in batch.items()
    }
    optimizer = torch.optim.AdamW(model.parameters())
    with gw.record(model, values=True) as record:
        loss_of(model(**batch)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    return record


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_bfloat16_is_rounding(name):
    found = gw.diff(recorded(name), recorded(name, torch.bfloat16))
    assert found.kind == "rounding", found


@pytest.mark.slow
def test_the_operator_database_raises_no_alarm():
    found = json.loads(run_python(Path(__file__).with_name("step_survey.py"), timeout=280).stdout)
    assert len(found.pop("harmless")) > 600
    assert len(found.pop("refused")) < 10
    # Continuous distributions give other numbers in bfloat16, and `matrix_exp` really gives NaN.
    assert all("the draw of" in text for text in found.pop("input").values())
    assert found.pop("kernel", {}).keys() <= {"matrix_exp"}
    assert found == {}
