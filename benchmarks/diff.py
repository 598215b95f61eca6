"""What recording a step and `diff` cost, and which planted faults `diff` and its peers locate."""

import contextlib
import functools
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils._debug_mode import DebugMode

import gradwire as gw
from benchmarks import planted_faults
from benchmarks.harness import best_times, in_new_process, print_table, with_peak_memory

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 128
# Wide enough for bfloat16, and as tight as float32 allows.
TOLERANCES = {"loose": 5e-2, "tight": 1e-4}

cpu_times = functools.partial(best_times, clock=time.process_time)
Watch = Callable[[nn.Module], contextlib.AbstractContextManager[Any]]


def load(small: bool, dtype: torch.dtype, attention: str = "sdpa") -> nn.Module:
    if small:
        model = planted_faults.reference("Llama", 0).model.to(dtype)
        model.set_attn_implementation(attention)
        return model
    load_model = transformers.AutoModelForCausalLM.from_pretrained
    return load_model(PRETRAINED, dtype=dtype, attn_implementation=attention).train()


def unwatched(_: nn.Module) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


@contextlib.contextmanager
def debug_mode(_: nn.Module) -> Iterator[DebugMode]:
    with DebugMode(record_nn_module=True) as mode, DebugMode.log_tensor_hashes():
        yield mode


def step(model: nn.Module, watch: Watch = unwatched) -> Any:
    """A first step with AdamW: forward, backward and update."""
    ids = torch.randint(64, (1, TOKENS), generator=torch.Generator().manual_seed(0))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    with watch(model) as watcher:
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    optimizer.zero_grad()
    return watcher


def time_recording(small: bool, rounds: int) -> dict[str, float]:
    model = load(small, torch.float32)
    watches = {"the step": unwatched, "gradwire": gw.record, "DebugMode with hashes": debug_mode}
    contenders = {name: functools.partial(step, model, watch) for name, watch in watches.items()}
    return cpu_times(contenders, rounds=rounds)


def _write_records(small: bool, folder: Path, values: bool) -> None:
    for name in "abc":
        model = load(
            small, *((torch.float32, "sdpa") if name == "a" else (torch.bfloat16, "eager"))
        )
        if name == "c":
            model.model.layers[-1].input_layernorm.variance_epsilon *= 2
        gw.save(step(model, functools.partial(gw.record, values=values)), folder / f"{name}.gw")


def _measure(call: Callable[[], object]) -> tuple[float, int]:
    start = time.process_time()
    _, peak = with_peak_memory(call)
    return time.process_time() - start, peak


def _steps_in_float64(small: bool) -> tuple[float, int]:
    """The time of both steps, and the memory of one, with its weights."""
    step(load(True, torch.float64))
    _, peak = _measure(lambda: step(load(small, torch.float64)))
    models = (load(small, torch.float64, attention) for attention in ("sdpa", "eager"))
    return sum(_measure(functools.partial(step, model))[0] for model in models), peak


def _diff(first: Path, second: Path, kind: str) -> tuple[float, int]:
    def compare() -> None:
        assert gw.diff(first, second).kind == kind

    step(load(True, torch.float64))
    return _measure(compare)


def time_diff(small: bool) -> dict[str, tuple[float, int]]:
    """CPU seconds and peak bytes, each in a new process."""
    found = {"the steps in float64": in_new_process(_steps_in_float64, small)}
    for values in False, True:
        with tempfile.TemporaryDirectory() as name:
            in_new_process(_write_records, small, folder := Path(name), values)
            for other, kind in ("b", "rounding"), ("c", "program"):
                title = f'diff: "{kind}", {"with" if values else "without"} values'
                found[title] = in_new_process(_diff, folder / "a.gw", folder / f"{other}.gw", kind)
    return found


def time_growth(depths: tuple[int, ...], rounds: int) -> dict[int, tuple[float, float]]:
    """By the number of ops: the seconds for each op of recording, and of a `diff` with a fault."""

    def run(model: nn.Module, x: Tensor) -> gw.Record:
        with gw.record(model) as record:
            model(x).sum().backward()
            torch.optim.SGD(model.parameters(), 0.1).step()
        return record

    found = {}
    for depth in depths:
        x, models = torch.randn(4, 8), []
        for epsilon in 1e-5, 2e-5:
            torch.manual_seed(0)
            layers = [each for _ in range(depth) for each in (nn.Linear(8, 8), nn.LayerNorm(8))]
            models.append(nn.Sequential(*layers, nn.LayerNorm(8, epsilon), nn.Linear(8, 1)))
        a, b = (gw.loads(gw.dumps(run(model, x))) for model in models)
        contenders = {
            "record": functools.partial(run, models[0], x),
            "diff": functools.partial(gw.diff, a, b),
        }
        times, ops = cpu_times(contenders, rounds=rounds), len(a._to_step().ops)
        found[ops] = times["record"] / ops, times["diff"] / ops
    return found


@contextlib.contextmanager
def hooks(model: nn.Module) -> Iterator[list[tuple[str, Tensor]]]:
    """What most people write: each module's output, then the gradients, then the new weights."""
    seen: dict[str, Tensor] = {}

    def keep(path: str, _: nn.Module, __: Any, output: Any) -> None:
        output = output[0] if type(output) is tuple else output
        if isinstance(output, Tensor):
            seen.setdefault(path, output.detach().clone())

    for path, module in model.named_modules():
        module.register_forward_hook(functools.partial(keep, path))
    found: list[tuple[str, Tensor]] = []
    yield found
    weights = [(name.rpartition(".")[0], weight) for name, weight in model.named_parameters()]
    found += seen.items()
    found += [(path, w * 0 if w.grad is None else w.grad) for path, w in reversed(weights)]
    found += [(path, weight.detach()) for path, weight in weights]


def _by_hooks(a: Any, b: Any, tolerance: float) -> str | None:
    for (path, ours), (_, theirs) in zip(a, b, strict=False):
        close = functools.partial(torch.allclose, atol=tolerance * float(ours.abs().max()), rtol=0)
        if ours.shape != theirs.shape or not close(ours.double(), theirs.double()):
            return path
    return None


def _hashes(mode: DebugMode) -> Iterator[tuple[str, float]]:
    """The module and the hash of each op's first result. Its logs know no module in a backward."""
    paths: dict[int, str] = {}
    for call in mode.logs:
        if tag := getattr(call, "tag", None):
            paths[call.call_depth] = str(tag).partition(".")[2]
        elif isinstance(found := (getattr(call, "log", None) or {}).get("hash"), float):
            yield paths.get(call.call_depth - 1, "?"), found


def _by_debug_mode(a: DebugMode, b: DebugMode, tolerance: float) -> str | None:
    """`check_hash_mismatches` refuses logs with different ops. So the first hash that differs is
    taken, which is also where such logs part."""
    for (_, ours), (path, theirs) in zip(_hashes(a), _hashes(b), strict=False):
        if abs(ours - theirs) > tolerance * abs(ours):
            return path
    return None


def _by_gradwire(a: gw.Record, b: gw.Record) -> str | None:
    found = gw.diff(a, b)
    return None if found.kind in ("equal", "rounding") else found.module or "?"


def locate_faults(faults: int, harmless: int) -> dict[str, tuple[int, int, int]]:
    """For each tool: the faults that it located, those that it missed, and its false alarms."""
    tools: dict[Watch, dict[str, Callable[[Any, Any], str | None]]] = {
        functools.partial(gw.record, values=True): {"gradwire": _by_gradwire}
    }
    for name, watch, judge in (
        ("hooks", hooks, _by_hooks),
        ("DebugMode", debug_mode, _by_debug_mode),
    ):
        tools[watch] = {
            f"{name}, tolerance {each:g}": functools.partial(judge, tolerance=each)
            for each in TOLERANCES.values()
        }
    makers = [functools.partial(planted_faults.faulty, seed) for seed in range(faults)]
    makers += [functools.partial(planted_faults.harmless, seed) for seed in range(harmless)]
    counts = {name: [0, 0, 0] for judges in tools.values() for name in judges}
    for make in makers:
        for watch, judges in tools.items():
            trial = make()
            runs = trial.a.run(watch), trial.b.run(watch)
            for name, judge in judges.items():
                answer = judge(*runs)
                counts[name][0] += trial.fault is not None and answer == trial.module
                counts[name][1] += trial.fault is not None and answer is None
                counts[name][2] += trial.fault is None and answer is not None
    return {name: tuple(row) for name, row in counts.items()}


def main(small: bool = False, faults: int = 240, harmless: int = 120, rounds: int = 5) -> None:
    transformers.logging.disable_progress_bar()
    times = time_recording(small, rounds)
    plain = times["the step"]
    rows = [(name, f"{t:.2f}", f"{t / plain:.2f}", f"{t - plain:.2f}") for name, t in times.items()]
    print_table("Watching one step in float32", ["", "s", "time / the step", "adds, s"], rows)
    costs = time_diff(small)
    seconds, peak = costs["the steps in float64"]
    print_table(
        "float32 with fused attention, against bfloat16 with eager attention, from files",
        ["", "s", "time / both steps", "peak MiB", "memory / one step"],
        [
            (
                name,
                f"{t:.1f}",
                f"{t / seconds:.2f}",
                f"{size >> 20:,}",
                f"{size / max(peak, 1):.2f}",
            )
            for name, (t, size) in costs.items()
        ],
    )
    growth = time_growth((3, 30) if small else (100, 1000), rounds=1 if small else 2)
    print_table(
        "A chain of small layers: µs for each op",
        ["ops", "the recorded step", "diff"],
        [(f"{ops:,}", *(f"{each * 1e6:.0f}" for each in row)) for ops, row in growth.items()],
    )
    print_table(
        f"{faults} planted faults, and {harmless} pairs with none",
        ["", "put in the right module", "not noticed", "false alarms"],
        [
            (name, f"{located / faults:.1%}", f"{missed / faults:.1%}", f"{alarms / harmless:.1%}")
            for name, (located, missed, alarms) in locate_faults(faults, harmless).items()
        ],
    )


if __name__ == "__main__":
    main()
