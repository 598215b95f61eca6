"""A container that appears twice stays one. The oracle is pickle."""

import collections
import dataclasses
import io
import pickle
import types

import numpy as np
import pytest
import torch
from torch import nn

import gradwire as gw
from gradwire._cli import main
from support import specification as spec


@dataclasses.dataclass
class Cache:
    keys: list


CONTAINERS = {
    "list": lambda: [torch.ones(1)],
    "empty list": list,
    "dict": lambda: {"k": [1]},
    "set": lambda: {1, 2},
    "tuple": lambda: (torch.ones(1), [2]),
    "ordered dict": lambda: collections.OrderedDict(a=1),
    "deque": lambda: collections.deque([1]),
    "namespace": lambda: types.SimpleNamespace(a=1),
    "dataclass": lambda: Cache([torch.ones(1)]),
    "array": lambda: np.arange(3),
    "bytearray": lambda: bytearray(b"ab"),
}


def identities(obj):
    places = [obj["a"], obj["b"][0], obj["b"][1], obj["c"]["d"][0], obj["c"]["d"], obj["e"]]
    return [[first is second for first in places] for second in places]


def through_a_checkpoint(obj):
    file, model = io.BytesIO(), nn.Linear(1, 1)
    gw.save_checkpoint(file, model, extra=obj)
    return gw.load_checkpoint(io.BytesIO(file.getvalue()), model, allow=[Cache])


ROUTES = {
    "message": lambda obj: gw.loads(gw.dumps(obj), allow=[Cache]),
    "checkpoint": through_a_checkpoint,
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kind", CONTAINERS)
def test_identities_are_those_under_pickle(kind, route):
    one, equal = CONTAINERS[kind](), CONTAINERS[kind]()
    inner = [one]
    obj = {"a": one, "b": [equal, one], "c": {"d": inner}, "e": inner}
    loaded = ROUTES[route](obj)
    assert identities(loaded) == identities(pickle.loads(pickle.dumps(obj)))
    assert type(loaded["a"]) is type(one)


def test_some_entries_are_loaded_without_the_first_occurrence(tmp_path, capsys):
    cache = [torch.arange(1000)]
    gw.save({"a": cache, "b": cache, "c": (cache, 1)}, tmp_path / "a.gw")
    assert (tmp_path / "a.gw").stat().st_size < 9000
    loaded = gw.load(tmp_path / "a.gw", only=["b", "c"])
    assert loaded["b"] is loaded["c"][0]
    assert torch.equal(loaded["b"][0], cache[0])
    assert main(["inspect", str(tmp_path / "a.gw")]) == 0
    assert "obj['a'][0]" in capsys.readouterr().out


def test_the_bytes_do_not_depend_on_which_constant_tuples_python_shares():
    betas = (0.9, 0.999)
    assert gw.dumps([betas, betas]) == gw.dumps([betas, (*betas,)[:1] + betas[1:]])


def doubled(times):
    value = [0]
    for _ in range(times):
        value = [value, value]
    return value


def test_a_value_that_unfolds_beyond_the_limit_is_refused():
    loaded = gw.loads(gw.dumps(doubled(12)))
    assert (loaded[0] is loaded[1], loaded) == (True, doubled(12))
    with pytest.raises(gw.GraphError, match="repeated containers hold more than 33554432 values"):
        gw.dumps(doubled(60))


def test_a_list_that_only_its_containers_hold_stays_one():
    def pairs():
        first, second, third = [1], [2], [3]
        return [[first, first], [[second], [second]], [(third,), (third,)]]

    direct, in_lists, in_tuples = gw.loads(gw.dumps(pairs()))
    assert direct[0] is direct[1]
    assert in_lists[0][0] is in_lists[1][0]
    assert in_tuples[0][0] is in_tuples[1][0]


def test_a_repeat_counts_towards_the_depth():
    deep = []
    for _ in range(200):
        deep = [deep]
    outer = deep
    for _ in range(200):
        outer = [outer]
    with pytest.raises(gw.GraphError, match="nested more than"):
        gw.dumps([deep, outer])


@pytest.mark.parametrize("second", [None, [1, 3], [1, 2, 3], []])
def test_copies_that_differ_are_refused(second):
    def shared(item):
        return spec.Encoded(spec.numbers(22, 7) + spec.term(item))

    first, again = gw.loads(spec.Writer().message([shared([1, 2]), shared([1, 2])]))
    assert (first is again, first) == (True, [1, 2])
    with pytest.raises(gw.FormatError, match="copies of a container differ"):
        gw.loads(spec.Writer().message([shared([1, 2]), shared(second)]))
