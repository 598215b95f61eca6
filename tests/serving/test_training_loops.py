"""What a training loop does to a model reaches the served half, and little crosses the wire."""

import functools
import io

import pytest
import torch
from torch import nn, optim

import gradwire as gw
from support.links import (
    BACKWARD,
    CALL,
    RUN_OPS,
    STEP,
    serving,
    sgd,
    synchronize,
    train_step,
    weights_of,
)
from support.relays import FrameRelay
from support.split_runs import serving_for, small_halves, small_loss

OWNERS = pytest.mark.parametrize("owner", ["client", "server"])


def plain(model, optimizer):
    small_loss(model).backward()
    optimizer.step()


def loss_scaled(model, optimizer):
    scaler = torch.amp.GradScaler("cpu")
    for scale in (torch.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale(small_loss(model) * scale).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**15


def skipping_a_bad_batch(model, optimizer):
    small_loss(model, scale=torch.nan).backward()
    assert not all(each.grad.isfinite().all() for each in model[1].parameters())
    model.zero_grad(set_to_none=False)
    plain(model, optimizer)


def clipped_by_norm(model, optimizer):
    small_loss(model).backward()
    assert nn.utils.clip_grad_norm_(model.parameters(), 0.01, error_if_nonfinite=True) > 0.01
    optimizer.step()


def clipped_by_value(model, optimizer):
    small_loss(model).backward()
    nn.utils.clip_grad_value_(model.parameters(), 0.001)
    optimizer.step()


def accumulated(model, optimizer):
    for start in range(0, 8, 2):
        small_loss(model, slice(start, start + 2)).backward()
    optimizer.step()


def with_a_closure(model, optimizer):
    optimizer.step(lambda: small_loss(model).backward())


def with_the_back_frozen(model, optimizer):
    model[1].requires_grad_(False)
    plain(model, optimizer)


def with_one_layer_frozen(model, optimizer):
    model[1][1].weight.requires_grad = False
    plain(model, optimizer)


def never_stepped(model, optimizer):
    small_loss(model).backward()


LOOPS = [
    plain,
    loss_scaled,
    skipping_a_bad_batch,
    clipped_by_norm,
    clipped_by_value,
    accumulated,
    with_a_closure,
    with_the_back_frozen,
    with_one_layer_frozen,
    never_stepped,
]


def assert_trains_as_the_whole(owner, loop, make_optimizer):
    whole, (front, back) = nn.Sequential(*small_halves()), small_halves()
    with serving_for(owner, back, make_optimizer) as address, gw.Remote(address) as remote:
        for model in (whole, nn.Sequential(front, remote)):
            optimizer = make_optimizer(model)
            for _ in range(3):
                optimizer.zero_grad()
                loop(model, optimizer)
    assert weights_of(nn.Sequential(front, back)) == weights_of(whole)


@OWNERS
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_ends_as_in_one_process(loop, fused, owner):
    assert_trains_as_the_whole(
        owner, loop, lambda model: optim.AdamW(model.parameters(), lr=0.05, fused=fused)
    )


TORCH_OPTIMIZERS = sorted(
    name
    for name, each in vars(optim).items()
    if isinstance(each, type) and issubclass(each, optim.Optimizer) and name != "Optimizer"
)


def evaluate(model, optimizer):
    optimizer.zero_grad()
    loss = small_loss(model)
    loss.backward()
    return loss


@pytest.mark.parametrize("name", sorted(set(TORCH_OPTIMIZERS) - {"SparseAdam"}))
def test_each_optimizer_of_torch_trains_a_remote(name):
    def make_optimizer(model):
        trained = [each for each in model.parameters() if name != "Muon" or each.dim() == 2]
        return getattr(optim, name)(trained, lr=0.05)

    def loop(model, optimizer):
        optimizer.step(functools.partial(evaluate, model, optimizer))

    assert_trains_as_the_whole("client", loop, make_optimizer)


@OWNERS
def test_sparse_gradients(owner):
    tables = [nn.Embedding(6, 3, sparse=True) for _ in range(2)]
    tables[1].load_state_dict(tables[0].state_dict())

    def sparse_adam(module):
        return optim.SparseAdam(module.parameters())

    with serving_for(owner, tables[1], sparse_adam) as address, gw.Remote(address) as remote:
        for model in (tables[0], remote):
            optimizer = sparse_adam(model)
            for tokens in ([1, 4, 1], [0, 4]):
                train_step(optimizer, model(torch.tensor(tokens)).square().sum())
    assert weights_of(tables[1]) == weights_of(tables[0])


def test_a_step_that_fails_half_way_changes_no_served_weight():
    class Failing(optim.SGD):
        def step(self):
            super().step()
            self.param_groups[0]["params"][0].sum().item()
            raise ValueError("half way")

    back = small_halves()[1]
    before = weights_of(back)
    with serving(back, trainable=True) as address, gw.Remote(address) as remote:
        optimizer = Failing(remote.parameters(), lr=0.1)
        with pytest.raises(ValueError, match="half way"):
            train_step(optimizer, remote(torch.ones(8)).sum())
    assert weights_of(back) == before


WIDE = 256
WEIGHT_BYTES = 4 * WIDE * WIDE


def wide_step(model, optimizer):
    model(torch.ones(1, WIDE)).square().sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


@OWNERS
@pytest.mark.parametrize("settings", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_weights_gradients_and_state_stay_far_also_after_a_resume(owner, settings):
    def adamw(module):
        return optim.AdamW(module.parameters(), **settings)

    with serving_for(owner, nn.Linear(WIDE, WIDE), adamw) as address, FrameRelay(address) as relay:
        file = io.BytesIO()
        for resumes in (False, True):
            with gw.Remote(relay.address) as remote:
                model = nn.Sequential(nn.Linear(WIDE, WIDE), remote)
                optimizer = adamw(model)
                if resumes:
                    saved = torch.load(io.BytesIO(file.getvalue()))
                    model.load_state_dict(saved[0])
                    optimizer.load_state_dict(saved[1])
                mark = len(relay.log)
                for _ in range(2):
                    wide_step(model, optimizer)
                synchronize(remote)
                assert relay.bytes_since(mark) < WEIGHT_BYTES / 4
                if not resumes:
                    torch.save([model.state_dict(), optimizer.state_dict()], file)


@OWNERS
def test_a_step_is_a_call_a_backward_and_one_more_request(owner):
    front, back = small_halves()
    with serving_for(owner, back) as address, FrameRelay(address) as relay:
        model = nn.Sequential(front, gw.Remote(relay.address))
        optimizer = sgd(model)
        for _ in range(3):
            optimizer.zero_grad()
            plain(model, optimizer)
        model[1].close()
    kinds = [each.kind for each in relay.log if each.is_upward and each.kind >= CALL]
    assert kinds[-3:] == [CALL, BACKWARD, RUN_OPS if owner == "client" else STEP]
