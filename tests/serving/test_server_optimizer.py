"""A server's own optimizer follows the client's step, alone and in chains, or there is an error."""

import contextlib
import os
import warnings

import pytest
import torch
from torch import nn, optim

import gradwire as gw
from support.links import Peer, serving, sgd, synchronize, train_step, weights_of
from support.processes import run_python
from support.split_runs import small_halves, small_loss


class Counting(optim.SGD):
    def __init__(self, module):
        super().__init__(module.parameters(), lr=0.1)
        self.calls = []

    def step(self):
        self.calls.append("step")
        super().step()

    def zero_grad(self, set_to_none=True):
        self.calls.append("zero_grad")
        super().zero_grad(set_to_none)


@pytest.fixture
def split():
    front, back = small_halves()
    far = Counting(back)
    with serving(back, optimizer=far) as address, gw.Remote(address) as remote:
        yield nn.Sequential(front, remote), far


def test_it_steps_once_for_each_outermost_step_and_then_clears_its_own_sums(split):
    model, far = split
    optimizer = Counting(model)
    for _ in range(2):
        train_step(optimizer, small_loss(model))
    synchronize(model[1])
    assert far.calls == ["step", "zero_grad"] * 2
    assert model.state_dict()["1.server_steps"].tolist() == [2]


def test_a_backward_with_no_optimizer_to_follow_is_an_error(split):
    model, far = split
    model.to("cpu")
    front_only = sgd(model[0])
    with pytest.raises(gw.GraphError, match=r"no optimizer holds.*model\.parameters\(\)"):
        train_step(front_only, small_loss(model))
    model[1].requires_grad_(False)
    train_step(front_only, small_loss(model))
    synchronize(model[1])
    assert "step" not in far.calls


def test_an_optimizer_that_holds_only_some_is_an_error(split):
    model, _ = split
    with pytest.raises(gw.GraphError, match="holds only some"):
        train_step(sgd(model[1][1]), small_loss(model))


def test_a_closure_that_is_evaluated_twice_is_an_error(split):
    class Twice(optim.Optimizer):
        def step(self, closure):
            closure()
            closure()

    model, far = split
    with pytest.raises(gw.GraphError, match="closure twice"):
        Twice(model.parameters(), {}).step(lambda: small_loss(model).backward())
    synchronize(model[1])
    assert "step" not in far.calls


class NormalizingSign(optim.Optimizer):
    """Like LAMB, it clips by the global norm, and its first update does not depend on the scale."""

    def __init__(self, params, lr, max_grad_norm=1.0):
        super().__init__(params, {"lr": lr, "max_grad_norm": max_grad_norm})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        used = [each for each in group["params"] if each.grad is not None]
        norm = sum(each.grad.square().sum().item() for each in used) ** 0.5
        factor = 1 / max(norm / (group["max_grad_norm"] or torch.inf), 1)
        for each in used:
            total = self.state[each].setdefault("total", torch.zeros_like(each))
            total += (each.grad * factor).square()
            each -= group["lr"] * each.grad * factor / (total.sqrt() + 1e-30)
        torch.rand(())


@pytest.mark.parametrize("step", ["auto", "manual"])
def test_an_update_with_a_global_norm_is_an_error_that_changes_neither_half(step):
    front, back = small_halves()
    before = weights_of(front), weights_of(back)
    with serving(back, optimizer=sgd(back), step=step) as address, gw.Remote(address) as remote:
        model = nn.Sequential(front, remote)
        optimizer = NormalizingSign(model.parameters(), lr=0.1)
        for _ in range(2):
            with pytest.raises(gw.GraphError, match="NormalizingSign combines all gradients"):
                train_step(optimizer, small_loss(model))
    assert (weights_of(front), weights_of(back)) == before


def test_so_is_one_on_a_server_that_holds_a_remote():
    middle, back = small_halves()
    before = weights_of(middle), weights_of(back)
    with serving(back, optimizer=sgd(back)) as lower:
        tier = nn.Sequential(middle, gw.Remote(lower))
        with serving(tier, optimizer=NormalizingSign(tier.parameters(), lr=0.1)) as upper:
            remote = gw.Remote(upper)
            with pytest.raises(gw.GraphError, match="combines all gradients"):
                train_step(sgd(remote), small_loss(remote))
    assert (weights_of(middle), weights_of(back)) == before


def test_the_same_optimizer_without_its_global_norm_trains_as_in_one_process():
    def train(model):
        torch.manual_seed(0)
        optimizer = NormalizingSign(model.parameters(), lr=0.1, max_grad_norm=None)
        for _ in range(3):
            train_step(optimizer, small_loss(model))
        return torch.get_rng_state().tolist()

    whole, front = nn.Sequential(*small_halves()), small_halves()[0]
    with Peer(serve_normalizing) as server, gw.Remote(server.hear()) as remote:
        model = nn.Sequential(front, remote)
        assert train(model) == train(whole)
        assert small_loss(model).item() == small_loss(whole).item()
    assert weights_of(front) == weights_of(whole[0])


def test_an_optimizer_with_its_own_noise_is_not_taken_for_one_with_a_global_norm():
    class Noisy(optim.Optimizer):
        def __init__(self, params, lr):
            super().__init__(params, {"lr": lr})

        @torch.no_grad()
        def step(self):
            for each in self.param_groups[0]["params"]:
                if each.grad is not None:
                    each -= each.grad * int.from_bytes(os.urandom(2)) * 1e-6

    front, back = small_halves()
    before = weights_of(back)
    with serving(back, optimizer=sgd(back)) as address, gw.Remote(address) as remote:
        model = nn.Sequential(front, remote)
        train_step(Noisy(model.parameters(), lr=0.1), small_loss(model))
    assert weights_of(back) != before


def serve_normalizing(pipe):
    back = small_halves()[1]
    optimizer = NormalizingSign(back.parameters(), lr=0.1, max_grad_norm=None)
    gw.serve(back, 0, optimizer=optimizer, ready=pipe.send)


def test_an_assigned_gradient_is_an_error(split):
    model, _ = split
    optimizer = sgd(model)
    small_loss(model).backward()
    model[1][1].bias.grad = torch.ones(8)
    with pytest.raises(gw.GraphError, match="only the gradients that its backward gave"):
        optimizer.step()


def test_two_remotes_of_one_server_in_one_optimizer_are_an_error():
    back = nn.Linear(4, 4)
    with serving(back, optimizer=sgd(back)) as address:
        model = nn.Sequential(gw.Remote(address), gw.Remote(address))
        with pytest.raises(gw.GraphError, match="two Remotes of one server"):
            train_step(sgd(model), model(torch.ones(4)).sum())


def test_a_changed_learning_rate_is_reported_once(split):
    model, _ = split
    optimizer = sgd(model)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(4):
            train_step(optimizer, small_loss(model))
            scheduler.step()
    assert ["whose rate applies" in str(each.message) for each in caught] == [True]


def test_a_state_dict_fits_only_the_step_that_it_was_saved_at(split):
    model, _ = split
    saved = model.state_dict()
    assert [*saved] == ["0.weight", "0.bias", "1.server_steps"]
    model.load_state_dict(saved)
    train_step(sgd(model), small_loss(model))
    with pytest.raises(gw.GraphError, match=r"had made \[0\] steps, and that has made \[1\]"):
        model.load_state_dict(saved)
    with pytest.warns(UserWarning, match="had made"):
        model.load_state_dict(saved, strict=False)


def test_a_state_dict_does_not_fit_a_server_whose_statistics_have_moved():
    back = nn.BatchNorm1d(4)
    with serving(back, optimizer=sgd(back)) as address:
        remote = gw.Remote(address)
        saved = remote.state_dict()
        remote.eval()(torch.randn(3, 4))
        remote.load_state_dict(saved)
        remote.train()(torch.randn(3, 4))
        with pytest.raises(gw.GraphError, match="had other buffers"):
            remote.load_state_dict(saved)


@pytest.mark.parametrize("set_to_none", [False, True])
def test_gradients_that_a_checkpoint_could_not_hold_must_be_zeroed(split, set_to_none, tmp_path):
    model, far = split
    optimizer = sgd(model)
    small_loss(model).backward()
    optimizer.step()
    gw.save_checkpoint(tmp_path / "file", model, optimizer)
    gw.load_checkpoint(tmp_path / "file", model, optimizer)
    with pytest.raises(gw.GraphError, match=r"call zero_grad\(\) after"):
        small_loss(model).backward()
    optimizer.zero_grad(set_to_none)
    train_step(optimizer, small_loss(model))
    synchronize(model[1])
    assert far.calls.count("step") == 2


KINDS = {
    "trainable": lambda module: {"trainable": True},
    "auto": lambda module: {"optimizer": sgd(module)},
    "manual": lambda module: {"optimizer": sgd(module), "step": "manual"},
    "fixed": lambda module: {},
}


@contextlib.contextmanager
def chain(upper, lower):
    torch.manual_seed(1)
    middle, last = nn.Linear(4, 4), nn.Linear(4, 4)
    with serving(last, **KINDS[lower](last)) as far, gw.Remote(far) as below:
        relay = nn.Sequential(middle, below)
        with serving(relay, **KINDS[upper](relay)) as near, gw.Remote(near) as remote:
            yield remote, nn.Sequential(middle, last)


@pytest.mark.parametrize("lower", ["trainable", "auto"])
@pytest.mark.parametrize("upper", ["trainable", "auto"])
def test_clipping_and_steps_pass_down_a_chain(upper, lower):
    torch.manual_seed(1)
    whole = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    with chain(upper, lower) as (remote, served):
        for model in (remote, whole):
            optimizer = sgd(model)
            for _ in range(3):
                optimizer.zero_grad()
                model(torch.ones(4)).square().sum().backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
    assert weights_of(served) == weights_of(whole)


@pytest.mark.parametrize(
    ("upper", "lower"),
    [("fixed", "auto"), ("fixed", "trainable"), ("auto", "manual"), ("trainable", "manual")],
)
def test_a_chain_that_would_leave_a_tier_unstepped_is_an_error(upper, lower):
    with chain(upper, lower) as (remote, _):
        model = nn.Sequential(nn.Linear(4, 4), remote)
        with pytest.raises(gw.GraphError, match="leave a tier unstepped"):
            train_step(sgd(model), model(torch.ones(4)).sum())


def serve_failing_step(pipe):
    back = nn.Linear(4, 4)
    optimizer = sgd(back)
    optimizer.register_step_pre_hook(lambda *_: 1 / 0)
    gw.serve(back, 0, optimizer=optimizer, ready=pipe.send)


def test_a_step_that_fails_on_the_server_raises_before_the_client_steps():
    with Peer(serve_failing_step) as server, gw.Remote(server.hear()) as remote:
        model = nn.Sequential(nn.Linear(4, 4), remote)
        before = weights_of(model[0])
        with pytest.raises(gw.LinkError, match="ZeroDivisionError"):
            train_step(sgd(model), model(torch.ones(4)).sum())
        assert weights_of(model[0]) == before


LAST_STEP_AND_EXIT = """
import sys, torch, gradwire
remotes = [gradwire.Remote(address) for address in sys.argv[1:]]
for remote in remotes:
    optimizer = torch.optim.SGD(remote.parameters())
    remote(torch.ones(4)).sum().backward()
    optimizer.step()
"""


def test_the_interpreter_s_exit_waits_for_the_last_step_and_reports_a_failure():
    back = nn.Linear(4, 4)
    far = Counting(back)
    with serving(back, optimizer=far) as address, Peer(serve_failing_step) as failing:
        done = run_python("-c", LAST_STEP_AND_EXIT, address, failing.hear(), check=False)
        assert far.calls == ["step", "zero_grad"]
    assert "ZeroDivisionError" in done.stderr


def test_freezing_a_model_freezes_a_server_that_shows_no_parameters():
    back = nn.Linear(4, 2)
    before, x = weights_of(back), torch.ones(3, 4, requires_grad=True)
    with serving(back, optimizer=sgd(back), step="manual") as address, gw.Remote(address) as remote:
        model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(remote))
        model.requires_grad_(False)(x).sum().backward()
        remote.step()
        assert weights_of(back) == before
        model.requires_grad_(True)(x).sum().backward()
        remote.step()
        assert weights_of(back) != before
