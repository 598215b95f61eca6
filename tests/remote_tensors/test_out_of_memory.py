"""A session runs out of memory inside the step that causes it, and training goes on."""

import pytest
import torch
from torch import nn

import gradwire as gw
from support.compare import assert_bit_equal
from support.workers import WorkerProcess, discarding

LIMIT, HIDDEN = 8 << 20, 512


@pytest.fixture(scope="module")
def small_worker():
    with WorkerProcess(limits=gw.Limits(tensor_bytes=LIMIT)) as process:
        yield process


def rows_that_fill(share):
    """The size of a batch whose hidden layer takes this share of the memory."""
    return int(share * LIMIT / (4 * HIDDEN))


def network():
    torch.manual_seed(0)
    wide = nn.Sequential(nn.Linear(4, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, 4))
    return nn.Sequential(nn.Linear(4, 4), wide, nn.Linear(4, 1))


def batch(rows):
    return torch.randn(rows, 4, generator=torch.Generator().manual_seed(rows))


def train_skipping(model, sizes):
    """Returns the state at the end, and where each batch that was skipped had got to."""
    optimizer, skipped = torch.optim.AdamW(model.parameters(), 0.01), {}
    for rows in sizes:
        try:
            phase = "forward"
            optimizer.zero_grad()
            loss = model(batch(rows)).square().mean()
            phase = "backward"
            loss.backward()
            phase = "step"
            optimizer.step()
        except torch.OutOfMemoryError:
            skipped[rows], loss = phase, None
    return (model.state_dict(), optimizer.state_dict()), skipped


def test_skipping_batches_gives_the_weights_of_a_run_without_them(small_worker):
    large = [rows_that_fill(share) for share in (2, 0.7, 0.55, 0.45, 0.4, 0.36, 0.3, 0.2)]
    sizes = [rows for index, each in enumerate(large) for rows in (index + 1, each)]
    model = network()
    with discarding(small_worker.offload(model[1])):
        state, skipped = train_skipping(model, sizes)
        assert set(skipped.values()) == {"forward", "backward"}
        assert set(skipped) < set(large)
        expected, _ = train_skipping(network(), [rows for rows in sizes if rows not in skipped])
        assert_bit_equal(state, expected)


def test_the_error_is_the_one_that_libraries_look_for(small_worker):
    from accelerate.utils import find_executable_batch_size

    model = network()

    @find_executable_batch_size(starting_batch_size=rows_that_fill(0.5))
    def largest_batch(rows):
        model(batch(rows)).sum().backward()
        return rows

    with discarding(small_worker.offload(model[1])):
        with pytest.raises(gw.LimitError, match="out of memory") as caught:
            model(batch(rows_that_fill(2)))
        assert isinstance(caught.value, torch.OutOfMemoryError)
        assert rows_that_fill(0.2) < largest_batch() < rows_that_fill(0.5)


TOO_LARGE = {
    "a known size": lambda x: x.new_ones(LIMIT),
    "an upload": lambda x: x[:1] * torch.ones(LIMIT // 3),
    "a sum of many": lambda x: [x.new_ones(LIMIT // 16) for _ in range(5)][-1],
    "a size that depends on data": lambda x: x.repeat_interleave((x * 0).long() + LIMIT // 8),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_the_memory_is_free_again_after_the_error(small_worker, name):
    layer = nn.Linear(4, 4).requires_grad_(False)
    with discarding(small_worker.offload(layer)):
        for _ in range(3):
            with pytest.raises(torch.OutOfMemoryError):
                TOO_LARGE[name](layer.bias).sum().item()
            count = LIMIT // 4 * 9 // 10
            assert layer.bias.new_ones(count).sum().item() == count


def test_an_offload_that_does_not_fit_leaves_the_modules_as_they_were(small_worker):
    model = nn.Sequential(nn.Linear(4, 1024), *(nn.Linear(1024, 1024) for _ in range(2)))
    expected = model(batch(2))
    with pytest.raises(torch.OutOfMemoryError):
        small_worker.offload(model)
    assert {type(each) for each in model.parameters()} == {nn.Parameter}
    assert_bit_equal(model(batch(2)), expected)


def test_a_step_whose_state_does_not_fit_changes_no_weight(small_worker):
    """The weight and its gradient fit, and Adam's two averages do not."""
    model = nn.Sequential(nn.Linear(4, 800), nn.Linear(800, 800))
    before = [each.detach().clone() for each in model.parameters()]
    optimizer = torch.optim.Adam(model.parameters())
    with discarding(small_worker.offload(model[1])):
        model(batch(2)).sum().backward()
        with pytest.raises(torch.OutOfMemoryError):
            optimizer.step()
        assert_bit_equal(list(model.parameters()), before)
