"""State beside an object's contents travels, or a warning or an error names it."""

import collections
import dataclasses
import enum
import pathlib
import threading

import pytest
import torch
from torch import nn

import gradwire as gw
from support.compare import assert_bit_equal
from support.links import serving
from support.processes import in_fresh_process, run_python

pytestmark = pytest.mark.filterwarnings("error")

PLAIN = {"no_decay": True, "scale": 0.5, "path": pathlib.Path("a"), "kinds": [torch.half, {1: "a"}]}


def tagged_weight():
    weight = nn.Parameter(torch.ones(2))
    vars(weight).update(PLAIN)
    return weight


@pytest.mark.parametrize("graph", [False, True])
def test_plain_attributes_of_roots_travel(graph):
    hidden = tagged_weight() * 2
    hidden.layer = 3
    weight, hidden = gw.loads(gw.dumps([tagged_weight(), hidden], graph=graph))
    assert (vars(weight), hidden.layer) == (PLAIN, 3)


def test_those_of_a_leaf_under_the_graph_travel_and_a_bound_one_keeps_its_own():
    weight, own = tagged_weight(), nn.Parameter(torch.ones(2))
    message = gw.dumps(weight.sin(), names={"w": weight})
    assert vars(gw.leaves(gw.loads(message))["w"]) == PLAIN
    gw.loads(message, names={"w": own})
    assert vars(own) == {}


def test_they_cross_a_link_both_ways():
    def served(x):
        (y := x * 2).seen = x.label
        return y

    x = torch.ones(2, requires_grad=True) * 1
    x.label = "cat"
    with serving(served) as address:
        assert gw.Remote(address)(x).seen == "cat"


def test_other_attributes_of_a_tensor_are_named_in_a_warning():
    weight = tagged_weight()
    weight.grad_sample, weight.callback, weight.sum = [torch.ones(3, 2)], print, 1
    with pytest.warns(UserWarning, match="tensor: callback, grad_sample, sum"):
        message = gw.dumps(weight)
    assert vars(gw.loads(message)) == PLAIN


@pytest.mark.parametrize("grad_dtype", [torch.float32, None])
@pytest.mark.parametrize("method", ["lifted", "recorded", "cut"])
def test_a_leaf_keeps_its_grad_dtype_and_its_gradient_comes_home_in_it(grad_dtype, method):
    def loss_of(weight):
        return (weight.float() * 1.001).sum() + (weight.float() * 0.0003).sum()

    weight, twin = (torch.ones(2, dtype=torch.bfloat16, requires_grad=True) for _ in range(2))
    weight.grad_dtype = twin.grad_dtype = grad_dtype
    loss_of(twin).backward()
    with gw.record() as record:
        sent = weight if method == "cut" else loss_of(weight)
    options = {"record": record if method == "recorded" else None, "graph": method != "cut"}
    received = gw.loads(gw.dumps(sent, names={"w": weight}, **options))
    (loss_of(received) if method == "cut" else received).backward()
    assert gw.leaves(received)["w"].grad_dtype == grad_dtype
    gw.backward(sent, gw.dumps_grads(received))
    assert_bit_equal(weight.grad, twin.grad)
    assert_bit_equal(gw.loads(gw.dumps(weight)).grad, twin.grad)


def test_a_grad_dtype_that_would_be_lost_is_an_error():
    weight, own = (torch.ones(2, dtype=torch.bfloat16, requires_grad=True) for _ in range(2))
    weight.grad_dtype = torch.float32
    with pytest.raises(gw.GraphError, match="grad_dtype"):
        gw.loads(gw.dumps(weight.sin(), names={"w": weight}), names={"w": own})
    with serving(nn.Identity()) as address, pytest.raises(gw.GraphError, match="grad_dtype"):
        gw.Remote(address)(weight)


@dataclasses.dataclass
class Batch:
    hidden: torch.Tensor

    def __post_init__(self):
        self.mean = self.hidden.mean()


def test_a_dataclass_keeps_what_is_no_field():
    batch = Batch(torch.ones(2, requires_grad=True) * 3)
    batch.source = "train"
    received = gw.loads(message := gw.dumps(batch), allow=[Batch])
    assert (received.mean.item(), received.source) == (3, "train")
    assert received.mean.grad_fn is not None
    with pytest.warns(UserWarning, match="without its attributes mean, source"):
        assert gw.loads(message).keys() == {"hidden"}


def test_what_cannot_travel_with_a_dataclass_is_named_and_left_out():
    batch = Batch(torch.ones(2))
    batch.lock, batch.parent = threading.Lock(), [batch]
    with pytest.warns(UserWarning, match="Batch cannot travel, and are left out: lock, parent"):
        message = gw.dumps(batch)
    assert vars(gw.loads(message, allow=[Batch])).keys() == {"hidden", "mean"}


class History(list):
    pass


def test_a_subclass_of_a_container_keeps_its_attributes():
    history = History([1])
    history.best = 7
    assert gw.loads(gw.dumps(history), allow=[History]).best == 7


def test_a_default_factory_travels_or_is_named():
    counts = collections.defaultdict(collections.Counter)
    assert gw.loads(gw.dumps(counts)).default_factory is collections.Counter
    with pytest.warns(UserWarning, match="without its factory, <lambda>"):
        assert gw.loads(gw.dumps(collections.defaultdict(lambda: 1, a=2))) == {"a": 2}


class Phase(enum.Enum):
    WARM_UP = "warm-up"


def is_warm_up(message):
    return gw.loads(message) is Phase.WARM_UP


def test_an_enum_arrives_as_itself_where_its_class_is_loaded():
    class Local(enum.IntFlag):
        READ, WRITE = 1, 2

    assert in_fresh_process(is_warm_up, gw.dumps(Phase.WARM_UP))
    assert gw.loads(gw.dumps({Local.READ | Local.WRITE: 1})).popitem()[0] is Local(3)


def test_an_enum_is_an_error_elsewhere(tmp_path):
    script = "import sys, gradwire; gradwire.load(sys.argv[1])"
    gw.save(Phase.WARM_UP, tmp_path / "file")
    done = run_python("-c", script, tmp_path / "file", check=False)
    assert f"holds a {__name__}.Phase, which is unknown here: import the module" in done.stderr


class Spread(list):
    def __init__(self, *items):
        super().__init__(items)


class Titled(dict):
    def __init__(self, title="", **items):
        super().__init__(**items)
        self.title = title


class Tagged(set):
    __slots__ = ("tag",)

    def __init__(self, tag, items):
        super().__init__(items)
        self.tag = tag


class Groups(collections.defaultdict):
    pass


class Recent(collections.OrderedDict):
    def __init__(self, length):
        super().__init__(b=0, a=length)


@pytest.mark.parametrize(
    "value", [Spread(1, 2), Titled("t", a=1), Tagged("t", {1}), Groups(list, a=[1]), Recent(3)]
)
def test_a_subclass_keeps_its_items_whatever_its_constructor_takes(value):
    received = gw.loads(gw.dumps(value), allow=[type(value)])
    assert (type(received), received) == (type(value), value)
    for name in ("title", "tag", "default_factory"):
        assert getattr(received, name, None) == getattr(value, name, None)


@pytest.mark.parametrize(
    "cls", [collections.OrderedDict, collections.Counter, type("S", (str,), {})]
)
def test_attributes_that_have_no_place_are_named(cls):
    value = cls()
    value.source = "a"
    with pytest.warns(UserWarning, match="left out: source"):
        gw.dumps(value)


def test_a_tensor_subclass_keeps_its_plain_attributes():
    jagged = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
    jagged.source, jagged.samples = "a", [torch.ones(1)]
    with pytest.warns(UserWarning, match="left out: samples"):
        received = gw.loads(gw.dumps(jagged))
    assert (received.source, hasattr(received, "samples")) == ("a", False)


@pytest.mark.parametrize("grad", [None, torch.full((2,), 1 / 3)])
def test_a_frozen_parameter_keeps_its_grad_dtype(grad):
    weight = nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    weight.grad_dtype, weight.grad = torch.float32, grad
    received = gw.loads(gw.dumps(weight.requires_grad_(False)))
    assert received.grad_dtype == torch.float32
    assert_bit_equal(received.grad, grad)
