"""Each thread numbers its own nodes, so the numbers alone do not order a graph of several."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gradwire as gw
from support.compare import assert_bit_equal
from support.processes import in_fresh_process
from support.routes import both_routes, capture, leaf, observe, receive, send

THREADS = 3
STEPS = 30


def skip_to(number):
    """Makes this thread's next node have that number."""
    x = leaf(1)
    while torch.autograd._get_sequence_nr() < number:
        x.neg()


def spread_over_threads(seed, x, route):
    """Steps on random threads, whose numbers lie apart. A record sees the first thread."""
    choose, values = random.Random(seed), [x]
    pools = [ThreadPoolExecutor(1) for _ in range(THREADS)]
    for pool, place in zip(pools, choose.sample(range(THREADS), THREADS), strict=True):
        pool.submit(skip_to, 10 * STEPS * place).result()

    def step():
        first, second = choose.choice(values), choose.choice(values)
        values.append((first * 10.0 ** choose.randint(-2, 2)).sin() + second.t())

    def forward():
        for _ in range(STEPS):
            pool = choose.choice(pools)
            step() if pool is pools[0] else pool.submit(step).result()
        return sum(values)

    try:
        return pools[0].submit(capture, route, forward).result()
    finally:
        for pool in pools:
            pool.shutdown()


@both_routes
@pytest.mark.parametrize("first", [0, 10])
def test_a_graph_that_several_threads_made_crosses(route, first):
    messages, expected = [], []
    for seed in range(first, first + 10):
        names = {"x": leaf(4, 4)}
        y, options = spread_over_threads(seed, names["x"], route)
        messages.append(gw.dumps(y, names=names, **options))
        expected.append(observe(y, names))
    assert_bit_equal(in_fresh_process(receive_each, messages), expected)


def receive_each(messages):
    return [receive(message) for message in messages]


@both_routes
@pytest.mark.parametrize("number", [0, 10_000])
def test_branches_that_meet_only_in_the_leaf_cross(route, number):
    names = {"x": leaf(16)}

    def branches(powers):
        return [(names["x"] * 10.0**power).sin() for power in powers]

    def on_a_thread(function, start):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(skip_to, start).result()
            return pool.submit(function).result()

    def forward():
        first = branches([0, 3])
        return [*first, *on_a_thread(lambda: branches([2, -1, 1]), number), *branches([-2, 4])]

    y, options = on_a_thread(lambda: capture(route, forward), 100)
    assert_bit_equal(receive(gw.dumps(y, names=names, **options)), observe(y, names))


@both_routes
def test_threads_record_send_and_load_at_once(route):
    def cross(x):
        y, message = send(route, lambda: torch.dropout(x @ x, 0.5, True).tanh(), names={"x": x})
        assert_bit_equal(receive(message), observe(y, {"x": x}))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(cross, [leaf(8, 8) for _ in range(40)]))
