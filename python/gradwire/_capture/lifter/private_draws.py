"""Lets code that is run again draw from copies of torch's generators.

Drawing from a shared generator and winding it back would make other threads repeat their draws.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Generator, Tensor

from gradwire import _torch
from gradwire._capture.recorder.op_traits import draws_nothing
from gradwire._objects.walking import tensors_in
from gradwire._replay.ops import by_name, defaults_of
from gradwire._torch import diverting, redispatching
from gradwire._torch.diverting import real_state, set_real_state
from gradwire.errors import GraphError


def _is_just_seeded(state: Tensor, device: torch.device) -> bool:
    trial = set_real_state(Generator(device), state)
    diverting.seed_real(trial, diverting.real_seed(trial))
    return torch.equal(real_state(trial), state)


def _default_generators() -> list[Generator]:
    return [torch.default_generator, *torch.cuda.default_generators]


@cache
def _with_generator(overload: Any) -> Any:
    """The overload, or a twin such as `rand.generator`, if it takes a generator. Otherwise None."""
    twins = overload, *_torch.twins_of(overload, ignoring="generator")
    return next((twin for twin in twins if "generator" in defaults_of(twin)), None)


def _default_generator(args: Any, kwargs: dict[str, Any]) -> Generator | None:
    """None on a device whose generator Python cannot reach."""
    devices = (tensor.device for tensor in tensors_in((args, kwargs)))
    device = kwargs.get("device") or next(devices, _torch.CPU)
    if device.type != "cuda":
        return torch.default_generator if device.type == "cpu" else None
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.cuda.default_generators[index]


class _Copy:
    """A generator that stands in for a real one."""

    def __init__(self, real: Generator) -> None:
        self.real, self.own = real, Generator(real.device)
        self.note_real_state()
        set_real_state(self.own, self._real_state)

    def note_real_state(self) -> None:
        self._seedings, self._real_state = diverting.seedings_elsewhere(), real_state(self.real)

    def follow_seeding(self) -> None:
        """Nothing diverts C++, or a method that was looked up earlier, but the effect shows."""
        state = real_state(self.real)
        if torch.equal(state, self._real_state) or not _is_just_seeded(state, self.real.device):
            return
        if self._seedings != diverting.seedings_elsewhere():
            return
        if not diverting.is_only_thread():
            raise GraphError(
                "it seeds a generator in a way that cannot be kept from other threads (call "
                "generator.manual_seed(...) by that name)"
            )
        set_real_state(self.own, state)
        set_real_state(self.real, self._real_state)


class PrivateDraws:
    def __init__(self) -> None:
        self._copies: dict[int, _Copy] = {}
        """By the id of the real generator, and by that of its copy."""

    def start_again(self) -> None:
        """Each recomputation begins from the default generators as they are."""
        for default in _default_generators():
            if (old := self._copies.pop(_torch.generator_id(default), None)) is not None:
                del self._copies[_torch.generator_id(old.own)]
        for copy in self._copies.values():
            copy.note_real_state()

    def _copy_of(self, generator: Generator) -> _Copy:
        key = _torch.generator_id(generator)
        if key not in self._copies:
            copy = self._copies[key] = _Copy(generator)
            self._copies[_torch.generator_id(copy.own)] = copy
        return self._copies[key]

    def generator_for(self, real: Generator) -> Generator:
        if real.device.type not in ("cpu", "cuda"):
            return real  # Its device's ops are not diverted either.
        copy = self._copy_of(real)
        copy.follow_seeding()
        return copy.own

    @contextmanager
    def _lent_to_torch(self) -> Iterator[None]:
        """Puts the copies' states into the real generators, for a kernel that takes no other."""
        defaults = _default_generators()
        found = [(real, self.generator_for(real), real_state(real)) for real in defaults]
        for real, own, _ in found:
            set_real_state(real, real_state(own))
        try:
            with diverting.this_thread_to(None):
                yield
        finally:
            for real, own, state in found:
                set_real_state(own, real_state(real))
                set_real_state(real, state)

    def _draw(self, func: Any, args: Any, kwargs: dict[str, Any], default: Generator) -> Any:
        arguments = by_name(func, args, kwargs)
        arguments["generator"] = self.generator_for(arguments["generator"] or default)
        return redispatching.run(func, **arguments)

    def run(self, mode: redispatching.SideMode, func: Any, args: Any, kwargs: Any) -> Any:
        """Runs any op from the handler of `mode`."""
        is_custom = func.namespace not in ("aten", "prim", "profiler")
        draws = torch.Tag.nondeterministic_seeded in func.tags and "backward" not in func.name()
        draws = draws and not draws_nothing(func, args, kwargs)
        default = _default_generator(args, kwargs) if draws or is_custom else None
        if default is None:
            return redispatching.run(func, *args, **kwargs)
        if (twin := _with_generator(func)) is not None:
            return self._draw(twin, args, kwargs, default)
        is_dropout = func is torch.ops.aten.native_dropout.default
        if diverting.is_only_thread() and not (is_dropout and args[0].is_cpu):
            with self._lent_to_torch():
                return redispatching.run(func, *args, **kwargs)
        if is_custom or (is_dropout and (args[0].is_cpu or args[1] == 1)):
            return redispatching.run_opened(mode, func, *args, **kwargs)
        if is_dropout:
            fused = torch.ops.aten._fused_dropout.default
            result, mask = self._draw(fused, (args[0], 1 - args[1]), {}, default)
            return result, mask.bool()
        raise GraphError(
            f"{func.name()} can be run again only with torch's own generator, which other threads "
            "may be using"
        )
