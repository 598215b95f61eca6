"""What release 1.0 stored of a split model loads for ever, and goes on as it would have."""

import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

import gradwire as gw
from support.compare import assert_bit_equal, gradients_of
from support.links import serving

FOLDER = Path(__file__).parent / "version1-split"
FRONT = {"weight": torch.tensor([[0.5, 1.5], [2.5, -4.5]]), "bias": torch.tensor([-0.5, -0.5])}
ONES = {name: torch.ones_like(each) for name, each in FRONT.items()}

pytestmark = pytest.mark.filterwarnings("error")


def unpickle(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def stored_front():
    front = nn.Linear(2, 2)
    front.load_state_dict(FRONT)
    return front


def load_checkpoint(model, optimizer):
    gw.load_checkpoint(FOLDER / "checkpoint.gw", model, optimizer)
    assert_bit_equal(gradients_of(model[0]), ONES)


def load_state_dicts(model, optimizer):
    state = torch.load(FOLDER / "state.pt")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])


def train(model, x, *optimizers):
    for _ in range(2):
        model.zero_grad()
        model(x).tanh().sum().backward()
        for optimizer in optimizers:
            optimizer.step()


@pytest.mark.parametrize("load", [load_checkpoint, load_state_dicts])
def test_a_run_that_held_only_its_front_resumes_with_all_parameters_in_its_optimizer(load):
    x, back, whole = (
        torch.randn(3, 2),
        nn.Linear(2, 2),
        nn.Sequential(stored_front(), nn.Linear(2, 2)),
    )
    back.load_state_dict(whole[1].state_dict())
    with (
        serving(back, optimizer=torch.optim.SGD(back.parameters(), lr=0.25)) as address,
        gw.Remote(address) as remote,
    ):
        model = nn.Sequential(nn.Linear(2, 2), remote)
        optimizer = torch.optim.SGD(model.parameters(), lr=9.0)
        load(model, optimizer)
        assert_bit_equal(model[0].state_dict(), FRONT)
        train(model, x, optimizer)

    near = torch.optim.SGD(whole[0].parameters(), lr=0.5, momentum=0.5)
    for parameter in whole[0].parameters():
        near.state[parameter]["momentum_buffer"] = torch.ones_like(parameter)
    train(whole, x, near, torch.optim.SGD(whole[1].parameters(), lr=0.25))
    assert_bit_equal(nn.Sequential(model[0], back).state_dict(), whole.state_dict())


@pytest.mark.parametrize("load", [load_checkpoint, load_state_dicts])
def test_such_a_run_resumes_against_a_manual_server(load):
    back = nn.Linear(2, 2)
    with (
        serving(back, optimizer=torch.optim.SGD(back.parameters()), step="manual") as address,
        gw.Remote(address) as remote,
    ):
        model = nn.Sequential(nn.Linear(2, 2), remote)
        load(model, optimizer := torch.optim.SGD(model.parameters()))
    assert_bit_equal(model[0].state_dict(), FRONT)
    assert_bit_equal(optimizer.state[model[0].weight], {"momentum_buffer": ONES["weight"]})


def test_such_a_checkpoint_is_not_taken_for_the_weights_of_a_trainable_server():
    with serving(nn.Linear(2, 2), trainable=True) as address, gw.Remote(address) as remote:
        model = nn.Sequential(nn.Linear(2, 2), remote)
        with pytest.raises(gw.GraphError, match=r"1\.weight is missing from the file"):
            gw.load_checkpoint(FOLDER / "checkpoint.gw", model)


def test_a_pickled_remote_keeps_its_address_options_and_mode(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    remote = unpickle("remote")
    assert type(remote) is gw.Remote
    settings = remote._server.settings
    assert (settings.timeout, settings.limits) == (20, gw.Limits(pending=7))

    back = nn.Sequential(stored_front(), nn.Dropout(0.9))
    x = torch.randn(3, 2, requires_grad=True)
    expected = stored_front()(x)
    with serving(back, "unix:stored.socket", token="stored"), remote:
        assert not remote.training
        assert_bit_equal(found := remote(x), expected)
        assert_bit_equal(*(torch.autograd.grad(each.sum(), x) for each in (found, expected)))
        monkeypatch.setenv("GRADWIRE_TOKEN", "stored")  # A new pickle does not hold it.
        with pickle.loads(pickle.dumps(remote)) as again:
            assert_bit_equal(again(x), expected)


def test_a_pickled_parcel_opens_with_its_graph():
    opened = unpickle("parcel")
    assert_bit_equal(opened, {"h": torch.tensor([3.0, 6.0])})
    opened["h"].sum().backward()
    assert [leaf.grad.tolist() for leaf in gw.leaves(opened).values()] == [[3, 3]]


def test_a_pickled_stage_runs_and_is_trained_through_a_remote():
    stage, model, x = unpickle("stage"), nn.Sequential(stored_front()), torch.randn(3, 2)
    assert_bit_equal(stage(x), model(x))
    with serving(stage, trainable=True) as address, gw.Remote(address) as remote:
        for each in remote, model:
            train(each, x, torch.optim.SGD(each.parameters(), lr=0.5))
    assert_bit_equal(stage.state_dict(), model.state_dict())


@pytest.mark.parametrize("name", ["remote.pickle", "remote.pt"])
def test_a_remote_that_release_2_pickled_connects(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRADWIRE_TOKEN", "stored")
    file = FOLDER.with_name("version1.1-pickles") / name
    is_plain = name == "remote.pickle"
    model = pickle.loads(file.read_bytes()) if is_plain else torch.load(file, weights_only=False)
    back, x = stored_front(), torch.randn(3, 2, requires_grad=True)
    with serving(back, "unix:stored.socket", token="stored"):
        assert_bit_equal(found := model(x), back(x))
        found.sum().backward()
    # The plain pickle is of a frozen Remote.
    assert (back.weight.grad is None) == is_plain


def test_a_model_that_release_2_saved_while_it_was_offloaded_runs():
    model = torch.load(FOLDER.with_name("version1.1-pickles") / "offloaded.pt", weights_only=False)
    assert_bit_equal(model(x := torch.randn(3, 2)), stored_front()(x))
