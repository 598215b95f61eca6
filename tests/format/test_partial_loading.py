"""`load(only=)` and `loads(copy=False)`."""

import collections
import enum
import gc
import gzip
import io
import mmap
import random
import re
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import gradwire as gw
from support.compare import assert_bit_equal
from support.mutations import LIMITS, mutated

MIB = 1 << 20


class Counting(io.BytesIO):
    bytes_read = 0

    def readinto(self, buffer):
        self.bytes_read += (count := super().readinto(buffer))
        return count


class Unseekable:
    def __init__(self, data):
        self.read = io.BytesIO(data).read


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


def large():
    """No entry but the first begins where a chunk does."""
    return {name: torch.randn(MIB // 2 + 5) for name in "abcde"} | {"step": 7}


def varied():
    grid, leaf = torch.randn(300, 70), nn.Parameter(torch.randn(5))
    leaf.grad, leaf.note = torch.randn(5), "kept"
    return {
        "grid": grid,
        "row": grid[201],
        "column": grid[3:, 5],
        "bytes": grid.view(torch.uint8)[7, 3:90],
        "empty": grid[290:290],
        "leaf": leaf,
        "tied": leaf,
        "sparse": grid.relu().to_sparse(),
        "lazy": torch.randn(4, dtype=torch.complex64).conj(),
        "gaps": torch.randn(50, 50)[::2, ::3],
        "zeros": torch.zeros(5000),
        ("tuple", 1): [torch.ones(2), {"deep": torch.arange(3)}],
        3: None,
    }


@pytest.mark.parametrize("codec", [None, "sparse", "zstd"])
@pytest.mark.parametrize("mapped", [False, True])
def test_each_entry_and_pair_is_what_was_saved(tmp_path, codec, mapped):
    saved = varied()
    gw.save(saved, tmp_path / "x.gw", codec=codec)
    for keys in [[], *([key] for key in saved), *(["row", key] for key in saved)]:
        loaded = gw.load(tmp_path / "x.gw", only=keys, mmap=mapped)
        assert list(loaded) == [key for key in saved if key in keys]
        assert_bit_equal(loaded, {key: saved[key] for key in loaded})


def test_ties_views_and_grads_are_kept():
    saved = varied()
    loaded = gw.load(io.BytesIO(gw.dumps(saved)), only=["tied", "leaf", "row", "column"])
    assert loaded["leaf"] is loaded["tied"]
    assert (type(loaded["leaf"]), loaded["leaf"].note) == (nn.Parameter, "kept")
    assert torch.equal(loaded["leaf"].grad, saved["leaf"].grad)
    loaded["row"][5] = 42
    assert loaded["column"][198] == 42


def test_only_the_chunks_of_the_entries_are_read_and_the_next_message_follows():
    saved = large()
    file = Counting(gw.dumps(saved) + gw.dumps("next"))
    assert_bit_equal(gw.load(file, only=["a", "d"]), {key: saved[key] for key in "ad"})
    assert file.bytes_read < 6.2 * MIB
    assert gw.load(file) == "next"


def test_a_row_does_not_bring_its_table():
    table = torch.randn(2048, 1024)
    file = Counting(gw.dumps({"table": table, "row": table[1500]}))
    row = gw.load(file, only=["row"])["row"]
    assert torch.equal(row, table[1500])
    assert (file.bytes_read < 1.2 * MIB, row.untyped_storage().nbytes()) == (True, 4096)


@pytest.mark.parametrize("mapped", [False, True])
def test_damage_is_found_in_the_entries_and_passed_over_elsewhere(tmp_path, mapped):
    saved, path = large(), tmp_path / "x.gw"
    data = gw.dumps(saved)
    start = data.index(saved["c"][:16].numpy().tobytes())
    for place in (start, start + MIB, start + saved["c"].nbytes - 1, 70, len(data) - 9):
        path.write_bytes(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :])
        with pytest.raises(gw.FormatError, match="damaged"):
            gw.load(path, only=["c"], mmap=mapped)
        if start <= place < len(data) - MIB:
            assert torch.equal(gw.load(path, only=["a"], mmap=mapped)["a"], saved["a"])


def test_a_file_that_is_cut_short_behind_the_entries_is_refused():
    with pytest.raises(gw.FormatError, match="truncated"):
        gw.load(io.BytesIO(gw.dumps(large())[: 5 * MIB]), only=["a"])


@pytest.mark.parametrize(
    "opened", [Unseekable, lambda data: gzip.GzipFile(fileobj=io.BytesIO(gzip.compress(data, 0)))]
)
def test_other_file_objects(opened):
    saved = large()
    file = opened(gw.dumps(saved) + gw.dumps("next"))
    assert_bit_equal(gw.load(file, only=["c", "step"]), {"c": saved["c"], "step": 7})
    assert gw.load(file) == "next"


@pytest.mark.parametrize("mapped", [False, True])
def test_a_signature_still_covers_every_byte(tmp_path, mapped):
    saved, path = large(), tmp_path / "x.gw"
    gw.save(saved, path, key="k")
    assert torch.equal(gw.load(path, only=["b"], key="k", mmap=mapped)["b"], saved["b"])
    data = bytearray(path.read_bytes())
    data[-MIB] ^= 1
    (tmp_path / "changed.gw").write_bytes(data)
    with pytest.raises(gw.FormatError, match="signature"):
        gw.load(tmp_path / "changed.gw", only=["b"], key="k", mmap=mapped)


@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize("weights", ["embed", "ref"])
def test_an_entry_with_a_history_brings_its_graph_and_no_other_entry(recorded, weights):
    model, spare = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(MIB, requires_grad=True)
    with gw.record() as record:
        y = model(torch.randn(3, 4))
        saved = {"spare": spare, "y": y, "part": y[1], "other": y.exp(), "x": torch.ones(2)}
    options = {"model": model, "names": {"spare": spare}, "weights": weights}
    data = gw.dumps(saved, record=record if recorded else None, **options)
    expected = torch.autograd.grad(y[1].sum(), list(model.parameters()))

    gw.load(file := Counting(data), only=["part"], model=model)["part"].sum().backward()
    assert_bit_equal(tuple(each.grad for each in model.parameters()), expected)
    assert file.bytes_read < 2.2 * MIB
    # These need neither the graph nor the weights.
    assert torch.equal(gw.load(io.BytesIO(data), only=["x"])["x"], saved["x"])
    cut = gw.load(io.BytesIO(data), only=["part"], graph=False)["part"]
    assert torch.equal(cut, y[1])
    assert cut.requires_grad


def test_the_gradients_of_some_entries_go_home():
    x = torch.randn(3, requires_grad=True)
    sent = {"a": x * 2, "b": x * 3}
    received = gw.load(io.BytesIO(gw.dumps(sent, graph=False)), only=["b"])
    received["b"].sum().backward()
    gw.backward(sent, gw.dumps_grads(received))
    assert x.grad.tolist() == [3, 3, 3]


def test_a_dict_keeps_its_class():
    state = nn.BatchNorm1d(2).state_dict()
    loaded = gw.load(io.BytesIO(gw.dumps(state)), only=iter(["bias"]))
    assert (type(loaded), list(loaded)) == (collections.OrderedDict, ["bias"])
    assert loaded._metadata == state._metadata
    lists = collections.defaultdict(list, a=[1], b=[2])
    assert gw.load(io.BytesIO(gw.dumps(lists)), only=["b"]).default_factory is list


def test_keys_that_are_not_plain():
    data = gw.dumps({Colour.RED: 1, Colour.BLUE: 2, np.int64(5): 3, torch.float32: 4, "a": 5})
    for key, value in [(Colour.BLUE, 2), (5, 3), (torch.float32, 4)]:
        assert gw.load(io.BytesIO(data), only=[key], allow=[Colour]) == {key: value}
    assert gw.load(io.BytesIO(data), only=["a"]) == {"a": 5}
    with pytest.raises(KeyError, match="float32"):
        gw.load(io.BytesIO(data), only=["float32"], allow=[Colour])


def test_wrong_requests():
    data = gw.dumps({"a": 1, "b": 2})
    with pytest.raises(KeyError, match=r"lacks \['c'\]; its keys are \['a', 'b'\]"):
        gw.load(io.BytesIO(data), only=["a", "c"])
    with pytest.raises(TypeError, match=r"such as \['a'\]"):
        gw.load(io.BytesIO(data), only="a")
    with pytest.raises(TypeError, match="entries of a dict"):
        gw.load(io.BytesIO(gw.dumps([1, 2])), only=[0])


@pytest.mark.filterwarnings("ignore")
def test_wrong_metadata_gives_a_result_or_an_error():
    grid, leaf = torch.randn(40, 8), torch.randn(4, requires_grad=True)
    saved = {"a": grid, "b": grid[30], "c": grid[2:4].to_sparse(), "d": leaf, "e": (leaf * 2)[1:]}
    message, dice, loaded = gw.dumps(collections.OrderedDict(saved)), random.Random(0), 0
    for _ in range(3000):
        file, keys = io.BytesIO(mutated(message, dice)), dice.sample(list(saved), 2)
        try:
            loaded += len(gw.load(file, only=keys, graph=False, limits=LIMITS)) == 2
        except (gw.Error, KeyError, TypeError) as error:
            if not (isinstance(error, gw.Error) or re.search("file (lacks|holds)", str(error))):
                raise
    assert loaded > 50


def lies_in(tensor, buffer):
    start = np.frombuffer(buffer, np.uint8).ctypes.data
    return start <= tensor.data_ptr() < start + len(buffer)


def anonymous_map(data):
    (memory := mmap.mmap(-1, len(data))).write(data)
    return memory


@pytest.mark.parametrize("make", [bytearray, anonymous_map, lambda x: np.array(bytearray(x))])
def test_without_a_copy_the_tensors_lie_in_the_buffer(make):
    saved = varied()
    buffer = make(gw.dumps(saved, key="k"))
    loaded = gw.loads(buffer, copy=False, key="k")
    assert_bit_equal(loaded, saved)
    assert all(lies_in(loaded[key], buffer) for key in ("grid", "row", "leaf", "lazy"))
    assert loaded["leaf"] is loaded["tied"]
    loaded["row"].add_(1)
    assert torch.equal(loaded["grid"][201], saved["row"] + 1)
    with pytest.raises(gw.FormatError, match="damaged"):
        gw.loads(buffer, copy=False)


def test_the_buffer_lives_and_keeps_its_place_for_as_long_as_a_tensor_does():
    class Buffer(bytearray):
        pass

    buffer = Buffer(gw.dumps(torch.arange(9)))
    with memoryview(buffer) as view:
        loaded = gw.loads(view, copy=False)[2:]
    with pytest.raises(BufferError):
        buffer.clear()
    reference = weakref.ref(buffer)
    del buffer
    gc.collect()
    assert (reference() is not None, loaded.tolist()) == (True, list(range(2, 9)))
    del loaded
    assert reference() is None


@pytest.mark.parametrize("shift", [1, 4, 8])
def test_what_would_be_misaligned_is_copied(shift):
    saved = [torch.ones(9, dtype=dtype) for dtype in (torch.int8, torch.float32, torch.complex128)]
    buffer = memoryview(anonymous_map(bytes(shift) + gw.dumps(saved)))[shift:]
    loaded = gw.loads(buffer, copy=False)
    assert_bit_equal(loaded, saved)
    assert [lies_in(x, buffer) for x in loaded] == [shift % x.itemsize == 0 for x in saved]


@pytest.mark.parametrize("make", [bytes, memoryview, lambda x: memoryview(bytearray(x * 2))[::2]])
def test_a_buffer_that_cannot_hold_tensors_is_refused(make):
    with pytest.raises(TypeError, match="writable and contiguous"):
        gw.loads(make(gw.dumps(torch.ones(1))), copy=False)


@pytest.mark.parametrize("recorded", [False, True])
def test_a_graph_runs_on_the_weights_in_the_buffer(recorded):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(True)), torch.randn(8, 4)
    with gw.record() as record:
        y = model(x.mul_(model[0].bias))
    data = gw.dumps(y, model=model, record=record if recorded else None)
    loaded = gw.loads(buffer := bytearray(data), copy=False)
    loaded.square().sum().backward()
    y.square().sum().backward()
    leaves = gw.leaves(loaded)
    for name, parameter in model.named_parameters():
        assert lies_in(leaves[name], buffer)
        assert_bit_equal(leaves[name].grad, parameter.grad)
    # A record's in-place ops write where they did for its sender.
    assert (buffer == data) != recorded
