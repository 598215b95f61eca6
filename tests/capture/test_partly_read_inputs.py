"""A message holds the part of an input that its graph read, and not the rest."""

import contextlib
import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import gradwire as gw
from support.compare import assert_bit_equal
from support.routes import both_routes, capture, each_program, leaf, observe, receive, send

ROWS = 1000
SECRET = 1234.5678
PICKED = torch.tensor([3, 9, 3, 20])
KEPT = torch.arange(ROWS) < 30


def make_table():
    table = torch.randn(ROWS, 4)
    table[500] = SECRET
    return table


def holds_secret(message):
    return torch.tensor(SECRET).numpy().tobytes() in message


def changed_in_place(table, w):
    batch = table[PICKED]
    batch[:, 0].mul_(2)
    batch.div_(3)
    batch += w
    return batch


def scaled_then_sliced(table, w):
    scaled = table.clone()
    scaled.mul_(1)
    return scaled[:8].view(2, 4, 4) * w


def copied_then_sliced(table, w):
    buffer = torch.zeros(ROWS + 1, 4)
    buffer[1:] = table
    return buffer[:4] * w


def masked_by_index(table, w):
    masked = table.clone()
    masked[~KEPT] = 0
    return masked @ w


def after_batch_norm(table, w):
    statistics = torch.zeros(4), torch.ones(4)
    return functional.batch_norm(table[:8], *statistics, training=True)[:4] * w


def clamped_without_grad(table, w):
    scale = w.clone()
    with torch.no_grad():
        scale.clamp_(min=0.1)
    return (table[:4] / scale).sum(0) + w


class ReadsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, w, table):
        ctx.table = table
        return w.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.table[PICKED].mul_(gradient) + gradient * ctx.table[:4], None


READERS = {
    "slice": lambda table, w: table[:32] @ w,
    "window": lambda table, w: table[:32, :2] @ w[:2],
    "steps": lambda table, w: table[1::2] @ w,
    "transposed": lambda table, w: w @ table.t()[:, :7],
    "narrow_and_select": lambda table, w: table.narrow(0, 5, 9)[2] * w,
    "split": lambda table, w: table.split(100)[1] @ w,
    "unbind": lambda table, w: table.view(10, -1, 4).unbind()[1] @ w,
    "overlapping_windows": lambda table, w: table.unfold(0, 4, 1)[:20] @ w,
    "overlapping_columns": lambda table, w: table.view(-1, 32).unfold(0, 4, 1)[:, :4] @ w,
    "index": lambda table, w: table[PICKED] @ w,
    "index_select": lambda table, w: table.index_select(0, PICKED) @ w,
    "gather": lambda table, w: table.gather(0, PICKED.expand(4, 4)) @ w,
    "embedding": lambda table, w: functional.embedding(PICKED, table) @ w,
    "larger_than_the_table": lambda table, w: table[PICKED.repeat(ROWS)] @ w,
    "embedding_bag": lambda table, w: functional.embedding_bag(PICKED.view(2, 2), table) @ w,
    "by_an_activation": lambda table, w: table[(w @ w).argmax(1)] @ w,
    "random_rows": lambda table, w: table[torch.randint(99, (5,))] @ w,
    "boolean_mask": lambda table, w: table[KEPT] @ w,
    "masked_fill": lambda table, w: table.masked_fill(~KEPT[:, None], 0) @ w,
    "where": lambda table, w: torch.where(KEPT[:, None], table, 0.0) @ w,
    "times_a_mask": lambda table, w: (table * KEPT[:, None]) @ w,
    "times_a_made_mask": lambda table, w: (table * (torch.arange(ROWS) < 30)[:, None]) @ w,
    "plus_noise": lambda table, w: (table + 9 * torch.randn_like(table)) @ w,
    "masked_by_index": masked_by_index,
    "scatter": lambda table, w: table.scatter(0, torch.full((1, 4), 500), 0.0) @ w,
    "reduction": lambda table, w: table.mean(0) * w,
    "crop": lambda table, w: functional.pad(table, (0, 0, 0, -900)) @ w,
    "only_its_shape": lambda table, w: torch.ones_like(table) @ w + table.new_ones(4),
    "chain": lambda table, w: ((table.double() * 1)[:400].float()[PICKED].sin() + 1) @ w,
    "dropout": lambda table, w: torch.dropout(table[:32], 0.5, True)[:8] @ w,
    "two_parts": lambda table, w: table[:4] @ w + table[900:904] @ w,
    "detached_teacher": lambda table, w: table.detach().requires_grad_()[PICKED].detach() @ w,
    "changed_in_place": changed_in_place,
    "scaled_then_sliced": scaled_then_sliced,
    "copied_then_sliced": copied_then_sliced,
    "after_batch_norm": after_batch_norm,
    "clamped_without_grad": clamped_without_grad,
    "traced_backward": lambda table, w: ReadsInBackward.apply(w, table),
}


def backward_twice(y):
    y.sum().backward(retain_graph=True)
    y.sin().sum().backward()


@both_routes
@each_program(READERS)
def test_the_rest_of_a_table_stays_at_home(route, program, caplog):
    table, names = make_table(), {"w": leaf(4, 4)}
    y, options = capture(route, lambda: program(table, names["w"]))
    with caplog.at_level("INFO", "gradwire"):
        messages = [gw.dumps(y, names=names, **options) for _ in range(2)]
    assert not caplog.records, "the record was given up"
    expected = observe(y, names, backward_twice)
    for message in messages:
        assert not holds_secret(message)
        assert_bit_equal(receive(message, backward_twice), expected)


def random_reading(choose, table, w):
    """Views, lookups and writes, with and without grad, of a table and of a weight."""
    values = [table[:16], table[PICKED].repeat(4, 1), table[16:32] * 2, w.repeat(4, 1)]
    steps = [
        lambda a, b: a[: max(1, len(a) // 2)],
        lambda a, b: a[torch.tensor([0, 0, len(a) - 1])],
        lambda a, b: a.clone() * b[0].clone(),
        lambda a, b: a.mean(0, keepdim=True),
        lambda a, b: a.detach(),
        lambda a, b: a.clone(),
        lambda a, b: a.add_(b.mean(0)),
        lambda a, b: a[0].copy_(b[-1].clone())[None],
        torch.no_grad()(lambda a, b: a.add_(b.mean(0))),
        torch.no_grad()(lambda a, b: a[:1].mul_(0.5).clone()),
    ]
    for _ in range(8):
        # torch refuses to write to a view whose base has gained a history since it was made.
        with contextlib.suppress(RuntimeError):
            values.append(choose.choice(steps)(*choose.choices(values, k=2)))
    return sum((value.clone() @ w).sum(0) for value in choose.sample(values, 3))


def test_random_ways_to_read_a_table_give_the_sender_s_gradient():
    for seed in range(300):
        table, names = make_table(), {"w": leaf(4, 4)}
        with gw.record() as record:
            y = random_reading(random.Random(seed), table, names["w"])
        message = gw.dumps(y, record=record, names=names)
        assert not holds_secret(message), seed
        assert_bit_equal(receive(message), observe(y, names), f"seed {seed}")


@both_routes
def test_a_slice_that_is_written_to_leaves_the_rest_at_home(route):
    table, names = make_table(), {"w": leaf(4, 4)}

    def forward():
        batch = table[:8]
        batch[:, 0] = 0
        return batch @ names["w"]

    y, message = send(route, forward, names=names)
    assert not holds_secret(message)
    assert_bit_equal(receive(message), observe(y, names))


@each_program(
    {
        "itself": lambda table: table,
        "a copy": torch.clone,
        "rows": lambda table: table[torch.arange(490, 510)],
    }
)
def test_what_was_overwritten_stays_at_home(program):
    table, names = make_table(), {"w": leaf(4, 4)}

    def forward():
        batch = program(table)
        batch[5:] = 0
        return batch @ names["w"]

    y, message = send("recorded", forward, names=names)
    assert not holds_secret(message)
    assert_bit_equal(receive(message), observe(y, names))


def test_an_input_that_is_read_whole_travels_once():
    x, w = torch.randn(256, 256), leaf(256)
    _, message = send(
        "recorded", lambda: sum((x[x[:, at] > 0] @ w).sum() for at in range(9)) + (x @ w)
    )
    assert len(message) < 1.1 * x.nbytes


@pytest.mark.parametrize("weights", ["embed", "ref"])
def test_a_frozen_embedding_binds_and_is_not_sent(weights):
    model = nn.Sequential(nn.Embedding.from_pretrained(make_table()), nn.Linear(4, 2))
    own, tokens = copy.deepcopy(model), PICKED.repeat(500)
    y, message = send("recorded", lambda: model(tokens).sum(), model=model, weights=weights)
    assert not holds_secret(message)
    if weights == "ref":
        assert len(message) < 1.2 * tokens.nbytes, "the reader can look the rows up"
    gw.loads(message, model=own).backward()
    y.backward()
    assert_bit_equal(own[1].weight.grad, model[1].weight.grad)


@pytest.mark.parametrize("weights", ["embed", "ref"])
def test_a_frozen_layer_that_reduces_its_input_travels_as_its_result(weights):
    model = nn.Sequential(nn.Linear(4, 1).requires_grad_(False), nn.Linear(1, 2))
    own, table = copy.deepcopy(model), make_table()
    y, message = send("recorded", lambda: model(table).sum(), model=model, weights=weights)
    assert not holds_secret(message)
    gw.loads(message, model=own).backward()
    y.backward()
    assert_bit_equal(own[1].weight.grad, model[1].weight.grad)


def test_a_frozen_residual_block_keeps_the_record(caplog):
    model = nn.Sequential(nn.Linear(4, 2).requires_grad_(False), nn.Linear(2, 2))
    x = make_table()
    with caplog.at_level("INFO", "gradwire"):
        send("recorded", lambda: model[1](model[0](x).add_(x[:, :2]).relu_()), model=model)
    assert not caplog.records


def test_a_buffer_travels_as_far_as_it_was_read():
    model = nn.Linear(4, 2)
    model.register_buffer("positions", make_table())
    _, message = send("recorded", lambda: model(model.positions[:8]), model=model, weights="ref")
    assert not holds_secret(message)


def test_a_table_that_has_changed_is_not_read_again():
    table, names = make_table(), {"w": leaf(4, 4)}
    y, options = capture("recorded", lambda: table[PICKED] @ names["w"])
    table.zero_()
    assert_bit_equal(receive(gw.dumps(y, names=names, **options)), observe(y, names))
