"""What a served call changes in a container among its arguments comes home."""

import collections
import dataclasses

import pytest
import torch

import gradwire as gw
from support.compare import assert_bit_equal
from support.links import serving


@dataclasses.dataclass
class Cache:
    keys: list
    length: int = 0


def grow_cache(h, cache):
    cache.keys.append(h * 2)
    cache.length += 1


CHANGES = {
    "a list": (lambda: [1, 2], lambda h, items: items.append(h + items.pop(0))),
    "a dict": (lambda: {"old": 1}, lambda h, d: d.update({len(d): h, "old": d.pop("old") + 1})),
    "nested": (lambda: ({"a": [[]]},), lambda h, outer: outer[0]["a"][0].append(h)),
    "a set": (set, lambda h, members: members.add(len(members))),
    "a deque": (lambda: collections.deque(maxlen=2), lambda h, last: last.append(h)),
    "a dataclass": (lambda: Cache([]), grow_cache),
    "a tensor in a list": (lambda: [torch.zeros(2)], lambda h, items: items[0].add_(h).sum()),
}


@pytest.mark.parametrize("by_keyword", [False, True])
@pytest.mark.parametrize("name", CHANGES)
def test_a_container_ends_as_after_a_local_call(name, by_keyword):
    make, change = CHANGES[name]
    found, expected = make(), make()
    with serving(lambda h, state: change(h, state), allow=[Cache]) as address:
        remote = gw.Remote(address, allow=[Cache])
        for number in range(3):
            h = torch.full((2,), float(number))
            remote(h, state=found) if by_keyword else remote(h, found)
            change(h, expected)
    assert repr(found) == repr(expected)


def test_what_the_call_left_alone_is_still_the_caller_s_object():
    kept, inner = torch.ones(1), {}
    items = [kept, inner]
    with serving(lambda items: items.insert(0, "new")) as address:
        gw.Remote(address)(items)
    assert items[0] == "new"
    assert items[1] is kept
    assert items[2] is inner


def test_gradients_flow_through_what_came_home():
    def block(h, cache):
        cache["sum"] = cache["sum"] + h.sin()
        return cache["sum"] * h

    def gradient(module):
        x, cache = torch.arange(3.0, requires_grad=True), {"sum": 0}
        (module(x * 2, cache) + module(x * 3, cache) + cache["sum"]).sum().backward()
        return x.grad

    with serving(block) as address:
        torch.testing.assert_close(gradient(gw.Remote(address)), gradient(block))


def test_a_bare_tensor_travels_by_value():
    x = torch.ones(2)
    with serving(lambda h: h.add_(1)) as address:
        assert_bit_equal([gw.Remote(address)(x), x], [torch.full((2,), 2.0), torch.ones(2)])


def test_a_changed_container_that_was_passed_twice_is_an_error():
    items = []
    with serving(lambda a, b: a.append(1)) as address, pytest.raises(gw.GraphError, match="twice"):
        gw.Remote(address)(items, items)
    assert items == []
