"""Which parts of a checkpoint are saved and taken, and what lies beside a state dict."""

import collections
import copy
import dataclasses
import enum
import fcntl
import io
import os
import threading

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import gradwire as gw
from support.compare import assert_bit_equal, gradients_of
from support.processes import in_fresh_process, run_python

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X = torch.linspace(-1, 2, 12).view(3, 4)


def network():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))


def trained(model, steps=1, make=torch.optim.Adam, x=X):
    optimizer = make([each for each in model.parameters() if each.requires_grad])
    return model, go(model, optimizer, steps, x)


def go(model, optimizer, steps=1, x=X):
    for _ in range(steps):
        optimizer.zero_grad()
        model(x).square().sum().backward()
        optimizer.step()
    return optimizer


@pytest.fixture
def file(tmp_path):
    return tmp_path / "run.gw"


def parts_of(model, optimizer, state):
    parts = {
        "weights": model.state_dict(),
        "grads": gradients_of(model),
        "optimizer": optimizer.state_dict(),
        "state": state["ema"].state_dict(),
        "random": torch.get_rng_state(),
    }
    return copy.deepcopy(parts)


@pytest.mark.parametrize(
    "only", [["weights"], ["grads"], "optimizer", ("state", "random"), [], None], ids=str
)
def test_only_the_named_parts_change(file, only):
    first, state = trained(network()), {"ema": network()}
    gw.save_checkpoint(file, *first, state=state, extra=5)
    saved = parts_of(*first, state)
    second, state = trained(network(), 2), {"ema": network()}
    before = parts_of(*second, state)
    assert (
        gw.load_checkpoint(file, second[0], (only and second[1]) or None, state=state, only=only)
        == 5
    )
    taken = ("weights", "state") if only is None else only
    assert_bit_equal(
        parts_of(*second, state), {x: (saved if x in taken else before)[x] for x in saved}
    )


def test_an_unknown_part(file):
    with pytest.raises(ValueError, match="not 'gradients'"):
        gw.load_checkpoint(file, network(), only=["gradients"])


def test_a_part_that_has_no_object_to_load_into(file):
    gw.save_checkpoint(file, model := network(), torch.optim.Adam(model.parameters()))
    with pytest.raises(gw.GraphError, match="no optimizer was given"):
        gw.load_checkpoint(file, network(), only="optimizer")


def test_without_strict_what_is_passed_over_is_named(file):
    gw.save_checkpoint(file, first := network())
    second = network()[:2].append(nn.Identity()).append(nn.PReLU())
    with pytest.warns(UserWarning, match="passed over") as said:
        gw.load_checkpoint(file, second, state={"new": torch.Generator()}, strict=False)
    assert "3.weight, 2.weight, 2.bias of model" in str(said[0].message)
    assert "state.new" in str(said[1].message)
    assert_bit_equal(second[0].weight, first[0].weight)


def test_a_digest_stands_for_each_frozen_weight(file):
    def make():
        torch.manual_seed(3)
        return nn.Sequential(nn.Linear(4, 50_000).requires_grad_(False), nn.Linear(50_000, 1))

    first, second = trained(make(), make=torch.optim.SGD), trained(make(), 0, torch.optim.SGD)
    gw.save_checkpoint(file, *first, frozen=False)
    assert file.stat().st_size < first[0][0].weight.nbytes
    gw.load_checkpoint(file, *second)
    assert_bit_equal(second[0].state_dict(), first[0].state_dict())
    (third := make())[0].weight[7, 1] += 1
    with pytest.raises(
        gw.GraphError, match=r"changed:\s+model: 0.weight was frozen, and has other"
    ):
        gw.load_checkpoint(file, third)


def test_a_weight_that_was_frozen_after_training_is_kept(file):
    model, optimizer = trained(network())
    gw.save_checkpoint(file, model.requires_grad_(False), optimizer, frozen=False)
    gw.load_checkpoint(file, other := network())
    assert_bit_equal(other.state_dict(), model.state_dict())


class Slow(io.BytesIO):
    def __init__(self):
        super().__init__()
        self.go = threading.Event()

    def write(self, data):
        assert self.go.wait(60)
        return super().write(data)


def test_a_save_behind_the_training_has_the_state_of_its_call():
    (model, optimizer), slow = trained(network()), Slow()
    expected = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    future = gw.save_checkpoint(slow, model, optimizer, blocking=False)
    go(model, optimizer)
    assert not future.done()
    slow.go.set()
    assert future.result(60) is None
    gw.load_checkpoint(io.BytesIO(slow.getvalue()), model, optimizer)
    assert_bit_equal((model.state_dict(), optimizer.state_dict()), expected)


def test_saves_land_in_order_and_a_load_waits_for_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gw.save_checkpoint("run.gw", nn.Linear(2000, 2000), extra=1, blocking=False)
    gw.save_checkpoint("run.gw", model := network(), extra=2, blocking=False)
    monkeypatch.chdir("/")
    assert gw.load_checkpoint(tmp_path / "run.gw", model) == 2


def test_a_failure_behind_the_training_is_heard(tmp_path, caplog):
    future = gw.save_checkpoint(tmp_path / "no folder" / "run.gw", network(), blocking=False)
    assert isinstance(future.exception(60), FileNotFoundError)
    assert "no folder" in caplog.text


def test_the_exit_waits_for_a_save(file):
    program = "import sys, torch, gradwire as gw; "
    program += (
        "gw.save_checkpoint(sys.argv[1], torch.nn.Linear(3000, 3000), extra=1, blocking=False)"
    )
    run_python("-c", program, file)
    assert gw.load_checkpoint(file, nn.Linear(3000, 3000)) == 1


def test_a_new_checkpoint_is_synced_before_it_is_named(file, monkeypatch):
    seen = []
    monkeypatch.setattr(os, "fsync", lambda _: seen.append(file.exists()))
    gw.save_checkpoint(file, network())
    assert seen == [False, True]


def test_a_living_writer_s_file_is_not_cleared(file):
    dead, living = (file.with_name(f".gradwire-{name}.tmp") for name in ("dead", "living"))
    for each in (dead, living):
        each.write_bytes(b"half")
        os.utime(each, (0, 0))
    with living.open("rb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        gw.save_checkpoint(file, network())
    assert (dead.exists(), living.exists()) == (False, True)


def compiled(model):
    return torch.compile(model, backend="eager")


def wrapped_inside(model):
    return nn.Sequential(
        compiled(model[0]), checkpoint_wrapper(model[1]), compiled(checkpoint_wrapper(model[2]))
    )


WRAPPERS = [lambda x: x, compiled, lambda x: compiled(nn.DataParallel(x)), wrapped_inside]


@pytest.mark.parametrize("wrap_loaded", WRAPPERS)
@pytest.mark.parametrize("wrap_saved", WRAPPERS)
def test_wrappers_are_seen_through(file, wrap_saved, wrap_loaded):
    first, second = trained(network()), trained(network(), 0)
    gw.save_checkpoint(file, wrap_saved(first[0]), first[1])
    gw.load_checkpoint(file, wrap_loaded(second[0]), second[1])
    assert_bit_equal(gradients_of(second[0]), gradients_of(first[0]))
    go(*first), go(*second)
    assert_bit_equal(second[0].state_dict(), first[0].state_dict())


def test_a_child_that_is_called_module_is_no_wrapper(file):
    first, second = (torch.optim.swa_utils.AveragedModel(network()) for _ in range(2))
    gw.save_checkpoint(file, nn.DataParallel(first))
    gw.load_checkpoint(file, second)
    assert_bit_equal(second.state_dict(), first.state_dict())


def test_tensors_that_are_kept_on_parameters_resume(file):
    def make(value):
        model, loose, flat = network(), nn.Parameter(torch.ones(2)), torch.full((20,), value)
        model[0].weight.main_grad, model[0].bias.main_grad = flat[:16].view(4, 4), flat[16:]
        model[2].weight.grad_sample = [torch.full((3, 2, 4), value)] if value else None
        model[2].weight.counter, loose.total = int(value), torch.tensor(value)
        model[2].bias.summed_grad = None if value else torch.ones(2)
        model[2].bias.hook = print
        return model, torch.optim.SGD([*model.parameters(), loose]), flat

    (*first, expected), (*second, flat) = make(3.0), make(0.0)
    gw.save_checkpoint(file, *first)
    gw.load_checkpoint(file, second[0])
    assert not flat.any()
    gw.load_checkpoint(file, *second)
    assert_bit_equal(flat, expected)
    for saved, loaded in zip(
        *(x[1].param_groups[0]["params"] for x in (first, second)), strict=True
    ):
        assert_bit_equal(vars(loaded), vars(saved))


def test_a_plain_number_that_differs_is_named(file):
    first, second = network(), network()
    first[2].updates, second[2].updates = 5, 0
    first[1].limit = second[1].limit = float("nan")
    gw.save_checkpoint(file, first)
    with pytest.warns(UserWarning, match=r"of model, 2\.updates is 0 here and 5 in the file\. "):
        gw.load_checkpoint(file, second)


class Phase(enum.Enum):
    WARMING = 1
    STEADY = 2


@dataclasses.dataclass
class Average:
    value: torch.Tensor
    count: int = 0


Span = collections.namedtuple("Span", "low high")


class Averaging(torch.optim.SGD):
    phase = Phase.WARMING

    def step(self):
        self.phase = self.param_groups[0]["phase"] = Phase.STEADY
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter] = {"mean": Average(parameter.grad.clone(), 1), "span": Span(1, 2)}


class Tracker:
    def __init__(self, **held):
        vars(self).update(held)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def test_enums_and_classes_come_back_as_themselves(file):
    @dataclasses.dataclass
    class Local:
        best: float

    first, second = trained(network(), 1, Averaging), trained(network(), 0, Averaging)
    saved = Tracker(local=Local(1.0), phase=Phase.STEADY, layer=nn.ReLU)
    gw.save_checkpoint(file, *first, state={"tracker": saved})
    with pytest.raises(gw.GraphError, match=r"Local.* allow="):
        gw.load_checkpoint(file, *second, state={"tracker": Tracker(layer=nn.ReLU)})
    tracker = Tracker(local=Local(0.0), layer=nn.ReLU)
    gw.load_checkpoint(file, *second, state={"tracker": tracker})
    assert vars(tracker) == vars(saved)
    assert second[1].phase is second[1].param_groups[0]["phase"] is Phase.STEADY
    state = second[1].state[second[0][0].bias]
    assert (type(state["mean"]), type(state["span"])) == (Average, Span)
    assert_bit_equal(state["mean"].value, first[0][0].bias.grad)


def resume_with_quantized_tensors(file):
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    from torchao.optim import AdamW8bit
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    def make(steps):
        model = nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 64), nn.Linear(64, 64))
        quantize_(model[0].requires_grad_(False), Int8WeightOnlyConfig())
        return trained(model, steps, AdamW8bit)

    with torch.compiler.set_stance("force_eager"):
        first, second = make(2), make(0)
        gw.save_checkpoint(file, *first)
        gw.load_checkpoint(file, *second)
        gw.save_checkpoint(file, *first, frozen=False)
        gw.load_checkpoint(file, *second)
        assert type(second[1].state[second[0][1].weight]["exp_avg"]).__name__ == "OptimState8bit"
        go(*first), go(*second)
    assert_bit_equal(second[0](X), first[0](X))


def test_8_bit_adam_and_quantized_weights_resume(file):
    in_fresh_process(resume_with_quantized_tensors, file)


def test_weights_without_values_are_refused(file):
    with pytest.raises(gw.GraphError, match="meta device"):
        gw.save_checkpoint(file, network().to("meta"))


def test_an_expanded_buffer_that_has_its_values_loads(file):
    model = network()
    model.register_buffer("positions", torch.arange(3).expand(2, 3))
    gw.save_checkpoint(file, model)
    model[0].bias.data, expected = torch.ones(4), copy.deepcopy(model.state_dict())
    gw.load_checkpoint(file, model)
    assert_bit_equal(model.state_dict(), expected)


class Keeping(nn.Linear):
    """Changes one saved tensor in place, and keeps another."""

    def _load_from_state_dict(self, state, prefix, *rest):
        state[prefix + "weight"].mul_(2)
        super()._load_from_state_dict(state, prefix, *rest)
        self.bias = nn.Parameter(state[prefix + "bias"])


def test_nothing_depends_on_the_file_after_a_load(file):
    first, second = (trained(Keeping(4, 5000), steps) for steps in (1, 0))
    gw.save_checkpoint(file, *first, extra=X)
    extra = gw.load_checkpoint(file, *second)
    assert str(file) not in open("/proc/self/maps").read()  # noqa: SIM115
    file.write_bytes(b"")
    assert_bit_equal((second[0].weight, second[0].bias), (2 * first[0].weight, first[0].bias))
    assert_bit_equal((extra, second[1].state_dict()), (X, first[1].state_dict()))


def refuse(*_):
    raise ValueError("not today")


def extra_memory(file, loads_itself):
    def peak():
        return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) << 10

    def make(size):
        model = nn.Sequential(*(nn.Linear(size, size) for _ in range(32)))
        if loads_itself:
            model.register_load_state_dict_post_hook(lambda *_: None)
        return trained(model, x=torch.ones(1, size))

    for size in (4, 600):
        gw.save_checkpoint(file, *(run := make(size)), key=b"key")
        expected = [each.sum().item() for each in run[0].parameters()]
        go(*run, x=torch.ones(1, size))
        with open("/proc/self/clear_refs", "w") as marks:
            marks.write("5")
        before = peak()
        gw.load_checkpoint(file, *run, key=b"key")
    share = (peak() - before) / file.stat().st_size
    assert [each.sum().item() for each in run[0].parameters()] == expected
    go(*run, x=torch.ones(1, size))
    run[0].register_load_state_dict_post_hook(lambda *_: next(refusals, lambda: None)())
    refusals, expected = iter([refuse]), copy.deepcopy(run[0].state_dict())
    with pytest.raises(gw.GraphError, match="not today"):
        gw.load_checkpoint(file, *run)
    assert_bit_equal(run[0].state_dict(), expected)
    return share


@pytest.mark.unsanitized
@pytest.mark.parametrize("loads_itself", [False, True])
def test_a_load_needs_little_memory_and_can_still_be_undone(file, loads_itself):
    assert in_fresh_process(extra_memory, file, loads_itself) < 0.1


def test_a_sum_that_began_after_the_save_is_named(file):
    gw.save_checkpoint(file, model := network())
    model[0].weight.total = torch.ones(4, 4)
    with pytest.warns(UserWarning, match=r"has no 0\.weight\.total"):
        gw.load_checkpoint(file, model)


def test_extra_does_not_depend_on_the_file_through_a_part_that_is_left_out(file):
    model = nn.Linear(4, 2)
    model(X).sum().backward()
    gw.save_checkpoint(file, model, extra=model.weight.grad)
    extra = gw.load_checkpoint(file, nn.Linear(4, 2), only=["weights"])
    with open(file, "r+b") as opened:
        opened.write(bytes(file.stat().st_size))
    assert_bit_equal(extra, model.weight.grad)


def save_with_an_enum_of_this_process(file):
    phases = enum.Enum("Phases", "EARLY", module="a_library_that_is_absent")
    model = nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.state[model.weight]["phase"] = collections.OrderedDict(now=phases.EARLY)
    gw.save_checkpoint(file, model, optimizer)
    return model.weight.data


def test_weights_load_without_the_classes_of_the_optimizer_s_state(file):
    weight = in_fresh_process(save_with_an_enum_of_this_process, str(file))
    fresh = nn.Linear(4, 2)
    with pytest.raises(gw.GraphError, match="Phases"):
        gw.load_checkpoint(file, fresh, torch.optim.SGD(fresh.parameters()))
    gw.load_checkpoint(file, fresh)
    assert_bit_equal(fresh.weight.data, weight)
