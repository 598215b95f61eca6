"""A plan's times against sums worked out from real stages, and its choice against every other."""

import copy
import itertools
import json
from xml.etree import ElementTree

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import gradwire as gw
from support.compare import assert_bit_equal
from support.links import serving
from support.models import resnet18
from support.oracles import Running


def hourglass():
    """Wide at the input, and narrow after "1" and after "5"."""
    widths = 4096, 64, 512, 8, 2048, 10
    layers = (nn.Linear(*pair) for pair in itertools.pairwise(widths))
    return nn.Sequential(*(each for layer in layers for each in (layer, nn.ReLU())))


X = torch.randn(8, 4096)


def timed(pieces, x, flops, mbit, latency_ms, training):
    """The time of one piece, or None, on each tier, from torch's counter and the real tensors."""
    seconds, crossing = 0.0, []
    last = max(tier for tier, piece in enumerate(pieces) if piece is not None)
    for tier, piece in enumerate(pieces[: last + 1]):
        if piece is not None:
            with FlopCounterMode(display=False) as counter:
                y = piece(x)
                if training and y.requires_grad:
                    y.sum().backward()
            seconds += counter.get_total_flops() / flops[tier]
            x = y.detach().requires_grad_(y.requires_grad)
        crossing.append(x.nbytes * (2 if training and x.requires_grad else 1))
    for link in range(last):
        seconds += (crossing[link] + crossing[-1]) * 8 / (mbit[link] * 1e6)
        seconds += latency_ms[link] / 1e3 * (2 if training else 1)
    return seconds


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("flops", "mbit", "latency_ms"),
    [
        ([1e8, 1e10], [1], [0]),
        ([1e8, 1e10], [10], [1]),
        ([1e8, 1e10], [1000], [0]),
        ([1e10, 1e8], [1000], [0]),
        ([1e8, 1e9, 1e12], [10, 10], [0, 0]),
        ([1e7, 2e7, 1e12], [1, 0.5], [1, 2]),
        ([1e8, 1e6, 1e11, 1e12], [100, 100, 10], [0, 0, 0]),
    ],
)
def test_no_way_is_quicker_and_each_time_is_right(flops, mbit, latency_ms, training):
    model = hourglass()
    plan = gw.plan(model, (X,), flops=flops, mbit=mbit, latency_ms=latency_ms, training=training)
    times = {}
    for ends in itertools.combinations_with_replacement(range(len(model) + 1), len(mbit)):
        spans = list(itertools.pairwise((0, *ends, len(model))))
        pieces = [model[start:end] if start < end else None for start, end in spans]
        after = tuple(str(end - 1) for end in sorted(set(ends) - {0, len(model)}))
        tiers = tuple(tier for tier, piece in enumerate(pieces) if piece is not None)
        times[after, tiers] = timed(pieces, X, flops, mbit, latency_ms, training)
    assert plan.seconds == pytest.approx(min(times.values()))
    assert plan.seconds == pytest.approx(times[tuple(plan.after), tuple(plan.tiers)])
    for way in plan.alternatives:
        assert way.seconds == pytest.approx(times[tuple(way.after), tuple(way.tiers)])


def test_the_ends_win_on_the_slowest_and_the_fastest_links():
    plans = [gw.plan(hourglass(), X, flops=[1e8, 1e10], mbit=mbit) for mbit in (0.01, 10, 1e5)]
    assert [(plan.after, plan.tiers) for plan in plans] == [([], [0]), (["0"], [0, 1]), ([], [1])]
    for plan in plans:
        assert all(words in str(plan) for words in ("stay at home", "send the input", "after 0"))
        assert json.loads(json.dumps(plan.to_dict()))["tiers"] == plan.tiers


def test_no_two_rows_of_the_table_have_the_same_name():
    plan = gw.plan(hourglass(), X, flops=[1e8, 1e9, 1e9, 1e10], mbit=[10, 100, 1])
    rows = plan.to_table(full=True).splitlines()[1 : len(plan.alternatives) + 1]
    names = [row.partition("  ")[0] for row in rows]
    assert len({(*way.after, way.tiers[0]) for way in plan.alternatives}) < len(names)
    assert len(set(names)) == len(names)


def test_an_alternative_says_whether_the_input_leaves_the_device():
    class Skipping(nn.Sequential):
        def forward(self, x):
            return self[3](self[0](x) + self[2](self[1](self[0](x))))

    layers = nn.Flatten(), nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 2)
    x = torch.randn(2, 2, 3)
    for model in nn.Sequential(*layers), Skipping(*layers):
        for way in gw.plan(model, x, flops=[1e7, 1e11], mbit=100).alternatives:
            sent = gw.split(model, x, after=way.after, free=())[0](x) if way.after else ()
            crossing = torch.utils._pytree.tree_leaves([sent, () if way.tiers[0] == 0 else x])
            assert way.sends_input == any(torch.equal(x.ravel(), y.ravel()) for y in crossing)


def test_split_takes_the_plan_and_sends_the_planned_bytes():
    model, x = resnet18(classes=10, width=4).eval(), torch.randn(2, 3, 64, 64)
    plan = gw.plan(model, (x,), flops=[1e7, 2e7, 1e12], mbit=[2, 0.5])
    assert plan.tiers == [0, 1, 2]
    stages = gw.split(model, (x,), after=plan.after)
    output = model(x)
    for stage, size in zip(stages, plan.alternatives[0].link_bytes, strict=False):
        x = stage(x)
        assert size == sum(each.nbytes for each in torch.utils._pytree.tree_leaves((x, output)))
    assert torch.equal(stages[-1](x), output)
    assert max(map(len, str(plan).splitlines())) <= 120


def way_after(name, model, x, **options):
    plan = gw.plan(model, (x,), flops=[1e8, 1e10], mbit=10, **options)
    return next(way for way in plan.alternatives if way.after == [name])


class Wired(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.second, self.function = nn.Linear(4, 4), nn.Linear(4, 4), function
        self.shift = nn.Parameter(torch.randn(4))

    def forward(self, x):
        return self.function(self, x)


def with_a_view_of_a_weight(model, x):
    return model.shift.expand(x.shape) + model.second(model.first(x))


def with_the_input_returned(model, x):
    return model.second(model.first(x)), x


@torch.autocast("cpu")
def with_a_cast_used_twice(model, x):
    return model.first(model.second(model.first(x)))


@pytest.mark.filterwarnings("ignore:tied across a cut")
@pytest.mark.parametrize(
    ("function", "after"),
    [
        (with_a_view_of_a_weight, "first"),
        (with_the_input_returned, "first"),
        (with_a_cast_used_twice, "second"),
    ],
)
def test_all_that_a_stage_hands_on_is_priced(function, after):
    model, x = Wired(function), torch.randn(8, 4)
    front, _ = gw.split(model, x, after=[after], free=())
    sent = torch.utils._pytree.tree_leaves((front(x), model(x)))
    assert way_after(after, model, x).link_bytes == [sum(each.nbytes for each in sent)]


def test_training_cuts_no_weight_that_autocast_shares():
    model = Wired(with_a_cast_used_twice)
    plan = gw.plan(model, X[:, :4], flops=[1, 2], mbit=1, training=True)
    assert not any(way.after for way in plan.alternatives)


@pytest.mark.parametrize("codec", ["sparse", "zstd", "bf16", "int8", "rot4"])
def test_a_codec_is_priced_on_the_example_s_values(codec):
    model = hourglass()
    sent = [gw.dumps(each.detach(), graph=False, codec=codec) for each in (model[:8](X), model(X))]
    (size,) = way_after("7", model, X, codec=codec).link_bytes
    assert size == sum(map(len, sent)) < way_after("7", model, X).link_bytes[0]


def test_a_lossless_codec_is_priced_on_gradients_too():
    model = hourglass()
    before, after = (way_after(name, model, X, codec="sparse", training=True) for name in "67")
    dense = 8 * 2048 * 4
    # A ReLU has zeros in its result, and in its argument's gradient.
    for way in (before, after):
        assert 1.3 * dense < way.link_bytes[0] < 1.7 * dense
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_frozen_front_gets_no_gradient_back():
    model = hourglass()
    model[0].requires_grad_(False)
    expected = timed([model[:1], model[1:]], X, [1e8, 1e10], [10], [0], True)
    assert way_after("0", model, X, training=True).seconds == pytest.approx(expected)


def test_training_cuts_no_tied_weight():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(5)))
    model[3].weight = model[1].weight

    def offered(training):
        plan = gw.plan(model, X[:, :4], flops=[1, 2], mbit=1, training=training)
        return {name for way in plan.alternatives for name in way.after}, str(plan)

    assert offered(False)[0] == set("0123")
    assert offered(True)[0] == set("03")
    assert "such as 1.weight. Freeze it" in offered(True)[1]
    model[1].weight.requires_grad_(False)
    assert offered(True)[0] == set("0123")


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_model_and_the_generator_stay_as_they_were(mode):
    model = nn.Sequential(nn.Linear(4096, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 4))
    options = {"flops": [1e8, 1e10], "mbit": 1, "codec": "sparse", "training": True}
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with mode():
        plan = gw.plan(model, X, **options)
    assert_bit_equal((model.state_dict(), torch.get_rng_state()), (state, random))
    assert plan.alternatives == gw.plan(model, X, **options).alternatives


def test_a_model_on_the_meta_device_is_planned_as_a_real_one():
    options = {"flops": [1e8, 1e10], "mbit": 10, "training": True}
    blank = gw.plan(hourglass().to("meta"), X.to("meta"), **options)
    assert blank.alternatives == gw.plan(hourglass(), X, **options).alternatives
    with pytest.raises(gw.GraphError, match="meta device"):
        gw.plan(hourglass().to("meta"), X.to("meta"), codec="int8", **options)


def test_a_remote_part_is_refused_before_it_is_called():
    refusal = pytest.raises(gw.GraphError, match="1 is on another machine")
    with serving(Running(pytest.fail)) as address, gw.Remote(address) as remote, refusal:
        gw.plan(nn.Sequential(hourglass(), remote), X, flops=[1, 2], mbit=1)


def test_the_example_stays_as_it_was():
    x = X.clone()
    gw.plan(nn.Sequential(nn.ReLU(inplace=True), hourglass()), x, flops=[1, 2], mbit=1)
    assert torch.equal(x, X)


def test_a_model_or_an_example_that_was_made_in_inference_mode():
    plain, options = hourglass(), {"flops": [1e8, 1e10], "mbit": 10}
    with torch.inference_mode():
        plans = [gw.plan(model, X.clone(), **options) for model in (plain, hourglass())]
    for plan in plans:
        assert plan.alternatives == gw.plan(plain, X, **options).alternatives


@pytest.mark.parametrize("model", [nn.Identity(), Running(torch.sin), nn.Linear(4096, 2)])
def test_a_model_with_no_place_to_cut(model):
    plan = gw.plan(model, X, flops=[1e12, 1e13], mbit=1)
    assert (plan.after, plan.tiers, len(plan.alternatives)) == ([], [0], 2)
    assert plan.plot().axes


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"flops": 1e9}, ValueError, "at least two"),
        ({"flops": [1e9, 0]}, ValueError, "flops cannot be 0"),
        ({"flops": [1e9, float("nan")]}, ValueError, "flops cannot be nan"),
        ({"flops": "1e9"}, TypeError, "flops takes numbers"),
        ({"mbit": [1, 2]}, ValueError, "mbit has 2 numbers"),
        ({"mbit": []}, ValueError, "mbit has 0 numbers"),
        ({"latency_ms": -1}, ValueError, "latency_ms cannot be -1"),
        ({"codec": "zip"}, ValueError, "codec must be one of"),
    ],
)
def test_bad_hardware_is_refused_before_the_model_runs(options, error, words):
    with pytest.raises(error, match=words):
        gw.plan(Running(pytest.fail), X, **{"flops": [1, 2], "mbit": 1, **options})


@pytest.mark.parametrize("tiers", [2, 4, 8])
def test_the_table_fits_a_terminal(tiers):
    model = nn.Sequential()
    model.add_module("long" * 20, hourglass())
    plan = gw.plan(model, X, flops=[1e6 * 3**tier for tier in range(tiers)], mbit=1)
    assert max(map(len, str(plan).splitlines())) <= 120
    assert ("Tier 0" in str(plan)) == (tiers < 8)


def test_the_plot_has_each_link_s_times_and_names_as_text(tmp_path):
    import matplotlib

    model = nn.Sequential()
    for name in ("$x_{$", "<b>\x1b", "last"):
        model.add_module(name, nn.Linear(4, 4))
    plan = gw.plan(model, X[:, :4], flops=[1e3, 1e4, 1e5], mbit=0.01)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure = plan.plot(tmp_path / "plan.svg")
    texts = {each.text for each in ElementTree.parse(tmp_path / "plan.svg").iter()}
    assert {"$x_{$", "<b>\\x1b", "send the input"} <= texts
    assert "\x1b" not in plan.to_table(full=True)
    assert len(figure.axes) == 2
    for panel in figure.axes:
        assert min(panel.patches[-1].get_data().values) == pytest.approx(plan.seconds)
