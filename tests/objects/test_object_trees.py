"""The containers and plain values around the tensors."""

import collections
import dataclasses
import math
import sys
import threading
import typing

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import gradwire as gw
from support.compare import assert_bit_equal
from support.processes import in_fresh_process
from support.routes import leaf, round_trip


class Pair(typing.NamedTuple):
    hidden: torch.Tensor
    step: int


@dataclasses.dataclass(frozen=True)
class Batch:
    hidden: torch.Tensor
    tags: list


@dataclasses.dataclass(slots=True, kw_only=True)
class Counted:
    hidden: torch.Tensor
    count: int = dataclasses.field(init=False, default=0)


class Box:
    def __init__(self, content, label):
        self.content, self.label = content, label


def register_box():
    pytree.register_pytree_node(
        Box,
        lambda box: ([box.content], box.label),
        lambda children, label: Box(*children, label),
        serialized_type_name="tests.Box",
    )


PLAIN = [
    *(None, True, False, 0, -1, 2**63 - 1, -(2**63), 2**64, -(10**40)),
    *(0.1, -0.0, math.inf, math.nan, 1 - 2j),
    *("", "naïve \N{SNOWMAN} \0 text", "\ud800", b"", bytes(range(256))),
    *([], (), {}, [[], ((),), {"a": {}}], {1, 2}, frozenset({"a"})),
    *(torch.bfloat16, torch.device("cpu"), torch.Size([2, 3])),
]


@pytest.mark.parametrize("value", PLAIN, ids=lambda value: ascii(value)[:24])
def test_a_plain_value_keeps_its_type_and_value(value):
    loaded = round_trip(value)
    assert type(loaded) is type(value)
    assert repr(loaded) == repr(value)


def test_a_dict_takes_any_hashable_plain_key_and_keeps_its_order():
    keys = ["z", 3, -1.5, None, b"raw", (1, ("a", None)), False, 2**70, 2j, frozenset({1})]
    loaded = round_trip({key: torch.tensor(index) for index, key in enumerate(keys)})
    assert repr(list(loaded)) == repr(keys)
    assert [value.item() for value in loaded.values()] == list(range(len(keys)))


def test_a_state_dict_loads_into_a_model():
    source, target = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
    source(torch.randn(4, 3))
    loaded = round_trip(source.state_dict())
    assert type(loaded) is collections.OrderedDict
    target.load_state_dict(loaded)
    assert_bit_equal(target.state_dict(), source.state_dict())


def test_torchs_own_result_tuples_keep_their_fields():
    result = leaf(3, 4).max(dim=1)
    loaded = round_trip(result)
    assert_bit_equal((loaded.values, loaded.indices), tuple(result))
    assert loaded.values.grad_fn is not None


@pytest.mark.parametrize(
    "value",
    [
        np.arange(12, dtype=np.float32).reshape(3, 4),
        np.asfortranarray(np.arange(6).reshape(2, 3)),
        np.arange(10, dtype=np.uint16)[::-3],
        np.array([True, False]),
        np.array(1 + 2j),
        np.zeros((0, 3)),
        np.arange(3, dtype=">i4"),
        np.frombuffer(b"read-only", dtype=np.uint8),
        np.float32(1.5),
        np.float64(2.5),
        np.int64(-7),
        np.bool_(True),
    ],
    ids=lambda value: f"{type(value).__name__}-{value.dtype}-{value.ndim}",
)
def test_numpy_values_keep_their_type(value):
    loaded = round_trip({"value": value})["value"]
    assert type(loaded) is type(value)
    np.testing.assert_array_equal(loaded, value, strict=True)


def test_classes_arrive_as_plain_containers_unless_allowed():
    hidden = leaf(2).exp()
    pair, batch = round_trip([Pair(hidden, 3), Batch(hidden, ["a"])])
    assert type(pair) is tuple
    assert type(batch) is dict
    assert_bit_equal([pair, batch], [(hidden, 3), {"hidden": hidden, "tags": ["a"]}])
    assert pair[0].grad_fn is not None


def test_allowed_classes_are_rebuilt():
    hidden = leaf(2).exp()
    counted = Counted(hidden=hidden)
    counted.count = 5
    sent = [Pair(hidden, 3), Batch(hidden, [Pair(hidden, 4)]), counted]
    pair, batch, counted = round_trip(sent, allow=[Pair, Batch, Counted])
    assert [type(item) for item in (pair, batch, counted)] == [Pair, Batch, Counted]
    assert (pair.step, batch.tags[0].step, counted.count) == (3, 4, 5)
    assert pair.hidden is batch.hidden is counted.hidden


def dump_box():
    register_box()
    return gw.dumps(Box(leaf(2).exp(), "a label"))


def load_box(registered):
    if registered:
        register_box()
    box = gw.loads(in_fresh_process(dump_box))
    if registered:
        return type(box), box.label, box.content.grad_fn.name()
    return type(box), pytree.tree_leaves(box)[0].grad_fn.name()


def test_a_pytree_node_is_rebuilt_where_it_is_registered():
    assert in_fresh_process(load_box, True) == (Box, "a label", "ExpBackward0")


def test_a_pytree_node_is_a_plain_container_where_it_is_not_registered():
    kind, node = load_box(False)
    assert kind in (dict, tuple)
    assert node == "ExpBackward0"


def load_and_list_modules(message):
    return gw.loads(message), list(sys.modules)


def test_nothing_is_imported_by_name(tmp_path, monkeypatch):
    (tmp_path / "senders_module.py").write_text(
        "import dataclasses\n@dataclasses.dataclass\nclass Config:\n    size: int\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    message = gw.dumps(__import__("senders_module").Config(3))
    loaded, modules = in_fresh_process(load_and_list_modules, message)
    assert loaded == {"size": 3}
    assert "senders_module" not in modules


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (object, "object"),
        (threading.Lock, "lock"),
        (lambda: print, "function"),
        (lambda: nn.Linear(1, 1), "Linear"),
        (lambda: np.array([None]), "object"),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "nested"),
        (lambda: torch.ones(2).to_mkldnn(), "mkldnn"),
    ],
)
def test_an_unsupported_value_is_named_with_its_path(make, name):
    with pytest.raises(gw.GraphError, match=rf"""(?is)obj\[["']cache["']\]\[1\].*{name}"""):
        gw.dumps({"fine": torch.ones(1), "cache": [0, make()]})


def test_the_path_goes_through_fields():
    with pytest.raises(gw.GraphError, match=r"obj\[0\].*tags.*\[2\]"):
        gw.dumps([Batch(torch.ones(1), [1, 2, object()])])


def test_an_unsupported_key_is_an_error():
    with pytest.raises(gw.GraphError, match="obj"):
        gw.dumps({object(): 1})


def dump_cycle():
    cycle = []
    cycle.append({"again": cycle})
    gw.dumps(cycle)


def dump_deep():
    deep = []
    for _ in range(200_000):
        deep = [deep]
    gw.dumps(deep)


@pytest.mark.parametrize("dump", [dump_cycle, dump_deep])
def test_endless_nesting_is_an_error_and_not_a_crash(dump):
    with pytest.raises(gw.Error, match="obj"):
        in_fresh_process(dump)


def test_many_tensors_keep_their_places():
    tensors = {index: torch.tensor([index]) for index in range(5000)}
    assert all(value.item() == key for key, value in round_trip(tensors).items())
