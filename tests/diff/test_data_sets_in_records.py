"""A block that indexes a data set gives a record that discloses only the batch."""

import struct

import pytest
import torch
from torch import nn

import gradwire as gw
from support.compare import assert_bit_equal
from support.steps import Apply, mlp, replayed_weights

SECRET = 12345.678
PICKED = torch.tensor([3, 40, 7, 3])
BATCHES = {
    "slice": lambda data: data[8:16],
    "rows": lambda data: torch.stack([data[1], data[5]]),
    "view": lambda data: data.view(-1, 4, 16)[2],
    "split": lambda data: data.split(8)[1],
    "index": lambda data: data[PICKED],
    "computed indices": lambda data: data[PICKED + 1],
    "drawn indices": lambda data: data[:50][torch.randperm(50)[:8]],
    "index_select": lambda data: data.index_select(0, PICKED),
    "embedding": lambda data: nn.functional.embedding(PICKED, data),
    "gather": lambda data: data.gather(0, PICKED[:, None].expand(4, 16)),
}


def data_set():
    data = torch.randn(100, 16, generator=torch.Generator().manual_seed(0))
    data[90, 3] = SECRET
    return data


def record_step(data, take, values=False):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with gw.record(model, values=values) as record:
        model(take(data)).square().mean().backward()
        optimizer.step()
    return record, model


def assert_holds_only_the_batch(record, model):
    message = gw.dumps(record)
    assert struct.pack("f", SECRET) not in message
    replayed, expected = replayed_weights(gw.replay(message)), dict(model.state_dict())
    assert_bit_equal({name: replayed[name] for name in expected}, expected)


@pytest.mark.parametrize("values", [False, True])
@pytest.mark.parametrize("name", BATCHES)
def test_the_other_rows_are_not_saved(name, values):
    data = data_set()
    assert_holds_only_the_batch(*record_step(data, BATCHES[name], values))
    assert_bit_equal(data, data_set())


@pytest.mark.parametrize("name", ["slice", "index"])
def test_a_data_set_with_other_strides(name):
    by_columns, with_gaps = data_set().t().contiguous().t(), data_set().repeat(1, 2)[:, :16]
    for data in by_columns, with_gaps:
        assert_holds_only_the_batch(*record_step(data, BATCHES[name]))


def test_a_stream_of_tokens():
    tokens = torch.arange(1000, 2000).to(torch.uint16)
    record, model = record_step(tokens, lambda each: each[100:132].float().view(2, 16) / 1000)
    assert tokens[900:910].numpy().tobytes() not in gw.dumps(record)
    assert_holds_only_the_batch(record, model)


def test_rows_that_a_replay_in_another_dtype_may_read_are_kept():
    data, fractions = data_set(), torch.tensor([0.7, 0.9])
    record, _ = record_step(data, lambda each: each[(fractions * 100).long()])
    model = mlp().double()
    model(data.double()[(fractions.double() * 100).long()]).square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    replayed = replayed_weights(gw.replay(record, dtype=torch.float64))
    assert_bit_equal(replayed["0.weight"], model[0].weight.detach())


def test_overlapping_windows_are_not_saved_one_by_one():
    model, series = nn.Linear(256, 1), torch.randn(1000, 4)
    windows = series.unfold(0, 64, 1).transpose(1, 2)
    with gw.record(model) as record:
        model(windows[2:6].flatten(1))
    assert len(gw.dumps(record)) < 2 * series.nbytes


def test_rows_that_the_model_only_returns_are_kept():
    model = Apply(lambda x: (x[:3].exp(), x[3:6]))
    records, first, second = [], data_set(), data_set()
    second[4] += 1
    for data in first, second:
        with gw.record(model) as record:
            model(data)
        records.append(record)
    assert gw.diff(*records).kind == "input"


def test_diff_tells_another_batch_from_another_slice_of_one_batch():
    def kind(first, second):
        return gw.diff(record_step(data_set(), first)[0], record_step(data_set(), second)[0]).kind

    assert kind(lambda data: data[:8], lambda data: data[torch.arange(8)]) == "equal"
    assert kind(lambda data: data[:8], lambda data: data[8:16]) == "input"
    assert kind(lambda data: data[:-1], lambda data: data[1:]) == "program"
