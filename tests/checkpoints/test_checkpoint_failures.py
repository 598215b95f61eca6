"""A load that fails changes nothing, and a save that fails leaves the last checkpoint whole."""

import copy
import os
import resource
import signal
import warnings

import pytest
import torch
from torch import nn

import gradwire as gw
from support.compare import assert_bit_equal, gradients_of
from support.processes import FORK_SERVER, in_fresh_process


def trained(**layers):
    model = nn.ModuleDict(layers)
    optimizer = torch.optim.Adam(model.parameters())
    sum(parameter.square().sum() for parameter in model.parameters()).backward()
    optimizer.step()
    return model, optimizer


def snapshot(model, optimizer):
    state = [model.state_dict(), gradients_of(model), optimizer.state_dict()]
    return copy.deepcopy([*state, torch.get_rng_state()])


def test_a_mismatch_lists_every_name_and_changes_nothing(tmp_path):
    file = tmp_path / "run.gw"
    same, wide, gone, typed = nn.Linear(2, 2), nn.Linear(2, 3), nn.PReLU(), nn.PReLU().double()
    saved = trained(same=same, wide=wide, gone=gone, typed=typed)
    gw.save_checkpoint(file, *saved, state={"old": torch.Generator(), "both": torch.Generator()})
    run = trained(same=nn.Linear(2, 2), wide=nn.Linear(2, 4), new=nn.PReLU(), typed=nn.PReLU())
    before = snapshot(*run)

    with pytest.raises(gw.GraphError) as raised:
        gw.load_checkpoint(file, *run, state={"young": torch.Generator(), "both": nn.ReLU()})

    assert str(raised.value).split("\n  ")[1:] == [
        "model: new.weight is missing from the file",
        "model: wide.weight has shape [3, 2] in the file, and [4, 2] here",
        "model: wide.bias has shape [3] in the file, and [4] here",
        "model: gone.weight is in the file, but not here",
        "model: typed.weight is torch.float64 in the file, torch.float32 here",
        "optimizer: group 0 has model.gone.weight in the file, but not here",
        "optimizer: group 0 has model.new.weight here, but not in the file",
        "state.young: missing from the file",
        "state.both: the file has a Generator, not a ReLU",
        "state.old: in the file, but not given",
    ]
    assert_bit_equal(snapshot(*run), before)


def test_other_mismatches(tmp_path):
    file = tmp_path / "run.gw"
    model, optimizer = trained(a=nn.PReLU(init=1), b=nn.PReLU(init=2))
    gw.save_checkpoint(file, model, optimizer)
    with pytest.raises(gw.GraphError, match="the file has a Adam, not a SGD"):
        gw.load_checkpoint(file, model, torch.optim.SGD(model.parameters()))
    with pytest.raises(gw.GraphError, match="another order"):
        gw.load_checkpoint(file, model, torch.optim.Adam([model.b.weight, model.a.weight]))
    with pytest.raises(gw.GraphError, match=r"a\.weight and b\.weight are tied here"):
        gw.load_checkpoint(file, nn.ModuleDict({"a": model.a, "b": model.a}))
    with pytest.raises(gw.GraphError, match="meta device"):
        gw.load_checkpoint(file, copy.deepcopy(model).to("meta"))
    with pytest.raises(TypeError, match=r"state\.epoch is a int.*extra="):
        gw.save_checkpoint(file, model, state={"epoch": 3})
    gw.save(model.state_dict(), file)
    with pytest.raises(gw.FormatError, match="not a checkpoint"):
        gw.load_checkpoint(file, model)


def test_state_that_is_left_in_the_file_is_mentioned(tmp_path):
    run = trained(a=nn.PReLU())
    gw.save_checkpoint(tmp_path / "run.gw", *run, state={"data": torch.Generator()})
    with pytest.warns(UserWarning, match=r"state\.data was not restored"):
        gw.load_checkpoint(tmp_path / "run.gw", *run)


def test_buffers_that_cannot_take_their_values(tmp_path):
    def make(buffer, persistent):
        model = nn.PReLU()
        model.register_buffer("table", buffer, persistent=persistent)
        return model

    file, expanded = tmp_path / "run.gw", torch.zeros(1).expand(3)
    gw.save_checkpoint(file, make(torch.ones(3), persistent=False))
    for buffer in (None, torch.zeros(2), expanded):
        with pytest.warns(UserWarning, match=r"model\.table was not restored"):
            gw.load_checkpoint(file, make(buffer, persistent=False))
    gw.save_checkpoint(file, make(torch.ones(3), persistent=True))
    with pytest.raises(gw.GraphError, match=r"nothing was changed:\s+model: table is expanded"):
        gw.load_checkpoint(file, make(expanded, persistent=True))


class Fussy(nn.PReLU):
    note = "old"

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, note):
        if note == "bad":
            raise ValueError("no such note")
        self.note = note


def test_an_object_that_refuses_its_state_undoes_the_others(tmp_path):
    def make(note, epochs):
        model, optimizer = trained(a=Fussy(init=epochs))
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, epochs)
        last = Fussy(init=epochs)
        model.a.note, last.note = str(epochs), note
        return (model, optimizer), {"scheduler": scheduler, "last": last}

    run, state = make("bad", 1)
    gw.save_checkpoint(tmp_path / "run.gw", *run, state=state)
    run, state = make("good", 2)
    before = snapshot(*run)
    with pytest.raises(gw.GraphError, match=r"state\.last refused .* no such note"):
        gw.load_checkpoint(tmp_path / "run.gw", *run, state=state)
    assert_bit_equal(snapshot(*run), before)
    assert (state["scheduler"].step_size, state["last"].weight.item()) == (2, 2)


def test_a_damaged_or_unsigned_file_changes_nothing(tmp_path):
    file = tmp_path / "run.gw"
    gw.save_checkpoint(file, *trained(a=nn.Linear(64, 64)), key=b"a secret key")
    run = trained(a=nn.Linear(64, 64))
    before = snapshot(*run)
    with pytest.raises(gw.FormatError, match="sign"):
        gw.load_checkpoint(file, *run, key=b"another key")
    data = bytearray(file.read_bytes())
    data[-20000] ^= 1
    file.write_bytes(data)
    with pytest.raises(gw.FormatError):
        gw.load_checkpoint(file, *run)
    assert_bit_equal(snapshot(*run), before)


def save_with_little_room(file, disposition):
    """The kernel stops the write at 1 MB: by an error, as a full disk does, or by a kill."""
    signal.signal(signal.SIGXFSZ, disposition)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
    gw.save_checkpoint(file, nn.Linear(1024, 1024), extra="new")


def test_a_full_disk_or_a_kill_leaves_the_previous_checkpoint(tmp_path):
    file = tmp_path / "run.gw"
    model = nn.Linear(1024, 1024)
    gw.save_checkpoint(file, model, extra="old")

    with pytest.raises(OSError, match="too large"):
        in_fresh_process(save_with_little_room, file, signal.SIG_IGN)
    assert os.listdir(tmp_path) == ["run.gw"]
    process = FORK_SERVER.Process(target=save_with_little_room, args=(file, signal.SIG_DFL))
    process.start()
    process.join(60)
    assert process.exitcode == -signal.SIGXFSZ

    restored = nn.Linear(1024, 1024)
    assert gw.load_checkpoint(file, restored) == "old"
    assert_bit_equal(restored.state_dict(), model.state_dict())
    assert len(os.listdir(tmp_path)) == 2
    gw.save_checkpoint(tmp_path / "later.gw", model)
    assert sorted(os.listdir(tmp_path)) == ["later.gw", "run.gw"]


def test_a_forgotten_optimizer_does_not_pass_for_a_resumed_run(tmp_path):
    file, (model, optimizer) = tmp_path / "run.gw", trained(layer=nn.Linear(2, 2))
    state = {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1)}
    gw.save_checkpoint(file, model, optimizer, state=state)
    with pytest.warns(UserWarning, match="not restored, since no optimizer was given"):
        gw.load_checkpoint(file, model, state=state)
    with warnings.catch_warnings(action="error"):
        gw.load_checkpoint(file, model)
        gw.load_checkpoint(file, model, state=state, only=["weights", "state"])
