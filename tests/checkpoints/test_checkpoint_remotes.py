"""A checkpoint of a split model resumes against new servers as that of a whole one does."""

import contextlib
import copy
import functools
import warnings

import pytest
import torch
from torch import nn

import gradwire as gw
from support.compare import assert_bit_equal, gradients_of
from support.links import Peer, serving, tapped

OPTIMIZERS = {
    "adamw": functools.partial(torch.optim.AdamW, lr=0.01, amsgrad=True),
    "fused adam": functools.partial(torch.optim.Adam, lr=0.01, fused=True),
    "sgd": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, foreach=True),
    "adagrad": torch.optim.Adagrad,
}
adamw = OPTIMIZERS["adamw"]


@pytest.fixture
def file(tmp_path):
    return tmp_path / "run.gw"


def make_whole(seed, width=8):
    torch.manual_seed(seed)
    back = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Linear(width, 3))
    return nn.Sequential(nn.Linear(4, 4), back)


def backward(model, number):
    x = torch.randn(5, 4, generator=torch.Generator().manual_seed(number))
    model(x).square().mean().backward()


def train(model, optimizer, numbers):
    for number in numbers:
        backward(model, number)
        optimizer.step()
        optimizer.zero_grad()


def snapshot(model, optimizer):
    """A deep copy of a remote tensor is a plain one."""
    state = [model.state_dict(), gradients_of(model), optimizer.state_dict()["state"]]
    return copy.deepcopy(state)


@contextlib.contextmanager
def split(whole, **options):
    with serving(whole[1], **options) as address, gw.Remote(address) as remote:
        yield nn.Sequential(whole[0], remote)


def serve_back(pipe, seed):
    gw.serve(make_whole(seed)[1], 0, trainable=True, ready=pipe.send)


@contextlib.contextmanager
def split_across_processes(seed):
    with Peer(serve_back, seed) as server, gw.Remote(server.hear()) as remote:
        yield nn.Sequential(make_whole(seed)[0], remote)


# trainable=True


@pytest.mark.parametrize("make_optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_a_run_resumes_between_two_backward_passes_against_a_new_server(make_optimizer, file):
    whole = make_whole(0)
    train(whole, expected := make_optimizer(whole.parameters()), range(2))
    backward(whole, 2)

    with split_across_processes(0) as model:
        train(model, optimizer := make_optimizer(model.parameters()), range(2))
        backward(model, 2)
        gw.save_checkpoint(file, model, optimizer)
    with split_across_processes(1) as model:
        gw.load_checkpoint(file, model, optimizer := make_optimizer(model.parameters()))
        assert_bit_equal(snapshot(model, optimizer), snapshot(whole, expected))
        train(model, optimizer, range(3, 6))
        train(whole, expected, range(3, 6))
        assert_bit_equal(snapshot(model, optimizer), snapshot(whole, expected))


def test_a_checkpoint_passes_between_a_split_model_and_a_whole_one(file):
    whole = make_whole(0)
    train(whole, expected := adamw(whole.parameters()), range(2))
    gw.save_checkpoint(file, whole, expected)
    with split(make_whole(1), trainable=True) as model:
        gw.load_checkpoint(file, model, optimizer := adamw(model.parameters()))
        train(model, optimizer, range(2, 4))
        gw.save_checkpoint(file, model, optimizer)
    model = make_whole(2)
    gw.load_checkpoint(file, model, optimizer := adamw(model.parameters()))
    train(model, optimizer, range(4, 6))
    train(whole, expected, range(2, 6))
    assert_bit_equal(snapshot(model, optimizer), snapshot(whole, expected))


def test_loading_takes_a_live_run_back(file):
    whole = make_whole(0)
    train(whole, expected := adamw(whole.parameters()), range(4))
    with split(make_whole(0), trainable=True) as model:
        train(model, optimizer := adamw(model.parameters()), range(2))
        gw.save_checkpoint(file, model, optimizer)
        train(model, optimizer, range(7, 9))
        backward(model, 9)
        gw.load_checkpoint(file, model, optimizer)
        train(model, optimizer, range(2, 4))
        assert_bit_equal(snapshot(model, optimizer), snapshot(whole, expected))


def test_loading_puts_the_far_state_on_the_server_so_that_later_steps_carry_none(file):
    whole = make_whole(0, width=4096)
    train(whole, optimizer := adamw(whole.parameters()), range(1))
    backward(whole, 1)
    gw.save_checkpoint(file, whole, optimizer)
    far_bytes = sum(parameter.nbytes for parameter in whole[1].parameters())

    with (
        serving(make_whole(1, width=4096)[1], trainable=True) as address,
        tapped(address) as (tap, sent, received),
        gw.Remote(tap) as remote,
    ):
        model = nn.Sequential(nn.Linear(4, 4), remote)
        gw.load_checkpoint(file, model, optimizer := adamw(model.parameters()))
        # The weights, the gradients and three averages.
        assert len(sent) > 5 * far_bytes
        for parameter in model.parameters():
            kinds = type(parameter.grad), type(optimizer.state[parameter]["exp_avg"])
            assert set(kinds) == {type(parameter.detach())}
        loaded = len(sent) + len(received)
        train(model, optimizer, range(2, 4))
        remote.close()
        assert len(sent) + len(received) - loaded < far_bytes / 8


def test_a_checkpoint_that_does_not_fit_the_front_leaves_the_server_as_it_was(file):
    other = nn.Sequential(nn.Linear(4, 4, bias=False), make_whole(1)[1])
    gw.save_checkpoint(file, other)
    with split(make_whole(0), trainable=True) as model:
        train(model, optimizer := adamw(model.parameters()), range(1))
        before = snapshot(model, optimizer)
        with pytest.raises(gw.GraphError, match=r"0\.bias is missing from the file"):
            gw.load_checkpoint(file, model)
        assert_bit_equal(snapshot(model, optimizer), before)


# optimizer=


def with_own_optimizer(whole, **options):
    return split(whole, optimizer=adamw(whole[1].parameters()), **options)


def test_both_sides_resume_from_their_own_checkpoints(file, tmp_path):
    whole = make_whole(0)
    train(whole, adamw(whole.parameters()), range(5))

    first, far_file = make_whole(0), tmp_path / "far.gw"
    with split(first, optimizer=(far := adamw(first[1].parameters()))) as model:
        train(model, optimizer := adamw(model.parameters()), range(3))
        gw.save_checkpoint(file, model, optimizer)
    gw.save_checkpoint(far_file, first[1], far)
    saved = gw.load(file)["members"]["model"]
    assert saved["state_dict"].pop("1.server_buffers").all()
    assert_bit_equal(
        saved["state_dict"], first[:1].state_dict() | {"1.server_steps": torch.tensor([3])}
    )
    assert saved["gradients"].keys() == {"0.weight", "0.bias"}

    second = make_whole(1)
    gw.load_checkpoint(far_file, second[1], far := adamw(second[1].parameters()))
    with split(second, optimizer=far) as model, warnings.catch_warnings(action="error"):
        gw.load_checkpoint(file, model, optimizer := adamw(model.parameters()))
        train(model, optimizer, range(3, 5))
    assert_bit_equal(second.state_dict(), whole.state_dict())


@pytest.fixture
def after_two_steps(file):
    """Writes the checkpoint, and returns the front that is in it."""
    with with_own_optimizer(make_whole(0)) as model:
        train(model, optimizer := adamw(model.parameters()), range(2))
        gw.save_checkpoint(file, model, optimizer)
    return model[0]


@pytest.mark.usefixtures("after_two_steps")
@pytest.mark.parametrize("steps", [0, 1, 3])
def test_a_server_at_another_step_is_an_error_that_changes_nothing(steps, file):
    whole, served = make_whole(1), make_whole(1)
    train(whole, adamw(whole.parameters()), range(steps + 1))
    with with_own_optimizer(served) as model:
        train(model, optimizer := adamw(model.parameters()), range(steps))
        before = snapshot(model, optimizer), torch.get_rng_state()
        with pytest.raises(
            gw.GraphError, match=rf"made \[2\] steps, and that has made \[{steps}\].*strict=False"
        ):
            gw.load_checkpoint(file, model, optimizer)
        assert_bit_equal((snapshot(model, optimizer), torch.get_rng_state()), before)
        train(model, optimizer, [steps])
    assert_bit_equal(served.state_dict(), whole.state_dict())


def test_without_strict_a_server_at_another_step_is_a_warning(after_two_steps, file):
    with with_own_optimizer(make_whole(1)) as model:
        optimizer = adamw(model.parameters())
        with pytest.warns(UserWarning, match=r"made \[2\] steps, and that has made \[0\]") as said:
            gw.load_checkpoint(file, model, optimizer, strict=False)
        assert len(said) == 1
        assert_bit_equal(model[0].state_dict(), after_two_steps.state_dict())
        assert optimizer.state[model[0].weight]["step"] == 2
        train(model, optimizer, range(1))
        assert model.state_dict()["1.server_steps"].tolist() == [1]


def test_the_count_of_a_manual_server_is_compared_too(file):
    with with_own_optimizer(make_whole(0), step="manual") as model:
        gw.save_checkpoint(file, model)
        gw.load_checkpoint(file, model)
        backward(model, 0)
        model[1].step()
        with pytest.raises(gw.GraphError, match=r"made \[0\] steps, and that has made \[1\]"):
            gw.load_checkpoint(file, model)


def test_gradients_that_the_server_has_yet_to_apply_are_refused_and_kept(file):
    whole, served = make_whole(0), make_whole(0)
    train(whole, adamw(whole.parameters()), range(1))
    with with_own_optimizer(served) as model:
        gw.save_checkpoint(file, model, optimizer := adamw(model.parameters()))
        before = file.read_bytes()
        backward(model, 0)
        with pytest.raises(gw.GraphError, match=r"1\.0\.weight has a gradient .* after step\(\)"):
            gw.save_checkpoint(file, model, optimizer)
        assert file.read_bytes() == before
        optimizer.step()
    assert_bit_equal(served.state_dict(), whole.state_dict())


@pytest.mark.parametrize(
    ("settle", "steps"),
    [
        (lambda optimizer: optimizer.step(), 1),
        (lambda optimizer: optimizer.zero_grad(), 0),
        (lambda optimizer: optimizer.zero_grad(set_to_none=False), 0),
    ],
    ids=["applied", "dropped", "zeroed"],
)
def test_gradients_that_are_not_due_are_no_obstacle(settle, steps, file):
    with with_own_optimizer(make_whole(0)) as model:
        optimizer = adamw(model.parameters())
        backward(model, 0)
        settle(optimizer)
        gw.save_checkpoint(file, model, optimizer)
    assert gw.load(file)["members"]["model"]["state_dict"]["1.server_steps"].tolist() == [steps]


def test_loading_drops_the_gradients_that_the_server_has_yet_to_apply(file):
    whole, served = make_whole(0).eval(), make_whole(0).eval()
    train(whole, adamw(whole.parameters()), [1])
    with with_own_optimizer(served) as model:
        gw.save_checkpoint(file, model, optimizer := adamw(model.parameters()))
        backward(model, 0)
        gw.load_checkpoint(file, model, optimizer)
        train(model, optimizer, [1])
    assert_bit_equal(dict(served.named_parameters()), dict(whole.named_parameters()))


def serve_with_dropout(pipe, seed, below):
    torch.manual_seed(seed)
    layers = nn.Linear(4, 4), nn.Dropout(), *([gw.Remote(below)] if below else [])
    gw.serve(nn.Sequential(*layers), 0, trainable=True, ready=pipe.send)


def test_dropout_on_trainable_servers_resumes_bit_for_bit(tmp_path):
    def run(seed, begin):
        with (
            Peer(serve_with_dropout, seed, None) as last,
            Peer(serve_with_dropout, seed + 1, last.hear()) as middle,
            gw.Remote(middle.hear()) as remote,
        ):
            model = nn.Sequential(nn.Linear(4, 4), remote)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            model(torch.ones(8, 4))
            begin(tmp_path / "run.gw", model, optimizer)
            for _ in range(3):
                optimizer.zero_grad()
                model(torch.ones(8, 4)).square().sum().backward()
                optimizer.step()
            return {name: each.cpu() for name, each in model.state_dict().items()}

    whole = run(0, gw.save_checkpoint)
    assert_bit_equal(run(2, gw.load_checkpoint), whole)
