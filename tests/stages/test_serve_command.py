"""`gradwire serve`: each stage in a process of its own, with no model code."""

import contextlib
import copy
import re
import sys

import pytest
import torch
from torch import nn

import gradwire as gw
from gradwire.cli import main
from support.compare import assert_bit_equal
from support.models import resnet18, small_network
from support.processes import FORK_SERVER


def run_command(arguments, output):
    with open(output.fileno(), "w", closefd=False) as sys.stdout:
        sys.exit(main(arguments))


@contextlib.contextmanager
def served(file, *options):
    """Yields the address and the process of `gradwire serve`, and stops it with SIGTERM."""
    lines, output = FORK_SERVER.Pipe(duplex=False)
    arguments = ["serve", str(file), "127.0.0.1:0", *map(str, options)]
    process = FORK_SERVER.Process(target=run_command, args=(arguments, output))
    process.start()
    output.close()
    try:
        assert lines.poll(60)
        with open(lines.fileno(), closefd=False) as text:
            yield text.readline().split()[-1], process
        process.terminate()
        process.join(60)
        assert process.exitcode in (0, -9)
    finally:
        process.kill()
        process.join()


def train(model, batches, optimizer=None):
    for images, labels in batches:
        nn.functional.cross_entropy(model(images), labels).backward()
        if optimizer is not None:
            optimizer.step()
            optimizer.zero_grad()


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
            address, _ = servers.enter_context(served(file, *training, *following))
            following = ["--next", address]
        remote = gw.Remote(address)
        with torch.no_grad():
            for images, _ in batches:
                assert_bit_equal(remote.eval()(images), model.eval()(images))
        train(remote.train(), batches)

    train(model.train(), batches, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9))
    assert not torch.equal(original.conv1.weight, model.conv1.weight)
    original.load_state_dict(gw.merge(gw.load(file) for file in files))
    assert_bit_equal(original.state_dict(), model.state_dict())


def test_a_killed_server_resumes_from_its_checkpoint(tmp_path):
    model = small_network()
    gw.save(gw.stage(model, torch.randn(3, 4)), tmp_path / "stage.gw")
    batches = [(torch.randn(5, 4), torch.randint(3, (5,))) for _ in range(5)]
    options = ["--optimizer", "adam", "--seed", 3, "--freeze", "0.*", "--save-every", 2]
    options += ["--save", tmp_path / "trained.gw", "--checkpoint", tmp_path / "run.gw"]

    with served(tmp_path / "stage.gw", *options) as (address, process):
        train(gw.Remote(address), batches[:3])
        process.kill()
    assert not torch.equal(gw.load(tmp_path / "trained.gw").state_dict()["4.bias"], model[4].bias)
    with served(tmp_path / "stage.gw", *options) as (address, _):
        train(gw.Remote(address), batches[2:])

    model[0].requires_grad_(False)
    torch.manual_seed(3)
    train(model, batches, torch.optim.Adam(model[1:].parameters()))
    assert_bit_equal(gw.load(tmp_path / "trained.gw").state_dict(), model.state_dict())


def test_a_server_without_an_optimizer_returns_gradients_and_survives_bad_input(tmp_path):
    model = small_network().eval()
    gw.save(gw.stage(model, torch.randn(3, 4)), tmp_path / "stage.gw")
    x = torch.randn(5, 4, requires_grad=True)
    with served(tmp_path / "stage.gw") as (address, _):
        remote = gw.Remote(address).eval()
        with pytest.raises(gw.Error, match=r"expected shape .* got \[5, 3\]"):
            remote(x[:, :3])
        assert_bit_equal(*(torch.autograd.grad(each(x).sum(), x) for each in (remote, model)))


@pytest.fixture(scope="module")
def tied_stage():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    with pytest.warns(UserWarning, match="tied across a cut"):
        return gw.split(model, torch.randn(3, 4), after=["0"])[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.gw", "No such file"),
        ("tensor.gw", "holds a Tensor, not a stage"),
        ("stage.gw --freeze nothing", "matches no parameter"),
        ("stage.gw --optimizer sgd --save out.gw", "0.weight is tied .* --freeze 0.weight"),
        ("stage.gw --optimizer sgd --save out.gw --freeze *", "none to train"),
        ("stage.gw --save absent/out.gw", "No such file"),
        ("stage.gw no-port --save out.gw", "no-port"),
        ("stage.gw --device nonsense", "nonsense"),
    ],
)
def test_bad_files_and_options(arguments, message, tied_stage, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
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
    ],
)
def test_wrong_usage(options, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["serve", "stage.gw", *options.split()])
    assert message in capsys.readouterr().err
