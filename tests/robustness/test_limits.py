"""Past a cap comes a quick LimitError, in a process with little memory and time to spare."""

import io
import resource
import struct
from pathlib import Path

import pytest
import torch

import gradwire as gw
from support import specification as spec
from support.compare import assert_bit_equal
from support.processes import in_fresh_process
from support.specification import Encoded, Op, Writer, numbers, tagged, value

pytestmark = pytest.mark.unsanitized

SPARE_MEMORY = 1 << 29
SPARE_SECONDS = 20
HUGE = 1 << 40


def outcome_under_caps(message, options):
    """Running out of memory is a MemoryError here, and running out of time ends the process."""
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    memory = pages * resource.getpagesize() + SPARE_MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CPU, (SPARE_SECONDS, SPARE_SECONDS))
    gw.load(io.BytesIO(message), **options)


def assert_refused(message, kind, text, **options):
    with pytest.raises(kind, match=text):
        in_fresh_process(outcome_under_caps, message, options)


def nested(depth):
    return Encoded(numbers(16, 1) * depth + numbers(0))


def zeros(size):
    writer = Writer()
    return writer.message(writer.view(writer.storage(size), [size], [1], dtype=torch.uint8))


def claiming(metadata_size, data_size):
    """A header, and nothing of what it announces."""
    header = bytearray(Writer().message(None)[:60])
    struct.pack_into("<QQ", header, 16, metadata_size, data_size)
    return bytes(header + spec.checksum(header))


def with_rows(section, count):
    """The rows are wrong, but their number is refused before they are read."""
    return spec.seal(numbers(section) + spec.sized(numbers(count) + bytes(count)))


def expanded_sparse():
    writer = Writer()
    writer.view(writer.storage(8), [1, HUGE], [0, 0], dtype=torch.int64)
    writer.view(writer.storage(4), [HUGE], [0])
    return writer.message(writer.sparse(1, [4], [0, 1]))


@pytest.mark.parametrize(
    ("field", "make"),
    [
        ("message_bytes", lambda: claiming(64, HUGE)),
        ("message_bytes", lambda: claiming(HUGE, 0)),
        ("tensor_bytes", lambda: zeros(HUGE)),
        ("tensor_bytes", expanded_sparse),
        ("nesting", lambda: Writer().message(nested(400))),
        ("tensors", lambda: with_rows(spec.TENSORS, 2_000_001)),
        ("ops", lambda: Writer().graph([Op("aten::ones", (), results=2**31)])),
        (
            "ops",
            lambda: Writer().message(Encoded(b"\x0f" + spec.sized(spec.program([], 0, 2**31)))),
        ),
    ],
)
def test_a_default_cap_says_how_to_raise_it(field, make):
    assert_refused(make(), gw.LimitError, rf"{field}=\d+.*limits=gradwire.Limits\({field}=")


def test_a_signed_stream_is_held_to_its_size_before_it_is_read():
    assert_refused(claiming(64, HUGE), gw.LimitError, "message_bytes", key=b"key")


def test_no_setting_lets_nesting_overflow_the_stack():
    message = Writer().message(nested(200_000))
    assert_refused(message, gw.LimitError, "nested", limits=gw.Limits(nesting=2**60))


@pytest.mark.parametrize(
    "make",
    [
        lambda: zeros(1 << 36),
        lambda: claiming(1 << 36, 0),
        lambda: Writer().graph([Op("aten::zeros", ([HUGE],))]),
    ],
    ids=["tensor", "metadata", "op"],
)
def test_memory_that_cannot_be_had_is_a_limit_error(make):
    assert_refused(make(), gw.LimitError, "memory")


ENDLESS = tagged("range", None, (0, HUGE, 1))


@pytest.mark.parametrize(
    "make",
    [
        lambda _: tagged("subclass", "builtins.list", ENDLESS),
        lambda _: tagged("pytree", ("builtins.list", None), ENDLESS),
        lambda _: tagged("deque", 1, ENDLESS),
        lambda _: tagged("size", None, ENDLESS),
        lambda _: tagged("bytearray", None, HUGE),
        lambda pairs: tagged("ordered_dict", None, pairs),
        lambda pairs: tagged("counter", None, pairs),
        lambda pairs: tagged("ndarray", ("|u1", ENDLESS, "C"), pairs),
    ],
)
def test_a_container_is_not_built_from_a_value_that_only_claims_to_be_long(make):
    writer = Writer()
    pairs = writer.view(writer.storage(4), [HUGE, 2], [0, 0])
    assert_refused(writer.message(make(pairs)), gw.FormatError, "cannot be rebuilt")


def test_nor_is_a_stage():
    plan = {"aliases": {}, "arguments": ENDLESS}
    stage = tagged("stage", None, {"version": 1, "tensors": {}, "training": [], "plan": plan})
    assert_refused(Writer().message(stage), gw.FormatError, "arguments are not a list")


def vector(size, *shape):
    return Op("aten::ones", ([size, *shape],))


@pytest.mark.parametrize(
    "steps",
    [
        [vector(1 << 28)],
        [vector(1 << 15), vector(1 << 15, 1), Op("aten::add.Tensor", (value(0), value(1)))],
        [vector(1), Op("aten::repeat", (value(0), [1 << 28]))],
        [vector(1), Op("aten::expand", (value(0), [HUGE])), Op("aten::sum", (value(1),))],
        [vector(1), Op("gw::mask", (value(0), [1 << 28], [1], torch.float32))],
        [vector(1 << 20), *(Op("aten::sin", (value(step),)) for step in range(1000))],
    ],
    ids=["factory", "broadcast", "repeat", "expanded input", "builtin", "many small ones"],
)
def test_replay_stops_before_it_allocates_past_its_cap(steps):
    limits = gw.Limits(replay_bytes=1 << 26)
    assert_refused(Writer().graph(steps), gw.LimitError, r"Limits\(replay_bytes=", limits=limits)


def sample(recorded):
    model = torch.nn.Sequential(
        torch.nn.Conv1d(2, 8, 3), torch.nn.BatchNorm1d(8), torch.nn.Dropout(), torch.nn.ReLU(True)
    )
    with gw.record() as record:
        y = model(torch.randn(4, 2, 50))
        y = y[y > 0.5]
    return gw.dumps({"nest": [[y]]}, record=record if recorded else None, model=model)


def gradients(message, **options):
    y = gw.loads(message, **options)["nest"][0][0]
    y.square().sum().backward()
    return {name: leaf.grad for name, leaf in gw.leaves(y).items()}


@pytest.mark.parametrize(
    "field", ["message_bytes", "tensor_bytes", "nesting", "tensors", "ops", "replay_bytes"]
)
def test_following_the_errors_advice_loads_a_real_message(field):
    message, limit = sample(recorded=True), 0
    for _ in range(100):
        try:
            found = gradients(message, limits=gw.Limits(**{field: limit}))
            break
        except gw.LimitError as error:
            limit = int(str(error).partition(f"{field}=")[2].split()[0])
    assert limit > 0
    assert_bit_equal(found, gradients(message))


def test_given_ops_cost_no_replay_memory():
    message = gw.dumps(torch.randn(100_000, requires_grad=True).exp().sin())
    assert gw.loads(message, limits=gw.Limits(replay_bytes=0)).grad_fn.name() == "SinBackward0"


@pytest.mark.parametrize(
    "limits",
    [{"ops": 1}, (9,) * 5, gw.Limits(ops=-1), gw.Limits(tensors=1.5), gw.Limits(replay_bytes="1")],
)
def test_wrong_limits_are_named(limits):
    with pytest.raises((TypeError, ValueError), match="limit"):
        gw.loads(gw.dumps(1), limits=limits)
