"""The shared containers, shards and appended messages of format 1.2 load for ever."""

import collections

import pytest
import torch

import gradwire as gw
from support.compare import assert_bit_equal
from support.stored import FOLDER_1_2, ramp, write_missing


def save_containers(path):
    cache, table = [ramp(2)], collections.OrderedDict(a=1)
    pair = (cache, table)
    gw.save({"a": cache, "b": pair, "c": [pair, table, [ramp(2)]]}, path)


def test_stored_containers_are_shared():
    found = gw.load(FOLDER_1_2 / "shared.gw")
    assert found["a"] is found["b"][0] is not found["c"][2]
    assert (found["b"] is found["c"][0], found["b"][1] is found["c"][1]) == (True, True)
    assert_bit_equal([found["a"], found["c"][1]], [[ramp(2)], collections.OrderedDict(a=1)])


def save_shard(path):
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    gw.save(DTensor.from_local(ramp(4), init_device_mesh("cpu", (2,)), [Shard(0)]), path)


def test_a_stored_shard_is_not_taken_for_the_whole():
    with pytest.raises(gw.GraphError, match=r"rank 0's part of a DTensor of shape \[8\]"):
        gw.load(FOLDER_1_2 / "shard.gw")


def batch(start):
    return {"x": ramp(3, 8, 16, start=start).relu()[:, 1:], "y": torch.arange(start, start + 3)}


def save_appended(path):
    with open(path, "wb") as file:
        for start, codec in (0, None), (3, "sparse"), (6, "zstd"), (9, "bf16"):
            gw.save(batch(start), file, graph=False, codec=codec)


def test_stored_batches_are_read_by_rows():
    with gw.open(FOLDER_1_2 / "appended.gw") as store:
        for start in range(0, 12, 3):
            assert all(torch.equal(store[start : start + 3][x], batch(start)[x]) for x in "xy")


if __name__ == "__main__":
    writers = {"shared.gw": save_containers, "shard.gw": save_shard, "appended.gw": save_appended}
    write_missing(writers, FOLDER_1_2)
