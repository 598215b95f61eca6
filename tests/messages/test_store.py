"""`gw.open`. The oracle is `torch.cat` of what `gw.load` gives for each message."""

import collections
import contextlib
import itertools
import os
import pickle
import random
import threading
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import gradwire as gw
from gradwire._format import zstd
from gradwire._format.storages import value_bytes as bytes_of
from support.compare import assert_bit_equal
from support.mutations import LIMITS, mutated
from support.processes import in_fresh_process

MIB = 1 << 20


@pytest.fixture
def path(tmp_path):
    return tmp_path / "features.gw"


def write(path, batches, **options):
    """Returns where each message ends."""
    with open(path, "wb") as file:
        return [
            gw.save(each, file, **{"graph": False, **options}) or file.tell() for each in batches
        ]


def loaded(path):
    with open(path, "rb") as file:
        while True:
            try:
                yield gw.load(file, graph=False)
            except EOFError:
                return


def assert_same_rows(column, expected):
    expected, count = expected.detach().contiguous(), len(expected)
    assert (column.shape, column.dtype, len(column)) == (expected.shape, expected.dtype, count)
    shuffled = torch.randperm(count).tolist()
    for index in [*shuffled[:5], -1, shuffled, [], slice(None), slice(1, -1), slice(2, None, 3)]:
        found = column[index]
        assert found.is_contiguous()
        assert not found.requires_grad
        assert found.shape == expected[index].shape
        assert torch.equal(bytes_of(found), bytes_of(expected[index]))


def labelled(*sizes):
    return [{"x": torch.randn(size, 3, 5), "y": torch.randint(9, (size,))} for size in sizes]


def joined(batches):
    return {name: torch.cat([each[name] for each in batches]) for name in batches[0]}


def test_messages_are_joined_along_their_first_dimension(path):
    batches = labelled(4, 0, 1, 7)
    batches[2] = collections.OrderedDict(reversed(batches[2].items()))
    write(path, batches)
    whole = joined(batches)
    with gw.open(path) as store:
        assert (len(store), list(store.columns)) == (12, ["x", "y"])
        assert "x" in store
        for name in whole:
            assert_same_rows(store[name], whole[name])
        for index in 5, np.int64(5), torch.tensor(5), slice(3, 6), [9, 0, 9], torch.tensor([2, -1]):
            assert_bit_equal(store[index], {name: each[index] for name, each in whole.items()})
        assert_bit_equal(store["y"][::-1], whole["y"].flip(0))
        assert len(list(store)) == 12
    with pytest.raises(ValueError, match="closed"):
        store[0]


def test_tensors_alone_and_keys_that_are_no_strings(path, monkeypatch):
    write(path, [torch.arange(6).view(3, 2), torch.ones(1, 2, dtype=torch.int64)])
    monkeypatch.setenv("HOME", str(path.parent))
    assert gw.open("~/features.gw")[2:].tolist() == [[4, 5], [1, 1]]
    gw.save({0: torch.arange(3), 6: -torch.arange(3)}, path)
    store = gw.open(path)
    assert (store[2], store.columns[6][1]) == ({0: 2, 6: -2}, -1)


LAYOUTS = {
    "channels last": lambda: torch.randn(3, 8, 5, 5).to(memory_format=torch.channels_last),
    "time first": lambda: torch.randn(7, 40, 64).transpose(0, 1),
    "transposed": lambda: torch.randn(9, 1500).t(),
    "first token": lambda: torch.randn(5, 30, 200)[:, 0],
    "first token, with a history": lambda: torch.randn(5, 30, 200, requires_grad=True).exp()[:, 0],
    "all but the first token": lambda: torch.randn(9, 30, 100)[:, 1:],
    "every other element": lambda: torch.randn(6, 9, 700)[1:, ::2, 1::2],
    "expanded": lambda: torch.randn(1, 4, 1).expand(5, 4, 3),
    "windows": lambda: torch.randn(100).unfold(0, 10, 3),
    "rows of nothing": lambda: torch.empty(4, 0, 3),
    "bool": lambda: torch.randn(9, 3) > 0,
    "bfloat16": lambda: torch.randn(9, 3001).bfloat16(),
    "complex": lambda: torch.randn(9, 3, dtype=torch.complex128),
    "mostly zeros": lambda: (torch.randn(50, 3001) - 1).relu(),
    "tokens": lambda: torch.randint(50, (90, 3001)),
    "several chunks": lambda: torch.randn(300, 1999),
}


@pytest.mark.parametrize("codec", [None, "sparse", "zstd", "fp16", "bf16", "int8", "rot8", "rot4"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_and_codec_gives_what_load_gives(path, layout, codec):
    write(path, [{"x": LAYOUTS[layout]()} for _ in range(2)], codec=codec)
    assert_same_rows(gw.open(path)["x"], torch.cat([each["x"] for each in loaded(path)]))


@pytest.mark.parametrize("codec", [None, "int8"])
def test_entries_that_share_memory(path, codec):
    hidden = torch.randn(6, 10, 300)
    views = {"a": hidden[:, :4], "b": hidden[:, 3:5, ::3], "c": hidden[:, 7:], "d": hidden[:, 0, 0]}
    write(path, [views], codec=codec)
    store = gw.open(path)
    for name, expected in gw.load(path).items():
        assert_same_rows(store[name], expected)


@pytest.mark.parametrize("options", [{"write_content_size": False}, {"write_checksum": True}])
def test_zstd_frames_may_end_anywhere(path, monkeypatch, options):
    import zstandard

    def in_odd_frames(raw, width):
        frames, has_planes = compress(raw, width)
        reader = zstandard.ZstdDecompressor().stream_reader(frames, read_across_frames=True)
        whole, compressor = reader.read(), zstandard.ZstdCompressor(**options)
        ends = [0, 0, 200, 600, 1 << 18, 300_001, 3 << 18, len(whole)]
        pieces = (whole[start:end] for start, end in itertools.pairwise(ends))
        return b"".join(map(compressor.compress, pieces)), has_planes

    compress = zstd.compress
    monkeypatch.setattr(zstd, "compress", in_odd_frames)
    sent = {"planes": torch.randn(100, 3000), "whole": torch.zeros(100, 3000, dtype=torch.int32)}
    write(path, [sent], codec="zstd")
    for name, column in gw.open(path).columns.items():
        assert_same_rows(column, sent[name])


@pytest.mark.parametrize("recorded", [False, True])
def test_a_graph_in_the_file_is_not_run(path, recorded):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    with gw.record() as record:
        features = model(torch.randn(3, 4))
    gw.save({"features": features}, path, record=record if recorded else None)
    with gw.record() as reading:
        store = gw.open(path)
    assert store.has_graph
    assert gw.describe(reading).ops == []
    assert_same_rows(store["features"], features)


def bytes_read(function):
    def count():
        with open("/proc/self/io") as file:
            return int(file.readline().split()[1])

    before = count()
    function()
    return count() - before


@pytest.mark.parametrize("codec", [None, "int8", "sparse", "zstd"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_only_the_rows_that_are_asked_for_are_read(path, codec, dtype):
    write(path, [(torch.randn(2048, 2048) * 1e4).relu().to(dtype)], codec=codec)
    store = gw.open(path)
    assert bytes_read(lambda: gw.open(path)) < MIB // 8
    if codec != "zstd":  # It first looks for its frames.
        assert bytes_read(lambda: store[1500]) < 3 * MIB
    store[:]
    assert bytes_read(lambda: store[700]) < (MIB if codec == "zstd" else MIB // 16)


def flip(path, position):
    with open(path, "r+b") as file:
        byte = os.pread(file.fileno(), 1, position)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 1]), position)


@pytest.mark.parametrize("codec", [None, "fp16", "zstd"])
def test_damage_fails_the_rows_near_it_every_time(path, codec):
    batches = [torch.randn(1024, 1024) for _ in range(2)]
    _, end = write(path, batches, codec=codec)
    first = gw.open(path)[3]
    flip(path, end - 5000)
    store = gw.open(path)
    for _ in range(2):
        assert_bit_equal(store[3], first)
        with pytest.raises(gw.FormatError, match=r"bytes \d+ to \d+ fails its checksum"):
            store[-1]


@pytest.mark.parametrize("codec", [None, "sparse", "zstd"])
def test_no_changed_byte_goes_unnoticed(path, codec):
    *_, end = write(path, [{"x": torch.randn(2, 60).relu()} for _ in range(2)], codec=codec)
    for position in range(end):
        flip(path, position)
        with pytest.raises(gw.FormatError):
            gw.open(path)[:]
        flip(path, position)


@pytest.mark.parametrize("codec", [None, "sparse", "zstd", "int8"])
def test_changed_metadata_with_repaired_checksums_is_read_as_load_reads_it_or_refused(path, codec):
    table = torch.randn(6, 4, 40).relu()
    sent = {"x": table[:, 1:, :30], "y": table.clone().transpose(0, 2)}
    message = gw.dumps(sent, graph=False, codec=codec)
    dice, compared = random.Random(0), 0
    for _ in range(600):
        path.write_bytes(mutated(message, dice))
        with contextlib.suppress(gw.Error):
            found = {name: each[:] for name, each in gw.open(path, limits=LIMITS).columns.items()}
            for name, expected in gw.load(path, limits=LIMITS, map_location="cpu").items():
                assert torch.equal(bytes_of(found[name]), bytes_of(expected))
            compared += 1
    assert 10 < compared < 600


def test_a_truncated_last_message_costs_no_earlier_row(path):
    batches = labelled(2, 3, 1)
    first, second, end = write(path, batches)
    for size in range(end - 1, second, -1):
        os.truncate(path, size)
        with pytest.warns(UserWarning, match=f"message 3 is truncated.* to {second} bytes") as said:
            store = gw.open(path)
        assert store.truncation in str(said[0].message)
        assert store.file_size == second
        assert_bit_equal(store[:], joined(batches[:2]))
    os.truncate(path, second)
    with warnings.catch_warnings(action="error"):
        assert gw.open(path).truncation is None
    for size in first - 1, 10, 0:
        os.truncate(path, size)
        with pytest.raises(gw.FormatError, match="truncated"):
            gw.open(path)


def test_appending_after_a_truncated_message_is_noticed(path):
    first, second = write(path, labelled(4, 4))
    os.truncate(path, second - 100)
    with open(path, "ab") as file:
        gw.save(labelled(4)[0], file)
    with pytest.raises(gw.FormatError, match=r"message 3, at byte"):
        gw.open(path)
    os.truncate(path, first)
    assert len(gw.open(path)) == 4


def test_a_file_that_changes_under_a_store(path):
    batches = labelled(4, 4)
    write(path, batches)
    os.utime(path, (0, 0))
    store = gw.open(path)
    store[:]
    with open(path, "ab") as file:
        gw.save(batches[0], file)
    assert_bit_equal(store[:], joined(batches))
    assert len(pickle.loads(pickle.dumps(store))) == 8
    os.utime(path, (1, 1))
    store[:]
    write(path, labelled(4, 4))
    with pytest.raises(gw.FormatError, match="overwritten after it was opened"):
        store[0]
    with pytest.raises(gw.FormatError, match="has changed"):
        pickle.loads(pickle.dumps(store))
    write(path, [])
    with pytest.raises(gw.FormatError, match="truncated after it was opened"):
        store[0]


def test_a_store_outlasts_a_save_that_replaces_its_file(path):
    gw.save(torch.arange(3), path)
    store = gw.open(path)
    gw.save(torch.zeros(3), path)
    assert store[:].tolist() == [0, 1, 2]


def test_signatures(path):
    batches = labelled(2, 2)
    write(path, batches, key="secret")
    store = gw.open(path, key="secret")
    assert_bit_equal(store[:], joined(batches))
    assert b"secret" not in pickle.dumps(store)
    with pytest.raises(gw.FormatError, match="signature is wrong"):
        gw.open(path, key="other")
    with open(path, "ab") as file:
        gw.save(batches[0], file)
    with pytest.raises(gw.FormatError, match=r"message 3.*no signature"):
        gw.open(path, key="secret")


def test_limits(path):
    write(path, [torch.zeros(1).expand(1 << 20, 1 << 20)] * 3)
    assert gw.open(path)[7].shape == (1 << 20,)
    with pytest.raises(gw.LimitError, match="tensor_bytes"):
        gw.open(path)[:]
    for limit in {"tensor_bytes": 1000}, {"tensors": 2}, {"message_bytes": 100}:
        with pytest.raises(gw.LimitError, match=next(iter(limit))):
            gw.open(path, limits=gw.Limits(**limit))


X = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("batches", "error"),
    [
        ([[X]], "a tensor or a dict of tensors"),
        ([{"x": X, "names": ["a", "b"]}], "'names' is no plain tensor"),
        ([{"x": X.sum()}], "'x' has no first dimension"),
        ([X.to_sparse()], "is sparse"),
        ([X.to("meta")], "has no values"),
        ([X.cfloat().conj()], "conjugate"),
        ([{"x": X}, {"x": X.t()}], r"message 2, at byte \d+: its entry 'x' is float32 \[3, 2\]"),
        ([{"x": X}, {"x": X.double()}], "'x' is float64"),
        ([{"x": X}, {"y": X}], r"the keys \['y'\], and not \['x'\]"),
    ],
)
def test_what_cannot_be_read_by_rows_is_refused(path, batches, error):
    write(path, batches)
    with pytest.raises(gw.FormatError, match=error):
        gw.open(path)


def test_values_that_were_sent_by_reference_are_not_read_as_zeros(path):
    table = torch.randn(10, 4)
    weight = nn.Parameter(table[:6])
    for sent in {"w": weight}, {"rest": table[4:], "part": weight.detach()[:2], "w": weight}:
        write(path, [sent], names={"w": weight}, weights="ref")
        with pytest.raises(gw.FormatError, match="has no values"):
            gw.open(path)


def test_a_view_whose_rows_interleave_is_refused(path):
    write(path, [torch.randn(100).as_strided((3, 4), (7, 5))])
    with pytest.raises(gw.FormatError, match="interleave"):
        gw.open(path)[0]


def test_wrong_indices(path):
    write(path, [{"x": X, "y": torch.ones(1)}, {"x": X, "y": torch.ones(3)}])
    store = gw.open(path)
    for index in 4, -5, [0, 4], 1 << 70:
        with pytest.raises(IndexError):
            store["x"][index]
    mask = torch.ones(4, dtype=torch.bool)
    for index in 1.0, (0, 1), [0.5], [[0]], True, [True, False], mask, list(mask):
        with pytest.raises(TypeError, match="expected an index"):
            store["x"][index]
    with pytest.raises(KeyError, match=r"lacks 'z'; its keys are \['x', 'y'\]"):
        store["z"]
    with pytest.raises(gw.FormatError, match="different numbers of rows"):
        store[0]
    with pytest.raises(ValueError, match="regular file"):
        gw.open(path.parent)


def test_a_store_as_a_dict_has_its_columns(path):
    gw.save({"x": torch.ones(3), "y": torch.zeros(3)}, path)
    with gw.open(path) as store:
        assert dict(store) == store.columns


@pytest.mark.parametrize("tail", ["zeros", "appended after a cut"])
def test_an_error_after_whole_messages_says_where_to_truncate(path, tail):
    message = gw.dumps(torch.arange(100))
    rest = bytes(4096) if tail == "zeros" else message[:-30] + message
    path.write_bytes(2 * message + rest)
    with pytest.raises(gw.FormatError, match=f"truncate the file .*to {2 * len(message)} "):
        gw.open(path)
    os.truncate(path, 2 * len(message))
    assert len(gw.open(path)) == 200


@pytest.mark.parametrize("codec", [None, "zstd", "sparse"])
def test_threads_share_a_store(path, codec):
    expected = torch.randn(200, 2000).relu()
    write(path, expected.split(70), codec=codec)
    store, right = gw.open(path), []

    def read():
        right.extend(torch.equal(store[i], expected[i]) for i in torch.randperm(200).tolist()[:50])

    threads = [threading.Thread(target=read) for _ in range(4)]
    for method in "start", "join":
        for thread in threads:
            getattr(thread, method)()
    assert right == [True] * 200


def one_epoch(path):
    batches = list(DataLoader(gw.open(path), batch_size=5, shuffle=True, num_workers=2))
    return joined(batches)


def all_rows(pickled):
    return pickle.loads(pickled)[:]


@pytest.mark.unsanitized
def test_other_processes_read_a_store(path):
    whole = {"x": torch.randn(23, 4), "y": torch.arange(23)}
    write(path, [{"x": whole["x"][rows], "y": rows} for rows in whole["y"].split(8)])
    epoch = in_fresh_process(one_epoch, path)
    order = epoch["y"].argsort()
    assert_bit_equal({name: each[order] for name, each in epoch.items()}, whole)
    store = gw.open(path)
    assert_bit_equal(in_fresh_process(all_rows, pickle.dumps(store)), whole)
    assert_bit_equal(in_fresh_process(all_rows, pickle.dumps(store["x"])), whole["x"])


@pytest.mark.parametrize("options", [{}, {"mmap": True}, {"key": "k"}, {"only": ["x"]}])
def test_load_of_the_path_points_to_open(path, options):
    write(path, labelled(2, 2), key="k")
    with pytest.raises(gw.FormatError, match=r"read the file with gw\.open"):
        gw.load(path, **options)


@pytest.mark.parametrize("key", [None, "k"])
def test_only_the_clean_end_of_a_stream_is_an_eof_error(path, key):
    first, _ = write(path, [X, X], key=key)
    for extra, is_clean in (100, False), (1, False), (0, True):
        os.truncate(path, first + extra)
        with open(path, "rb") as file:
            gw.load(file, key=key)
            with pytest.raises(gw.FormatError) as raised:
                gw.load(file, key=key)
        assert isinstance(raised.value, EOFError) == is_clean
