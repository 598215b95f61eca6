"""A small message cannot ask for much work or memory, even under the default limits."""

import resource
import tracemalloc

import numpy as np
import pytest
import torch
from torch.nested._internal.nested_tensor import NestedTensor

import gradwire as gw
from gradwire import _C
from gradwire._format.inspection import summary
from support.compare import assert_bit_equal
from support.processes import in_fresh_process
from support.routes import leaf, round_trip
from support.specification import Writer, counted, numbers, sized, tagged

MANY = 1 << 29


def coo(indices, values, size=4):
    return torch.sparse_coo_tensor(indices, values, (size,), check_invariants=False)


def expanded_indices():
    return gw.dumps(coo(torch.zeros(1, 1).long().expand(1, MANY), torch.zeros(1).expand(MANY)))


def many_modest_ones():
    indices, values = torch.zeros(1, 1).long().expand(1, 1 << 20), torch.zeros(1).expand(1 << 20)
    return gw.dumps([coo(indices, values) for _ in range(30)])


def indices_that_are_not_stored():
    writer = Writer()
    writer.view(writer.storage(8 * MANY), [1, MANY], [MANY, 1], dtype=torch.int64)
    writer.view(writer.storage(4), [MANY], [0])
    return writer.message(writer.sparse(1, [4], [0, 1]))


def indices_of_no_dimension():
    writer = Writer()
    writer.view(writer.storage(0), [0, MANY], [1, 1], dtype=torch.int64)
    writer.view(writer.storage(4), [MANY], [0])
    return writer.message(writer.sparse(1, [], [0, 1]))


def many_rows_over_one_storage():
    writer = Writer()
    writer.tensor(torch.zeros(1, 10_000).long())
    writer.tensor(torch.zeros(10_000))
    return writer.message([writer.sparse(1, [4], [0, 1]) for _ in range(1000)])


@pytest.mark.parametrize(
    "make",
    [
        expanded_indices,
        many_modest_ones,
        indices_that_are_not_stored,
        indices_of_no_dimension,
        many_rows_over_one_storage,
    ],
)
def test_sparse_indices_must_be_paid_for(make):
    with pytest.raises(gw.LimitError, match=r"Limits\(index_reuse="):
        gw.loads(make(), graph=False)


@pytest.mark.parametrize(("stored", "claimed", "count"), [(1, 1 << 28, 1), (1 << 14, 1 << 14, 300)])
def test_jagged_offsets_must_be_paid_for(stored, claimed, count):
    offsets = torch.zeros(stored, dtype=torch.int64).expand(claimed)
    tensors = [NestedTensor(torch.zeros(2), offsets) for _ in range(count)]
    with pytest.raises(gw.LimitError, match="offsets of jagged tensors"):
        gw.loads(gw.dumps(tensors))


def test_the_errors_advice_loads_shared_indices():
    message = many_rows_over_one_storage()
    with pytest.raises(gw.LimitError) as caught:
        gw.loads(message)
    needed = int(str(caught.value).partition("index_reuse=")[2].split()[0])
    assert len(gw.loads(message, limits=gw.Limits(index_reuse=needed))) == 1000


def test_ordinary_sharing_and_expanded_values_load():
    indices = torch.randint(4, (1, 100_000))
    sent = [coo(indices, torch.ones(1).expand(100_000)) for _ in range(30)]
    assert_bit_equal(round_trip(sent), sent)


def growth_on_loading(message):
    gw.loads(gw.dumps(torch.ones(3)))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    gw.loads(message)
    return 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)


def storages_of_zeros():
    writer, size = Writer(), (1 << 20) - 4
    return writer.message([writer.view(writer.storage(size), [1], [1]) for _ in range(500)])


def bytes_far_apart():
    writer, count, step = Writer(), 500, 2 << 20
    block = numbers(1, 0, 0, count, 0, 1, 1, count, step)
    writer.storages.append(numbers(count * step) + sized(b"") + counted([block]))
    writer.data = b"\1" * count
    return writer.message(writer.view(0, [count], [step], dtype=torch.uint8))


@pytest.mark.unsanitized
@pytest.mark.parametrize("make", [storages_of_zeros, bytes_far_apart])
def test_zeros_take_no_memory(make):
    assert in_fresh_process(growth_on_loading, make()) < 1 << 26


def unstored(writer, step):
    return writer.view(writer.storage(MANY * step or 1), [MANY], [step], dtype=torch.uint8)


def array_over(data):
    return tagged("ndarray", ("|u1", (MANY,), "C"), data)


def one_string_many_times(writer):
    data = writer.tensor(torch.ones(1000, dtype=torch.uint8))
    return [tagged("numpy_scalar", ("|S1000", (), "C"), data)] * 1000


@pytest.mark.parametrize(
    "make",
    [
        lambda writer: array_over(unstored(writer, 0)),
        lambda writer: tagged("ndarray", (unstored(writer, 0), (), "C"), unstored(writer, 1)),
        lambda writer: tagged("numpy_scalar", (f"|V{MANY}", (), "C"), unstored(writer, 1)),
        lambda writer: tagged("bytearray", None, array_over(unstored(writer, 1))),
        one_string_many_times,
    ],
    ids=["expanded", "as a dtype", "scalar", "bytearray", "repeated"],
)
def test_numpy_values_copy_no_more_than_is_stored(make):
    writer = Writer()
    with pytest.raises(gw.FormatError, match="cannot be rebuilt"):
        gw.loads(writer.message(make(writer)))


def test_long_numpy_scalars_still_travel():
    text, records = np.str_("long" * 50), np.ones(2, [("values", "f8", 20)])
    sent = [text, text, np.bytes_(b"x" * 99), records[0], records[0]]
    assert round_trip(sent) == sent


def test_views_of_a_base_with_thousands_of_dimensions_are_refused():
    writer = Writer()
    writer.view(storage := writer.storage(4), [1] * 5000, [1] * 5000)
    views = [writer.view(storage, [], [], flags=16, links=[0]) for _ in range(5000)]
    with pytest.raises(gw.LimitError, match="dimensions"):
        gw.loads(writer.message(views))


def test_binding_and_agreement_compare_repeats_once():
    x, repeated = leaf(3), torch.ones(1).expand(1 << 40)
    with gw.record() as record:
        y = (x * 2).expand(1 << 40, 3)
    names = {"repeated": repeated}
    loaded = gw.loads(gw.dumps((y, repeated), record=record, names=names), names=names)
    assert loaded[1] is repeated
    assert_bit_equal(loaded[0][-1], y[-1])


def test_a_sliding_window_that_differs_anywhere_is_not_bound():
    sent = {"windows": torch.arange(50.0).unfold(0, 10, 4)}
    message = gw.dumps(sent, names=sent)
    for place in range(50):
        own = torch.arange(50.0)
        own[place] = -1
        with pytest.raises(gw.GraphError, match="different values"):
            gw.loads(message, names={"windows": own.unfold(0, 10, 4)})


class CountingMessage:
    def __init__(self, data):
        self.message, self.blocks = _C.Message(data, gw.Limits()), 0

    def __getattr__(self, name):
        return getattr(self.message, name)

    def storage(self, row):
        found = self.message.storage(row)
        self.blocks += len(found.blocks)
        return found


def test_inspecting_many_tensors_reads_their_storage_once():
    writer, count = Writer(), 300
    blocks = [numbers(1, 0, 0, 64, 64 * at, 64, 0) for at in range(count)]
    writer.storages.append(numbers(64 * count) + sized(b"") + counted(blocks))
    writer.data = bytes(64 * count)
    data = writer.message([writer.view(0, [1], [1]) for _ in range(count)])
    message = CountingMessage(data)
    assert len(summary.summarize(message, data[:64])["tensors"]) == count
    assert message.blocks <= 2 * count


def test_inspecting_a_deep_object_keeps_its_paths_short():
    writer = Writer()
    obj = [writer.view(writer.storage(4), [], [])] * 2000
    for _ in range(100):
        obj = {"key" * 60: obj}
    data = writer.message(obj)
    tracemalloc.start()
    try:
        summary.summarize(_C.Message(data, gw.Limits()), data[:64])
        assert tracemalloc.get_traced_memory()[1] < 1 << 22
    finally:
        tracemalloc.stop()
