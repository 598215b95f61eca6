"""A new client takes over the weights of one that has died."""

import signal

import pytest
import torch
from torch import nn

import gradwire as gw
from support.compare import assert_bit_equal
from support.links import Peer
from support.workers import discarding, is_far, offload_to, small_network, train


def run(model):
    """It also adds a layer, and gives a weight and a buffer new memory."""
    torch.manual_seed(1)
    model.append(nn.Linear(2, 2))
    model(torch.ones(2, 4))
    train(model, torch.optim.Adam(model.parameters(), lr=0.1), 3)
    model[0].bias.data = model[0].bias.data * 2
    model[3].running_mean = model[3].running_mean + 1
    return model.eval()(torch.ones(2, 4)).tolist()


def client(pipe, address, name):
    offload_to(address, model := small_network(), name=name)
    pipe.send(run(model))
    pipe.recv()


@pytest.mark.parametrize("fate", ["is killed", "exits"])
def test_a_new_client_takes_the_trained_weights(worker, fate):
    twin, model = small_network(), small_network(1).append(nn.Linear(2, 2)).to("meta")
    with Peer(client, worker.address, fate) as first:
        assert first.hear() == run(twin)
        if fate == "exits":
            first.tell()
        else:
            with pytest.raises(gw.GraphError, match="has a client that is alive"):
                worker.offload(model, name=fate)
            first.signal(signal.SIGKILL)
        first.exit_status()
    for other, words in (
        (small_network(), "8.bias, which is .* missing here"),
        (
            small_network().append(nn.Linear(2, 2)).double(),
            "float32.* there and .*float64",
        ),
    ):
        with pytest.raises(gw.GraphError, match=words):
            worker.offload(other, name=fate)
        assert not any(map(is_far, other.parameters()))
    with pytest.raises(ZeroDivisionError), worker.offload(model, name=fate) as far:
        1 / 0  # noqa: B018
    far._worker.close()  # As when that error ends the process.
    with worker.offload(model, name=fate) as far:
        assert far.resumed
        assert_bit_equal(model.state_dict(), twin.state_dict())
    # Closing has ended the session, so its name is free.
    with discarding(worker.offload(model := small_network(2), name=fate)) as far:
        assert not far.resumed
        assert_bit_equal(model.state_dict(), small_network(2).state_dict())


def test_a_checkpoint_that_is_loaded_first_restores_all_but_the_kept_layers(worker, tmp_path):
    def start(seed):
        return (model := small_network(seed)), torch.optim.Adam(model.parameters(), lr=0.1)

    (first, optimizer), (twin, twin_optimizer) = start(0), start(1)
    far = worker.offload(first[2:6], name="slice")
    train(first, optimizer, 2)
    gw.save_checkpoint(path := tmp_path / "last.gw", first, optimizer)
    train(first, optimizer, 2)
    gw.load_checkpoint(path, twin, twin_optimizer)
    twin[2:6].load_state_dict(first[2:6].state_dict())
    far._worker.close()  # As when the process ends.

    model, optimizer = start(2)
    gw.load_checkpoint(path, model, optimizer)
    with worker.offload(model[2:6], name="slice") as far:
        assert far.resumed
        assert train(model, optimizer, 2) == train(twin, twin_optimizer, 2)
    assert_bit_equal(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("name", ["", 3])
def test_wrong_names(worker, name):
    with pytest.raises(ValueError, match="name="):
        worker.offload(nn.ReLU(), name=name)
