"""Seeded random programs show no difference from eager gradients."""

import pytest
from random_programs import execute, generate, make_leaves

import gradwire as gw
from support.compare import assert_bit_equal
from support.processes import in_fresh_process
from support.routes import ROUTES, capture, observe, receive

pytestmark = pytest.mark.filterwarnings("ignore:Use of masked_fill_ on expanded tensors")

BATCH = 25


def run(lines, route, start=0, stop=None):
    """Runs a program with `lines[start:stop]` inside the record, if the route has one."""
    leaves = make_leaves()
    variables = dict(leaves)
    execute(lines[:start], variables)
    _, options = capture(route, lambda: execute(lines[start:stop], variables))
    execute(lines[stop or len(lines) :], variables)
    return variables["outputs"], leaves, options


def receive_all(messages):
    seen = []
    for message in messages:
        try:
            seen.append(receive(message))
        except (gw.Error, RuntimeError) as error:
            seen.append(error)
    return seen


def check(seeds):
    trials = []
    for seed in seeds:
        lines = generate(seed)
        expected = observe(*run(lines, "saved")[:2])
        partly = ("recorded", 2 + seed % 5, 8 + seed % 7)
        for way in [*[(route,) for route in ROUTES], partly]:
            note = "\n".join([f"seed {seed}, {way}:", *lines])
            try:
                outputs, leaves, options = run(lines, *way)
                trials.append((gw.dumps(outputs, names=leaves, **options), expected, note))
                assert_bit_equal(observe(outputs, leaves), expected, "sender")
            except Exception as error:
                # What follows a record may overwrite one of its inputs, as an optimizer step does.
                if way is partly and isinstance(error, gw.GraphError) and "modified" in str(error):
                    continue
                error.add_note(note)
                raise
    received = in_fresh_process(receive_all, [message for message, _, _ in trials])
    for seen, (_, expected, note) in zip(received, trials, strict=True):
        assert not isinstance(seen, Exception), f"{seen!r}\n{note}"
        assert_bit_equal(seen, expected, f"{note}\nreceiver")


@pytest.mark.parametrize("first", range(0, 200, BATCH))
def test_random_programs_cross(first):
    check(range(first, first + BATCH))


@pytest.mark.slow
@pytest.mark.parametrize("first", range(200, 5000, 8 * BATCH))
def test_many_more_random_programs_cross(first):
    check(range(first, first + 8 * BATCH))
