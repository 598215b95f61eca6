"""`gradwire serve`: each stage in a process of its own, with no model code."""

import contextlib
import copy
import os
import re
import signal
import sys
import tempfile
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from torch import nn

import gradwire as gw
from gradwire._cli import main
from support.compare import assert_bit_equal
from support.links import in_thread, serving
from support.models import resnet18, small_network
from support.processes import FORK_SERVER

SGD = ["--optimizer", "sgd", "--lr", 0.1]
STATUSES = {signal.SIGTERM: 0, signal.SIGHUP: 0, signal.SIGINT: 130, signal.SIGKILL: -9}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])


class Server(NamedTuple):
    address: str
    process: BaseProcess
    stderr: str
    """What it had said by the time that it listened."""


def run_command(arguments, output, errors, on_hangup):
    signal.signal(signal.SIGHUP, on_hangup)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with open(output.fileno(), "w", closefd=False) as sys.stdout, open(errors, "w") as sys.stderr:
        sys.exit(main(arguments))


@contextlib.contextmanager
def served(source, *options, end=signal.SIGTERM, on_hangup=signal.SIG_DFL):
    """Runs `gradwire serve`, and stops it with the signal `end`."""
    lines, output = FORK_SERVER.Pipe(duplex=False)
    arguments = ["serve", str(source), "127.0.0.1:0", *map(str, options)]
    with lines, tempfile.NamedTemporaryFile("r") as errors:
        process = FORK_SERVER.Process(
            target=run_command, args=(arguments, output, errors.name, on_hangup)
        )
        process.start()
        output.close()
        try:
            assert lines.poll(60)
            with open(lines.fileno(), closefd=False) as text:
                line = text.readline()
            assert line.startswith(f"serving {source} at "), errors.read()
            yield Server(line.split()[-1], process, errors.read())
            os.kill(process.pid, end)
            process.join(60)
            assert process.exitcode == STATUSES[end], errors.read()
        finally:
            process.kill()
            process.join()


def make_batches(count):
    return [(torch.randn(5, 4), torch.randint(3, (5,))) for _ in range(count)]


def train(model, batches, optimizer):
    for images, labels in batches:
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()


def train_at(server, batches):
    """A server's own optimizer steps in place of this one, which is like that of `SGD`."""
    with gw.Remote(server.address) as remote:
        train(remote.train(), batches, sgd(remote))


def sgd(model, **settings):
    return torch.optim.SGD(model.parameters(), **{"lr": 0.1} | settings)


def staged(model, file="stage.gw"):
    gw.save(gw.stage(model, torch.randn(3, 4)), file)
    return model


def plain_network():
    """It draws nothing, so a server that starts again goes on as one process would."""
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))


def assert_holds(file, model):
    assert_bit_equal(gw.load(file).state_dict(), model.state_dict())


def files_here():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


def pretrained_resnet():
    import safetensors.torch
    from huggingface_hub import hf_hub_download

    model = resnet18()
    weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    model.load_state_dict(safetensors.torch.load_file(weights))
    return model, 224


def narrow_resnet():
    return resnet18(classes=10, width=4), 64


@pytest.mark.parametrize(
    "make", [narrow_resnet, pytest.param(pretrained_resnet, marks=pytest.mark.pretrained)]
)
def test_a_resnet_on_three_servers_predicts_trains_and_merges(make, tmp_path):
    model, side = make()
    original = copy.deepcopy(model)
    stages = gw.split(model, (torch.randn(1, 3, side, side),), after=["layer1", "layer3.0.bn1"])
    files = [tmp_path / f"{number}.gw" for number in range(3)]
    batches = [(torch.randn(size, 3, side, side), torch.randint(10, (size,))) for size in (4, 1, 3)]

    with contextlib.ExitStack() as servers:
        following = []
        for stage, file in reversed(list(zip(stages, files, strict=True))):
            gw.save(stage, file)
            training = ["--optimizer", "sgd", "--lr", 0.01, "--momentum", 0.9, "--save", file]
            address = servers.enter_context(served(file, *training, *following)).address
            following = ["--next", address]
        remote = servers.enter_context(gw.Remote(address))
        with torch.no_grad():
            for images, _ in batches:
                assert_bit_equal(remote.eval()(images), model.eval()(images))
        train(remote.train(), batches, sgd(remote))

    train(model.train(), batches, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9))
    assert not torch.equal(original.conv1.weight, model.conv1.weight)
    original.load_state_dict(gw.merge(gw.load(file) for file in files))
    assert_bit_equal(original.state_dict(), model.state_dict())


def test_a_killed_server_resumes_from_its_checkpoint():
    model, batches = staged(small_network()), make_batches(5)
    options = ["--optimizer", "adam", "--seed", 3, "--freeze", "0.*", "--save-every", 2]
    options += ["--save", "trained.gw", "--checkpoint", "run.gw"]

    with served("stage.gw", *options, end=signal.SIGKILL) as server:
        train_at(server, batches[:3])
    assert not torch.equal(gw.load("trained.gw").state_dict()["4.bias"], model[4].bias)
    with served("stage.gw", *options) as server:
        assert gw.Remote(server.address).state_dict()["server_steps"].tolist() == [2]
        train_at(server, batches[2:])

    model[0].requires_grad_(False)
    torch.manual_seed(3)
    train(model, batches, torch.optim.Adam(model[1:].parameters()))
    assert_holds("trained.gw", model)


def test_a_manual_server_steps_only_when_it_is_told_to():
    model, batches = staged(plain_network()), make_batches(2)
    options = [*SGD, "--step", "manual", "--save", "out.gw"]
    with served("stage.gw", *options) as server, gw.Remote(server.address) as remote:
        for each, step in (remote, remote.step), (model, sgd(model).step):
            for images, labels in batches:
                nn.functional.cross_entropy(each(images), labels).backward()
            step()
    assert_holds("out.gw", model)


def test_clients_per_step_makes_one_step_on_the_mean():
    model, batches = staged(nn.Linear(4, 3)), make_batches(2)
    with served("stage.gw", *SGD, "--clients-per-step", 2, "--save", "out.gw") as server:
        for job in [in_thread(train_at, server, [batch]) for batch in batches]:
            job.result(60)
    train(model, [[torch.cat(each) for each in zip(*batches, strict=True)]], sgd(model))
    torch.testing.assert_close(gw.load("out.gw").state_dict(), model.state_dict())


def test_the_clients_optimizer_trains_a_trainable_server():
    front, back, batches = nn.Linear(4, 4), staged(small_network()), make_batches(3)
    whole = nn.Sequential(copy.deepcopy(front), back)
    options = ["--trainable", "--seed", 3, "--freeze", "0.bias", "--save", "out.gw"]
    with served("stage.gw", *options) as server, gw.Remote(server.address) as remote:
        split = nn.Sequential(front, remote)
        train(split, batches, torch.optim.AdamW(split.parameters()))
        back[0].bias.requires_grad_(False)
        torch.manual_seed(3)
        train(whole, batches, torch.optim.AdamW(whole.parameters()))
        assert_bit_equal(copy.deepcopy(split.state_dict()), whole.state_dict())
    assert_holds("out.gw", back)


def test_a_chain_of_trainable_servers_is_clipped_and_trained_as_one_model():
    middle, last = staged(nn.Linear(4, 4), "middle.gw"), staged(plain_network(), "last.gw")
    batches = make_batches(3)

    def train_clipped(model):
        optimizer = torch.optim.Adam(model.parameters())
        optimizer.register_step_pre_hook(lambda *_: clip(model))
        train(model, batches, optimizer)

    def clip(model):
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.01) > 0.01

    with (
        served("last.gw", "--trainable", "--save", "last.gw") as below,
        served("middle.gw", "--trainable", "--save", "middle.gw", "--next", below.address) as above,
        gw.Remote(above.address) as remote,
    ):
        train_clipped(remote)
    train_clipped(nn.Sequential(middle, last))
    assert_holds("middle.gw", middle)
    assert_holds("last.gw", last)


def test_a_trainable_server_saves_as_it_goes():
    model, batches = staged(plain_network()), make_batches(3)
    options = ["--trainable", "--save", "out.gw", "--save-every", 2]
    with served("stage.gw", *options, end=signal.SIGKILL) as server:
        train_at(server, batches)
    train(model, batches[:2], sgd(model))
    assert_holds("out.gw", model)


# Factories and modes.

FACTORIES = """
from torch import nn

def make():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))

def broken():
    raise KeyError("the factory's own")
"""


def write_package():
    Path("project").mkdir()
    Path("project/__init__.py").touch()
    Path("project/models.py").write_text(FACTORIES)


def test_a_factory_in_the_working_folder_is_served_saved_and_resumed():
    write_package()
    batches = make_batches(4)
    command = ["project.models:make", *SGD, "--seed", 5, "--save", "out.gw"]
    torch.manual_seed(5)
    model = plain_network()
    for some in batches[:2], batches[2:]:
        with served(*command) as server:
            train_at(server, some)
        train(model, some, sgd(model))
        assert_bit_equal(gw.load("out.gw"), model.state_dict())


def test_the_error_of_a_factory_keeps_its_traceback():
    Path("failing_factories.py").write_text(FACTORIES)
    try:
        with pytest.raises(KeyError, match="the factory's own"):
            main(["serve", "failing_factories:broken", "127.0.0.1:0"])
    finally:
        sys.modules.pop("failing_factories", None)


def test_a_file_with_a_colon_in_its_name_is_no_factory():
    model, x = staged(nn.Linear(4, 3), "run:final"), torch.randn(2, 4)
    with served("run:final") as server, gw.Remote(server.address) as remote:
        assert_bit_equal(remote(x), model(x))


@pytest.mark.parametrize("is_chain", [False, True])
def test_keep_eval_pins_a_layer_of_a_factorys_module(is_chain):
    write_package()
    batches = make_batches(3)
    options = ["--trainable", "--seed", 5, "--keep-eval", "1", "--save", "out.gw"]
    with contextlib.ExitStack() as servers:
        if is_chain:
            options += ["--next", servers.enter_context(serving(nn.Identity()))]
        train_at(servers.enter_context(served("project.models:make", *options)), batches)
    torch.manual_seed(5)
    model = plain_network()
    model[1].eval()
    train(model, batches, sgd(model))
    assert_bit_equal(gw.load("out.gw"), model.state_dict())


def test_keep_eval_pins_a_layer_of_a_stage_that_was_made_so():
    model, batches = plain_network(), make_batches(3)
    model[1].eval()
    staged(model)
    with served("stage.gw", *SGD, "--keep-eval", "1", "--save", "out.gw") as server:
        train_at(server, batches)
    train(model, batches, sgd(model))
    assert_holds("out.gw", model)
    assert [each.training for each in gw.load("out.gw").children()] == [
        each.training for each in gw.load("stage.gw").children()
    ]


def test_keep_eval_is_refused_where_a_stage_has_no_program_for_the_mix(capsys):
    staged(small_network())
    assert main(["serve", "stage.gw", "127.0.0.1:0", "--keep-eval", "1"]) == 1
    assert "mix of" in capsys.readouterr().err


@pytest.mark.parametrize("end", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("training", [False, True])
def test_what_is_saved_has_the_modes_and_flags_that_it_came_with(training, end):
    """A killed server has last written in the middle of its run, in the client's mode."""
    model, batches = staged(plain_network().train(training)), make_batches(2)
    options = [*SGD, "--freeze", "0.*", "--save", "out.gw", "--save-every", 1]
    with served("stage.gw", *options, end=end) as server, gw.Remote(server.address) as remote:
        train(remote.train(not training), batches, sgd(remote))
    model[0].requires_grad_(False)
    train(model.train(not training), batches, sgd(model))
    assert_holds("out.gw", model)
    saved = gw.load("out.gw")
    assert {layer.training for layer in saved.modules()} == {training}
    assert all(parameter.requires_grad for parameter in saved.parameters())


# Stopping, and starting again.


@pytest.mark.parametrize("trainer", [SGD, ["--trainable"]], ids=["optimizer", "trainable"])
@pytest.mark.parametrize(
    ("files", "note"),
    [
        ("--save out.gw", "resuming from the weights in out.gw"),
        ("--checkpoint run.gw", "resuming from run.gw"),
        ("--save out.gw --checkpoint run.gw", "resuming from run.gw"),
    ],
)
def test_the_same_command_again_goes_on_and_says_so(trainer, files, note):
    model, batches = staged(plain_network()), make_batches(4)
    notes = []
    for some in batches[:2], [], batches[2:]:
        with served("stage.gw", *trainer, *files.split()) as server:
            notes.append(server.stderr)
            train_at(server, some)
        train(model, some, sgd(model))
        if "--save" in files:
            assert_holds("out.gw", model)
        if "--checkpoint" in files:
            restored = plain_network()
            gw.load_checkpoint("run.gw", restored)
            assert_bit_equal(restored.state_dict(), model.state_dict())
    assert notes == ["", *[f"gradwire serve: {note}\n"] * 2]


def test_a_checkpoint_that_is_yet_to_be_written_leaves_the_saved_weights_to_resume_from():
    staged(plain_network())
    trained = staged(plain_network(), "out.gw")
    with served("stage.gw", *SGD, "--save", "out.gw", "--checkpoint", "run.gw") as server:
        assert "resuming from the weights in out.gw" in server.stderr
    assert_holds("out.gw", trained)


def test_a_checkpoint_beats_older_saved_weights():
    staged(plain_network())
    staged(plain_network(), "out.gw")
    os.utime("out.gw", (0, 0))
    gw.save_checkpoint("run.gw", trained := plain_network())
    with served("stage.gw", "--trainable", "--save", "out.gw", "--checkpoint", "run.gw") as server:
        assert "resuming from run.gw" in server.stderr
    assert_holds("out.gw", trained)


def test_newer_saved_weights_that_differ_from_the_checkpoint_are_refused(capsys):
    staged(plain_network())
    gw.save_checkpoint("run.gw", plain_network())
    os.utime("run.gw", (0, 0))
    staged(plain_network(), "out.gw")
    before = files_here()
    command = "serve stage.gw 127.0.0.1:0 --trainable --save out.gw --checkpoint run.gw"
    assert main(command.split()) == 1
    assert "out.gw is newer than run.gw" in capsys.readouterr().err
    assert files_here() == before


@pytest.mark.parametrize("flag", ["--save", "--checkpoint"])
@pytest.mark.parametrize(
    "write",
    [
        lambda file: Path(file).write_text("notes"),
        lambda file: gw.save(torch.ones(1), file),
        lambda file: gw.save({"weight": torch.ones(1)}, file),
        lambda file: staged(nn.Linear(4, 5), file),
        lambda file: gw.save_checkpoint(file, nn.Linear(4, 5)),
    ],
    ids=["text", "tensor", "state dict", "stage", "checkpoint"],
)
def test_an_unrelated_file_is_refused_and_left_as_it_is(flag, write, capsys):
    staged(nn.Linear(4, 3))
    write("other.gw")
    before = files_here()
    assert main(["serve", "stage.gw", "127.0.0.1:0", "--optimizer", "sgd", flag, "other.gw"]) == 1
    assert re.fullmatch(r"gradwire serve: other\.gw [^\\]*\n", capsys.readouterr().err)
    assert files_here() == before


def test_a_server_that_only_predicts_leaves_the_checkpoint_as_it_is():
    staged(plain_network().eval())
    trained, batches = plain_network(), make_batches(2)
    train(trained, batches, optimizer := sgd(trained, momentum=0.9))
    gw.save_checkpoint("run.gw", trained, optimizer)
    before, x = files_here(), batches[0][0]
    with served("stage.gw", "--checkpoint", "run.gw") as server:
        assert_bit_equal(gw.Remote(server.address)(x), trained.eval()(x))
    assert files_here() == before


@pytest.mark.parametrize("end", [signal.SIGHUP, signal.SIGINT])
def test_a_hangup_or_an_interrupt_saves(end):
    model, batches = staged(plain_network()), make_batches(2)
    with served("stage.gw", *SGD, "--save", "out.gw", end=end) as server:
        train_at(server, batches)
    train(model, batches, sgd(model))
    assert_holds("out.gw", model)


def test_under_nohup_a_hangup_stops_nothing():
    model, batches = staged(plain_network()), make_batches(2)
    with served("stage.gw", *SGD, "--save", "out.gw", on_hangup=signal.SIG_IGN) as server:
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        assert int(re.search(r"SigIgn:\s*(\w+)", status)[1], 16) >> (signal.SIGHUP - 1) & 1
        os.kill(server.process.pid, signal.SIGHUP)
        train_at(server, batches)
    train(model, batches, sgd(model))
    assert_holds("out.gw", model)


def test_a_flag_that_is_given_beats_the_checkpoint_and_the_rest_is_resumed():
    model, batches = staged(plain_network()), make_batches(4)
    command = ["stage.gw", "--optimizer", "sgd", "--save", "out.gw", "--checkpoint", "run.gw"]
    with served(*command, "--lr", 0.1, "--momentum", 0.9, "--weight-decay", 0.5) as server:
        train_at(server, batches[:2])
    with served(*command, "--lr", 0.02, "--weight-decay", 0) as server:
        train_at(server, batches[2:])

    train(model, batches[:2], optimizer := sgd(model, momentum=0.9, weight_decay=0.5))
    optimizer.param_groups[0].update(lr=0.02, weight_decay=0)
    train(model, batches[2:], optimizer)
    assert_holds("out.gw", model)


@pytest.mark.parametrize(("again", "is_new"), [([], False), (["--seed", 4], True)])
def test_only_another_seed_replaces_the_checkpoints_random_state(again, is_new):
    model, batches = staged(small_network()), make_batches(4)
    command = ["stage.gw", *SGD, "--save", "out.gw", "--checkpoint", "run.gw"]
    for seed, some in (["--seed", 3], batches[:2]), (again, batches[2:]):
        with served(*command, *seed) as server:
            train_at(server, some)

    torch.manual_seed(3)
    train(model, batches[:2], sgd(model))
    if is_new:
        torch.manual_seed(4)
    train(model, batches[2:], sgd(model))
    assert_holds("out.gw", model)


def test_another_optimizer_starts_afresh_from_the_checkpoints_weights_and_count():
    model, batches = staged(plain_network()), make_batches(4)
    files = ["--save", "out.gw", "--checkpoint", "run.gw"]
    with served("stage.gw", *SGD, *files) as server:
        train_at(server, batches[:2])
    with served("stage.gw", "--optimizer", "adam", *files) as server:
        assert "starts afresh" in server.stderr
        train_at(server, batches[2:])
        assert gw.Remote(server.address).state_dict()["server_steps"].tolist() == [4]
    train(model, batches[:2], sgd(model))
    train(model, batches[2:], torch.optim.Adam(model.parameters()))
    assert_holds("out.gw", model)


# What is refused.


def test_a_server_without_an_optimizer_returns_gradients_and_survives_bad_input():
    model = staged(small_network().eval())
    x = torch.randn(5, 4, requires_grad=True)
    with served("stage.gw") as server, gw.Remote(server.address) as remote:
        with pytest.raises(gw.Error, match=r"expected shape .* got \[5, 3\]"):
            remote(x[:, :3])
        assert_bit_equal(*(torch.autograd.grad(each(x).sum(), x) for each in (remote, model)))


@pytest.fixture(scope="module")
def tied_stage():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    with pytest.warns(UserWarning, match="tied across a cut"):
        return gw.split(model, torch.randn(3, 4), after=["0"])[0]


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("trainer", ["trainable", "auto", "manual"])
def test_serve_refuses_to_train_a_weight_that_is_tied_across_a_cut(tied_stage, trainer, is_wrapped):
    module = nn.Sequential(tied_stage) if is_wrapped else tied_stage
    options = {"optimizer": sgd(module), "step": trainer}
    with (
        pytest.raises(gw.GraphError, match=r"0\.weight is tied to a weight of another stage"),
        serving(module, **{"trainable": True} if trainer == "trainable" else options),
    ):
        pass


@pytest.mark.parametrize("trainer", [SGD, ["--trainable"]], ids=["optimizer", "trainable"])
def test_the_rest_of_a_stage_trains_once_its_tied_weight_is_frozen(tied_stage, trainer):
    gw.save(tied_stage, "stage.gw")
    model, batches = nn.Sequential(nn.Linear(4, 4)), make_batches(2)
    model.load_state_dict(tied_stage.state_dict())
    with served("stage.gw", *trainer, "--freeze", "0.weight", "--save", "out.gw") as server:
        train_at(server, batches)
    model[0].weight.requires_grad_(False)
    train(model, batches, sgd(model))
    assert_holds("out.gw", model)


def test_a_client_cannot_thaw_a_tied_weight(tied_stage):
    gw.save(tied_stage, "stage.gw")
    with (
        served("stage.gw", "--trainable", "--freeze", "0.weight") as server,
        gw.Remote(server.address) as remote,
        pytest.raises(gw.GraphError, match=r"0\.weight is tied"),
    ):
        train(remote.requires_grad_(True), make_batches(1), sgd(remote))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.gw", "No such file"),
        ("tensor.gw", "holds a Tensor, not a stage"),
        ("stage.gw --freeze nothing", "matches no parameter"),
        ("stage.gw --optimizer sgd --save out.gw", "0.weight is tied .* --freeze 0.weight"),
        ("stage.gw --trainable --save out.gw", "0.weight is tied .* --freeze 0.weight"),
        ("stage.gw --optimizer sgd --save out.gw --freeze *", "none to train"),
        ("stage.gw --save absent/out.gw", "No such file"),
        ("stage.gw no-port --save out.gw", "no-port"),
        ("stage.gw --device nonsense", "nonsense"),
        ("stage.gw --save .", "is a folder"),
        ("stage.gw --keep-eval nothing --save out.gw", "'nothing' matches no layer"),
        ("absent_package.models:make --save out.gw", "cannot be imported: No module named"),
        ("torch.nn:Absent --save out.gw", "cannot be imported: .*Absent"),
        ("collections:OrderedDict --save out.gw", "OrderedDict, not an nn.Module"),
        ("math:pi --save out.gw", "gives a float, not an nn.Module"),
    ],
)
def test_bad_files_and_options(arguments, message, tied_stage, tmp_path, capsys):
    gw.save(tied_stage, "stage.gw")
    gw.save(torch.ones(1), "tensor.gw")
    assert main(["serve", *arguments.split()]) == 1
    assert re.search(message, capsys.readouterr().err)
    assert not (tmp_path / "out.gw").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--lr 0.1", "--lr needs --optimizer"),
        ("--optimizer sgd", "or the training would be lost"),
        ("--optimizer adam --momentum 0.9 --save out.gw", "is for --optimizer sgd"),
        ("--optimizer adam --save-every 0 --save out.gw", "--save-every cannot be 0"),
        ("--checkpoint stage.gw", "a file of its own"),
        ("--save out.gw --checkpoint out.gw", "a file of its own"),
        ("--trainable --optimizer sgd --save out.gw", "not allowed with argument --trainable"),
        ("--trainable --lr 0.1", "--lr needs --optimizer"),
        ("--trainable --clients-per-step 2", "--clients-per-step needs --optimizer"),
        ("--optimizer sgd --clients-per-step 0 --save out.gw", "--clients-per-step cannot be 0"),
        ("--trainable --step manual", "is for --optimizer"),
        ("--trainable --save-every 2", "and a file to write"),
    ],
)
def test_wrong_usage(options, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["serve", "stage.gw", *options.split()])
    assert message in capsys.readouterr().err
