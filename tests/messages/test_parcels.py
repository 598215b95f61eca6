"""A Parcel carries a graph through anything that pickles."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import gradwire as gw
from support.compare import assert_bit_equal
from support.processes import FORK_SERVER
from support.routes import both_routes, capture, leaf, observe


def observe_loaded(obj):
    return observe(obj, gw.leaves(obj))


def compute(seed):
    names = {"x": torch.randn(4, 4, generator=torch.Generator().manual_seed(seed)).requires_grad_()}
    return {"y": (names["x"] @ names["x"]).tanh(), "seed": seed}, names


def make_parcel(seed):
    obj, names = compute(seed)
    return gw.Parcel(obj, names=names)


def collate(seeds):
    return make_parcel(sum(seeds))


def answer(requests, answers):
    answers.put(pickle.dumps(observe_loaded(requests.get(timeout=60))))


@both_routes
def test_a_queue_delivers_the_object_with_its_graph(route):
    (obj, names), options = capture(route, lambda: compute(1))
    requests, answers = FORK_SERVER.Queue(), FORK_SERVER.Queue()
    process = FORK_SERVER.Process(target=answer, args=(requests, answers), daemon=True)
    process.start()
    requests.put(gw.Parcel(obj, names=names, **options))
    assert_bit_equal(pickle.loads(answers.get(timeout=60)), observe(obj, names))
    process.join(60)


def test_a_pool_takes_and_returns_parcels():
    with FORK_SERVER.Pool(1) as pool:
        seen = pool.apply_async(observe_loaded, [make_parcel(1)]).get(60)
        returned = pool.map_async(make_parcel, [2, 3]).get(60)
        assert_bit_equal(seen, observe(*compute(1)))
    for seed, obj in zip([2, 3], returned, strict=True):
        assert_bit_equal(observe_loaded(obj), observe(*compute(seed)))


@pytest.mark.parametrize("start", ["fork", "forkserver"])
def test_a_data_loaders_worker_returns_parcels(start):
    loader = DataLoader(
        range(4), 2, num_workers=1, collate_fn=collate, multiprocessing_context=start, timeout=60
    )
    batches = list(loader)
    assert [batch["seed"] for batch in batches] == [1, 5]
    for batch in batches:
        assert_bit_equal(observe_loaded(batch), observe(*compute(batch["seed"])))


@pytest.mark.parametrize("protocol", range(2, pickle.HIGHEST_PROTOCOL + 1))
def test_every_pickle_protocol_works(protocol):
    obj = pickle.loads(pickle.dumps(make_parcel(1), protocol))
    assert_bit_equal(observe_loaded(obj), observe(*compute(1)))


def test_protocol_5_buffers_go_out_of_band():
    y, buffers = leaf(100_000) * 2, []
    stream = pickle.dumps(gw.Parcel(y), protocol=5, buffer_callback=buffers.append)
    assert len(stream) < 1000
    assert_bit_equal(pickle.loads(stream, buffers=buffers), y)


def test_a_parcel_holds_the_values_of_the_moment_it_was_made():
    tensor = torch.zeros(100_000)
    parcel = gw.Parcel(tensor)
    tensor += 1
    assert not copy.deepcopy(parcel).any()
    assert not pickle.loads(pickle.dumps(parcel)).any()


def test_a_cut_in_a_parcel_can_be_answered():
    x = leaf(2)
    y = x * 2
    loaded = pickle.loads(pickle.dumps(gw.Parcel(y, graph=False)))
    loaded.sum().backward()
    gw.backward(y, gw.dumps_grads(loaded))
    assert x.grad.tolist() == [2, 2]


def test_errors_reach_the_caller():
    with pytest.raises(gw.GraphError, match=r"obj\[0\]"):
        gw.Parcel([object()])


@pytest.mark.parametrize(("option", "value"), [("key", b"a key"), ("weights", "ref")])
def test_options_that_unpickling_cannot_honour_are_rejected(option, value):
    layer = nn.Linear(2, 2)
    with pytest.raises((TypeError, ValueError), match=option):
        gw.Parcel(layer(torch.ones(2)), model=layer, **{option: value})
