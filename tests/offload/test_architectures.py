"""Published architectures predict, generate and learn on a worker as they do at home."""

import contextlib
import copy

import pytest

from support.architectures import ARCHITECTURES, everything
from support.compare import assert_bit_equal
from support.workers import is_far


@pytest.mark.parametrize("part", ["some layers", "the whole model"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_same_outputs_tokens_and_weights(worker, name, part):
    architecture = ARCHITECTURES[name]
    model = architecture.build()
    twin = copy.deepcopy(model)
    runs = architecture.middle(model) if part == "some layers" else [model]
    with contextlib.ExitStack() as offloads:
        for run in runs:
            offloads.enter_context(worker.offload(run))
        far = [is_far(each) for each in model.parameters()]
        assert any(far)
        assert all(far) == (part == "the whole model")
        assert_bit_equal(everything(architecture, model), everything(architecture, twin))
        assert far == [is_far(each) for each in model.parameters()]
    assert not any(map(is_far, model.state_dict().values()))
    assert_bit_equal(model.state_dict(), twin.state_dict())
