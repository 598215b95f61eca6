"""A served module runs in the mode that each client has asked for, and in its own until then."""

import copy
import functools

import pytest
import torch
from torch import nn

import gradwire as gw
from support.compare import assert_bit_equal
from support.links import Calling, serving, weights_of


def reporter():
    return Calling(
        lambda self: [each.training for each in self.modules()], a=nn.Dropout(), b=nn.Dropout()
    )


@pytest.mark.parametrize("served_mode", [False, True])
def test_it_runs_as_served_until_a_client_says_otherwise(served_mode):
    back = reporter().train(served_mode)
    with serving(back) as address:
        first, second = gw.Remote(address), gw.Remote(address)
        assert first() == [served_mode] * 3
        assert first.training == served_mode
        assert first.train(not served_mode)() == [not served_mode] * 3
        assert second() == [served_mode] * 3
        first()
    assert back.training == served_mode


def test_each_layer_has_its_own_mode():
    with serving(reporter()) as address:
        remote = gw.Remote(address)
        remote.a.eval()
        assert remote() == [each.training for each in remote.modules()] == [True, False, True]
        assert nn.Sequential(remote).train()[0]() == [True] * 3


def test_a_mix_of_modes_warns_and_train_reaches_every_layer():
    back = reporter()
    back.b.eval()
    with pytest.warns(UserWarning, match="b in eval mode.*keep_eval"), serving(back) as address:
        found = gw.Remote(address)(), gw.Remote(address).train()()
    assert found == ([True, True, False], [True] * 3)


@pytest.mark.filterwarnings("error")
def test_keep_eval_pins_layers():
    with serving(reporter(), keep_eval=["b*"]) as address:
        remote = gw.Remote(address).train()
        assert remote() == [each.training for each in remote.modules()] == [True, True, False]
    with pytest.raises(ValueError, match="matches no layer"):
        gw.serve(reporter(), 0, keep_eval=["c"])


def test_a_module_s_own_train_method_runs():
    class FrozenStem(Calling):
        def train(self, mode=True):
            super().train(mode).a.eval()
            return self

    back = FrozenStem(lambda self: (self.training, self.a.training), a=nn.Dropout()).eval()
    with serving(back) as address:
        remote = gw.Remote(address).train()
        assert remote() == (remote.training, remote.a.training) == (True, False)


def test_modes_pass_down_a_chain():
    with serving(reporter().eval()) as far:
        relay = Calling(lambda self: self.below(), below=gw.Remote(far))
        with serving(relay) as near:
            assert gw.Remote(near).train()() == [True] * 3
            assert gw.Remote(near)() == [False] * 3


@pytest.mark.parametrize("relayed", [False, True])
def test_statistics_that_a_client_updates_on_an_inference_server_are_its_own(relayed):
    back, x = nn.BatchNorm1d(4).eval(), torch.randn(6, 4)
    own, untouched = copy.deepcopy(back), copy.deepcopy(back)
    with serving(back) as far, serving(gw.Remote(far)) as near, torch.no_grad():
        first, second = (gw.Remote(near if relayed else far) for _ in range(2))
        for model in (first, own):
            model.train()(x + 5)
        assert_bit_equal(first.eval()(x), own.eval()(x))
        assert_bit_equal(second(x), untouched(x))
    assert weights_of(back) == weights_of(untouched)


class Holder:
    def __init__(self):
        self.layer = nn.Dropout()

    def run(self, x):
        return self.layer(x)


def closure():
    layer = nn.Dropout()
    return lambda x: layer(x)


FUNCTIONS = {
    "a closure": closure,
    "a module's method": lambda: nn.Dropout().forward,
    "an object's method": lambda: Holder().run,
    "a partial": lambda: functools.partial(Holder.run, Holder()),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_modules_of_a_served_function_follow(name):
    with serving(FUNCTIONS[name]()) as address:
        remote, ones = gw.Remote(address), torch.ones(200)
        assert remote.eval()(ones).all()
        assert not remote.train()(ones).all()


def test_a_served_function_whose_module_cannot_follow_is_an_error():
    with serving(lambda x: nn.Dropout()(x)) as address:
        remote = gw.Remote(address).eval()
        with pytest.raises(gw.GraphError, match=r"Dropout that cannot follow the client's eval"):
            remote(torch.ones(2))


@pytest.mark.parametrize("size", [4, 1 << 21])
@pytest.mark.parametrize("through_data", [False, True])
def test_a_buffer_that_a_call_writes_in_eval_mode_is_private_at_any_size(size, through_data):
    def remember(self, value):
        (self.memory.data if through_data else self.memory)[-1] += value
        return self.memory[-1].item()

    back = Calling(remember).eval()
    back.register_buffer("memory", torch.zeros(size))
    with serving(back) as address:
        first, second = gw.Remote(address), gw.Remote(address)
        assert [first(5), second(0), second(1), first(5), gw.Remote(address)(0)] == [5, 0, 1, 10, 0]
    assert not back.memory.any()
