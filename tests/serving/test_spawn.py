"""`spawn`. Each child that gets as far as importing torch takes seconds, so tests share them."""

import copy
import gc
import io
import os
import re
import signal
import site
import subprocess
import sys
import venv
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

import gradwire as gw
from support.compare import assert_bit_equal
from support.links import PATIENCE, eventually, sgd, train_step
from support.processes import run_python

FACTORIES = """
import atexit, collections, ctypes, importlib.util, os, pathlib, subprocess, sys, threading, time
import torch

Pair = collections.namedtuple("Pair", "left right")

def linear(state, farewell):
    atexit.register(farewell.touch)
    module = torch.nn.Linear(3, 2)
    module.load_state_dict(state)
    return module

def network():
    torch.manual_seed(1)
    layers = torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 2)
    layers[0].requires_grad_(False)
    return torch.nn.Sequential(*layers)

def optimizer(module):
    return torch.optim.SGD(module.parameters(), lr=0.5)

def interpreter():
    print("output of the child's own")
    return lambda code, x=None: eval(code)

def failing():
    threading.Thread(target=time.sleep, args=(1000,)).start()
    raise ValueError("no such reward model")
"""
# If a death were noticed only by the link's timeout, the test's own would end it first.
NEVER = 10_000


@pytest.fixture(autouse=True)
def factories(tmp_path, monkeypatch):
    (tmp_path / "factories.py").write_text(FACTORIES)
    monkeypatch.chdir(tmp_path)


def make_environment(folder, *, borrows=True, modules=None):
    """Its own `modules` hide those that it borrows from this environment."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    for name, text in (modules or {}).items():
        (packages / f"{name}.py").write_text(text)
    if borrows:
        folders = [str(Path(gw.__file__).parents[1]), *site.getsitepackages()]
        (packages / "borrowed.pth").write_text("\n".join(folders))
    return folder


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    "options",
    [
        {"trainable": True},
        pytest.param({"optimizer": "factories:optimizer"}, marks=pytest.mark.slow),
    ],
)
def test_it_trains_as_one_process_does_and_ends_in_good_order(tmp_path, options):
    front, back, x = nn.Linear(4, 3), nn.Linear(3, 2), torch.randn(5, 4)
    before = psutil.Process().children()
    args = back.state_dict(), tmp_path / "farewell"
    with gw.spawn("factories:linear", args=args, **options) as remote:
        models = nn.Sequential(copy.deepcopy(front), remote), nn.Sequential(front, back)
        for model in models:
            optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
            for _ in range(3):
                train_step(optimizer, model(x).tanh().mean())
        assert_bit_equal(*(model(x) for model in models))
        folder = Path(remote._server.target.host).parent
    assert psutil.Process().children() == before
    assert ((tmp_path / "farewell").exists(), folder.exists()) == (True, False)
    with pytest.raises(gw.LinkError, match="factories:linear has been closed"):
        remote(x)


def test_a_state_dict_outlives_the_child():
    with gw.spawn("torch.nn:Linear", args=(300, 300), trainable=True) as remote:
        state = remote.state_dict()
        train_step(sgd(remote), remote(torch.ones(300)).sum())
        expected = {name: each.detach().cpu() for name, each in remote.named_parameters()}
    with pytest.raises(gw.LinkError, match="has been closed"):
        remote(torch.ones(300))
    local = nn.Linear(300, 300)
    local.load_state_dict(state)
    assert_bit_equal(dict(local.state_dict()), expected)
    assert_bit_equal(dict(gw.loads(gw.dumps(state))), expected)
    file = io.BytesIO()
    torch.save(state, file)
    assert_bit_equal(dict(torch.load(io.BytesIO(file.getvalue()))), expected)


@pytest.mark.parametrize("step", ["auto", pytest.param("manual", marks=pytest.mark.slow)])
def test_the_state_dict_has_the_weights_that_the_child_s_optimizer_has_trained(tmp_path, step):
    def train(model):
        model.zero_grad()
        model(x).tanh().mean().backward()
        optimizers[model].step()
        if model is remote and step == "manual":
            remote.step()

    names, x = {}, torch.randn(5, 3)
    exec(FACTORIES, names)
    whole = names["network"]()
    with gw.spawn("factories:network", optimizer="factories:optimizer", step=step) as remote:
        optimizers = {model: names["optimizer"](model) for model in (whole, remote)}
        train(whole)
        train(remote)
        saved = remote.state_dict()
        assert_bit_equal(saved, whole.state_dict())
        gw.save_checkpoint(tmp_path / "run.gw", remote, optimizers[remote])

        train(remote)
        remote.load_state_dict(saved)
        assert_bit_equal(remote.state_dict(), whole.state_dict())
        with pytest.raises(RuntimeError, match=r'Missing key.*"2\.bias"'):
            remote.load_state_dict({key: x for key, x in saved.items() if key != "2.bias"})
        train(remote)

        # The child's optimizer cannot be taken back, so the run cannot go on from there.
        gw.load_checkpoint(tmp_path / "run.gw", remote, optimizers[remote])
        assert_bit_equal(remote.state_dict(), whole.state_dict())
        with pytest.raises(gw.GraphError, match=r"from step [01],.*is at step 3"):
            train(remote)


def test_another_environment_has_its_own_libraries_and_ends_with_the_last_copy(
    tmp_path, monkeypatch
):
    (own := tmp_path / "own").mkdir()
    for path in own / "simulator.py", own / "only_here.py", tmp_path / "simulator.py":
        path.write_text("VERSION = 2")
    monkeypatch.setenv("PYTHONPATH", str(own))
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{site.getsitepackages()[0]}/lib:/opt/lib")
    monkeypatch.syspath_prepend(own)
    other = make_environment(tmp_path / "other", modules={"simulator": "VERSION = 1"})
    remote = gw.spawn("factories:interpreter", python=other / "bin" / "python")
    assert remote("sys.prefix") == str(other)
    assert remote("__import__('simulator').VERSION") == 1
    assert remote("importlib.util.find_spec('only_here')") is None
    assert remote("os.environ['LD_LIBRARY_PATH']") == "/opt/lib"
    remote("x.square()", x := torch.randn(3, requires_grad=True)).sum().backward()
    assert torch.equal(x.grad, 2 * x)

    pid, copied = remote("os.getpid()"), copy.deepcopy(remote)
    del remote
    gc.collect()
    assert copied("os.getpid()") == pid
    del copied
    eventually(lambda: gc.collect() >= 0 and has_ended(pid))


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("print('disk full', file=sys.stderr) or os._exit(3)", "status 3.*disk full"),
        pytest.param("ctypes.string_at(0)", "Segmentation.*factories.py", marks=pytest.mark.slow),
        pytest.param("os.kill(os.getpid(), 9)", "signal 9", marks=pytest.mark.slow),
        pytest.param("os.kill(os.getppid(), 9) or time.sleep(99)", "9", marks=pytest.mark.slow),
    ],
)
def test_its_death_reaches_the_caller_and_takes_what_it_started(code, message):
    with gw.spawn("factories:interpreter", timeout=NEVER) as remote:
        helper = remote("os.fork() or time.sleep(1000)")
        x = torch.ones(2, requires_grad=True)
        y = remote("x * 2", x)
        for use in (lambda: remote(code), lambda: remote("1"), y.sum().backward):
            with pytest.raises(gw.LinkError, match=f"(?s)factories:interpreter.*{message}"):
                use()
        assert x.grad is None
        eventually(lambda: has_ended(helper))


@pytest.mark.parametrize(
    ("factory", "options", "message"),
    [
        ("factories:failing", {}, "in failing.*ValueError: no such reward model"),
        pytest.param("absent:make", {}, "No module named 'absent'", marks=pytest.mark.slow),
        pytest.param("factories:interpreter", {"step": "x"}, "step must", marks=pytest.mark.slow),
        pytest.param("again:make", {}, "spawns it again", marks=pytest.mark.slow),
    ],
)
def test_an_error_at_the_start_reaches_the_caller(tmp_path, factory, options, message):
    (tmp_path / "again.py").write_text("import gradwire\ngradwire.spawn('again:make')")
    before = psutil.Process().children()
    with pytest.raises(gw.LinkError, match=f"(?s){factory} did not start.*{message}"):
        gw.spawn(factory, timeout=NEVER, **options)
    assert psutil.Process().children() == before


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ({}, "lacks torch and gradwire"),
        ({"torch": ""}, "lacks gradwire"),
        ({"gradwire": ""}, "lacks torch,"),
        ({"torch": "", "gradwire": ""}, "has another release of gradwire"),
    ],
)
def test_an_environment_that_lacks_something_is_named(tmp_path, modules, message):
    other = make_environment(tmp_path / "other", borrows=False, modules=modules)
    with pytest.raises(gw.LinkError, match=re.escape(f"{other}/bin/python {message}")):
        gw.spawn("factories:interpreter", python=other)


@pytest.mark.parametrize(
    ("factory", "options", "kind", "message"),
    [
        (sgd, {}, TypeError, "takes a name"),
        ("factories", {}, ValueError, "package.module:function"),
        ("__main__:make", {}, ValueError, "another process can import"),
        ("a:b", {"args": "text"}, TypeError, "tuple or a list"),
        ("a:b", {"args": [object()]}, gw.GraphError, "object"),
        ("a:b", {"args": [torch.ones(1, requires_grad=True) * 2]}, gw.GraphError, "history"),
        ("a:b", {"optimizer": object()}, TypeError, "optimizer= takes a name"),
        ("a:b", {"stop": None, "colour": 1}, TypeError, "does not take colour, stop"),
        ("a:b", {"timeout": -1}, ValueError, "timeout"),
        ("a:b", {"python": "/no/such/python"}, gw.LinkError, "cannot be run"),
        ("a:b", {"python": "false"}, gw.LinkError, "exited with status 1"),
    ],
)
def test_wrong_arguments(factory, options, kind, message):
    with pytest.raises(kind, match=message):
        gw.spawn(factory, **options)


@pytest.mark.slow
def test_allowed_classes_and_limits_reach_the_child(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    from factories import Pair

    options = {"allow": [Pair], "limits": gw.Limits(message_bytes=1 << 16), "map_location": "cpu"}
    with gw.spawn("factories:interpreter", **options) as remote:
        assert remote("Pair(x.right, x.left)", Pair(1, 2)).left == 2
        with pytest.raises(gw.LimitError):
            remote("1", torch.randn(1 << 16))


CALLER = """
import os, sys, threading, time
import gradwire as gw

remote = gw.spawn("factories:interpreter")
pid = remote("os.getpid()")
if (forked := os.fork()) == 0:
    time.sleep(1000)
# From here on, the child never lets go of the GIL.
threading.Thread(target=remote, args=["print('busy') or ctypes.PyDLL(None).pause()"]).start()
open("facts", "w").write(f"{pid} {forked} {remote._server.target.host}")
print("noted", flush=True)
"""


@pytest.mark.slow
def test_it_ends_when_its_caller_is_killed(tmp_path):
    with subprocess.Popen([sys.executable, "-c", CALLER], stdout=subprocess.PIPE) as caller:
        try:
            heard = b""
            while not (b"busy" in heard and b"noted" in heard):
                line = caller.stdout.readline()
                assert line
                heard += line
        finally:
            caller.kill()
        pid, forked, path = (tmp_path / "facts").read_text().split()
        try:
            eventually(lambda: has_ended(int(pid)) and not Path(path).parent.exists(), 2 * PATIENCE)
        finally:
            os.kill(int(forked), signal.SIGKILL)


OLD_NUMPY = """
import numpy
numpy.float_, numpy.__version__ = numpy.float64, "1.99.0"
"""


def test_the_example_with_two_environments(tmp_path):
    """Its child finds the factory beside the script. A start-up hook stands in for NumPy 1."""
    other = make_environment(tmp_path / "other", modules={"sitecustomize": OLD_NUMPY})
    output = run_python(Path(__file__).parents[2] / "examples/two_environments.py", other).stdout
    assert "the policy has NumPy 2" in output
    assert "the reward model has NumPy 1.99.0" in output
    losses = [float(each) for each in re.findall(r"loss ([\d.]+)", output)]
    assert losses[-1] < losses[0] / 100
