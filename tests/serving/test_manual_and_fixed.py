"""Servers that step at `remote.step()`, and servers that train nothing, are right or raise."""

import contextlib
import copy

import pytest
import torch
from torch import nn

import gradwire as gw
from support import host_device
from support.compare import assert_bit_equal, gradients_of
from support.links import serving, sgd, train_step, weights_of
from support.processes import in_fresh_process
from support.split_runs import small_halves, small_loss


@pytest.fixture
def manual():
    """A split model with a manual server, and the same modules as one local model."""
    front, back = small_halves()
    with serving(back, optimizer=sgd(back), step="manual") as address, gw.Remote(address) as remote:
        yield nn.Sequential(front, remote), nn.Sequential(front, back)


def clipped(model, optimizer, scaler):
    small_loss(model).backward()
    assert nn.utils.clip_grad_norm_(model.parameters(), 0.01) > 0.01
    optimizer.step()


def scaled(model, optimizer, scaler, factor=1.0):
    scaler.scale(small_loss(model) * factor).backward()
    scaler.step(optimizer)
    scaler.update()


def overflowing(model, optimizer, scaler):
    scaled(model, optimizer, scaler, torch.inf)


def scaled_and_clipped(model, optimizer, scaler):
    scaler.scale(small_loss(model)).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    scaler.step(optimizer)
    scaler.update()


def zeroed_in_between(model, optimizer, scaler):
    for zero_grad in (optimizer.zero_grad, model.zero_grad, lambda: model.zero_grad(False)):
        small_loss(model, scale=7.0).backward()
        zero_grad()
    small_loss(model).backward()
    optimizer.step()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    "loop", [clipped, scaled, overflowing, scaled_and_clipped, zeroed_in_between]
)
def test_the_client_s_loop_reaches_a_manual_server_s_gradients(manual, loop, fused):
    (split, served), whole = manual, nn.Sequential(*small_halves())
    for model in (split, whole):
        optimizer, scaler = sgd(model, fused=fused and model is split), torch.amp.GradScaler("cpu")
        for each in (scaled, loop, scaled):
            optimizer.zero_grad()
            each(model, optimizer, scaler)
            assert model is whole or split[1].step() is (each is not overflowing)
    torch.testing.assert_close(served.state_dict(), whole.state_dict(), rtol=0, atol=1e-7 * fused)


def test_unscaling_twice_is_an_error_that_keeps_the_gradients(manual):
    (split, served), whole = manual, nn.Sequential(*small_halves())
    for model in (split, whole):
        scaled(model, sgd(model), scaler := torch.amp.GradScaler("cpu"))
    with pytest.raises(gw.GraphError, match="has unscaled"):
        split[1].step(grad_scale=scaler.get_scale())
    assert split[1].step()
    assert weights_of(served) == weights_of(whole)


def overflow_on_another_device():
    class Front(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(8).to(host_device.install()))
            self.weight.register_hook(lambda gradient: gradient * torch.inf)

        def forward(self):
            return (self.weight * 2).cpu()

    front, back = Front(), small_halves()[1]
    before = weights_of(back)
    with serving(back, optimizer=sgd(back), step="manual") as address, gw.Remote(address) as remote:
        optimizer, scaler = sgd(nn.ModuleList([front, remote])), torch.amp.GradScaler("cpu")
        scaler.scale(remote(front()).sum()).backward()
        assert all(each.grad.isfinite().all() for each in remote.parameters())
        scaler.step(optimizer)
        assert not remote.step()
    assert (front.weight.cpu().tolist(), weights_of(back)) == ([1] * 8, before)


def test_an_overflow_only_in_a_front_on_another_device_stops_the_manual_step():
    in_fresh_process(overflow_on_another_device)


def test_a_manual_step_before_the_scaler_s_is_an_error_that_keeps_the_gradients(manual):
    (split, served), whole = manual, nn.Sequential(*small_halves())
    scaled(whole, sgd(whole), torch.amp.GradScaler("cpu"))
    optimizer, scaler = sgd(split), torch.amp.GradScaler("cpu")
    scaler.scale(small_loss(split)).backward()
    scaler.unscale_(optimizer)
    with pytest.raises(gw.GraphError, match=r"scaler\.step\(optimizer\) before"):
        split[1].step()
    scaler.step(optimizer)
    assert split[1].step()
    assert weights_of(served) == weights_of(whole)


def test_zeroing_between_the_two_steps_is_an_error(manual):
    split, _ = manual
    train_step(sgd(split), small_loss(split))
    with pytest.raises(gw.GraphError, match=r"Remote\.step\(\) before zero_grad"):
        split[1].step()


@pytest.mark.filterwarnings("error")
def test_a_forgotten_manual_step_is_reported_and_one_skipped_on_purpose_is_not(manual):
    split, _ = manual
    optimizer = sgd(split)
    train_step(optimizer, small_loss(split))
    split[1].zero_grad()
    train_step(optimizer, small_loss(split))
    with pytest.warns(UserWarning, match="never applied"):
        small_loss(split).backward()


@contextlib.contextmanager
def fixed(back, **options):
    with serving(back, **options) as address, gw.Remote(address) as remote:
        yield nn.Sequential(small_halves()[0], remote)


def test_stepping_the_parameters_of_a_fixed_server_is_an_error_until_they_are_frozen():
    whole, back = nn.Sequential(*small_halves()), small_halves()[1]
    with fixed(back) as model:
        optimizer, before = sgd(model), weights_of(model[0])
        with pytest.raises(gw.GraphError, match=r"trainable=True.*requires_grad_\(False\)"):
            train_step(optimizer, small_loss(model))
        assert weights_of(model[0]) == before
        for each in (model, whole):
            each.zero_grad()
            each[1].requires_grad_(False)
            train_step(sgd(each), small_loss(each))
    assert weights_of(nn.Sequential(model[0], back)) == weights_of(whole)


@pytest.mark.parametrize("options", [{}, {"step": "manual"}], ids=str)
def test_a_manual_step_with_no_optimizer_on_the_server_is_an_error(options):
    with fixed(small_halves()[1], **options) as model:
        small_loss(model).backward()
        with pytest.raises(gw.GraphError, match="no optimizer to step"):
            model[1].step()


def test_a_fixed_server_shows_the_parameters_that_require_grad_and_none_of_their_values():
    back = small_halves()[1]
    back[1].requires_grad_(False)
    with fixed(back) as model:
        assert [name for name, _ in model[1].named_parameters()] == ["2.weight", "2.bias"]
        assert [*model.state_dict()] == ["0.weight", "0.bias"]
        model.load_state_dict(model.state_dict())
        with pytest.raises(gw.GraphError, match="trainable=True"):
            model[1][2].bias.cpu()


def test_a_front_trains_against_a_fixed_server_whose_own_gradients_accumulate():
    whole, back = nn.Sequential(*small_halves()), small_halves()[1]
    with fixed(back) as model:
        for each in (model, whole):
            for _ in range(2):
                train_step(sgd(each[0]), small_loss(each))
    assert weights_of(model[0]) == weights_of(whole[0])
    assert_bit_equal(gradients_of(back), gradients_of(whole[1]))


@pytest.mark.parametrize("kind", ["fixed", "manual"])
def test_a_copy_is_another_client_with_the_same_freezing_and_modes(kind):
    back = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 3))
    options = {"optimizer": sgd(back), "step": "manual"} if kind == "manual" else {}
    with fixed(back, **options) as model:
        model[1][0].requires_grad_(False)
        model[1][1].eval()
        copied = copy.deepcopy(model)
        assert [each.requires_grad for each in copied[1].parameters()] == [False, False, True, True]
        assert [each.training for each in copied[1].modules()] == [True, True, False, True]
        assert_bit_equal(small_loss(copied), small_loss(model))
