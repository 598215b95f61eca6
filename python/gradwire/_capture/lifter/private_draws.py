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
from gradwire._torch import diverting, redispatching
from gradwire.errors import GraphError


def _copy_of(generator: Generator) -> Generator:
    return Generator(generator.device).set_state(generator.get_state())


def _was_just_seeded(generator: Generator) -> bool:
    seeded = Generator(generator.device).manual_seed(generator.initial_seed())
    return torch.equal(seeded.get_state(), generator.get_state())


def _argument_names(overload: Any) -> list[str]:
    return [argument.name for argument in _torch.schema_of(overload).arguments]


@cache
def _with_generator(overload: Any) -> Any:
    """The overload, or a twin such as `rand.generator`, if it takes a generator. Otherwise None."""

    def others(op: Any) -> list[tuple[str, str]]:
        arguments = _torch.schema_of(op).arguments
        return [(item.name, str(item.type)) for item in arguments if item.name != "generator"]

    packet = overload.overloadpacket
    twins = (overload, *(getattr(packet, name) for name in packet.overloads()))
    taking = (twin for twin in twins if "generator" in _argument_names(twin))
    return next((twin for twin in taking if others(twin) == others(overload)), None)


def _default_generator(args: Any, kwargs: dict[str, Any]) -> Generator | None:
    """None on a device whose generator Python cannot reach."""
    devices = (tensor.device for tensor in tensors_in((args, kwargs)))
    device = kwargs.get("device") or next(devices, _torch.CPU)
    if device.type != "cuda":
        return torch.default_generator if device.type == "cpu" else None
    index = torch.cuda.current_device() if device.index is None else device.index
    return diverting.default_generators()[1 + index]


class PrivateDraws:
    def __init__(self) -> None:
        self._defaults: dict[int, Generator] = {}
        self._given: dict[int, tuple[Generator, Tensor, Generator]] = {}
        """By id: a generator that was passed to an op, its state then, and the one to draw from."""
        self._cpu_state: Tensor | None = None

    def start_again(self) -> None:
        """Each recomputation begins from the default generators as they are."""
        self._defaults.clear()
        self._cpu_state = torch.default_generator.get_state()

    def generator_for(self, default: Generator) -> Generator:
        key = _torch.generator_id(default)
        if key not in self._defaults:
            self._defaults[key] = _copy_of(default)
        return self._defaults[key]

    def _follow_seeding(self) -> None:
        """Nothing diverts `torch.default_generator.manual_seed`, but its effect can be seen."""
        real, state = torch.default_generator, self._cpu_state
        if state is None or torch.equal(real.get_state(), state):
            return
        if diverting.is_only_thread() and _was_just_seeded(real):
            self.generator_for(real).set_state(real.get_state())
            real.set_state(state)

    def _in_place_of(self, generator: Generator) -> Generator:
        key = _torch.generator_id(generator)
        if key in map(_torch.generator_id, diverting.default_generators()):
            self._follow_seeding()
            return self.generator_for(generator)
        if key in map(_torch.generator_id, self._defaults.values()):
            return generator
        _, state, chosen = self._given.get(key, (None, None, None))
        if chosen is not None and _torch.generator_id(chosen) == key:
            return generator
        if chosen is None or state is None or not torch.equal(state, generator.get_state()):
            # A copy would miss that the code seeds its generator again. Code that does so cannot
            # share it with a thread anyway.
            unshared = diverting.is_only_thread() or _was_just_seeded(generator)
            chosen = generator if unshared else _copy_of(generator)
            self._given[key] = generator, generator.get_state(), chosen
        return chosen

    @contextmanager
    def _lent_to_torch(self) -> Iterator[None]:
        """Puts the copies' states into the real generators, for a kernel that takes no other."""
        self._follow_seeding()
        found = [(real, real.get_state()) for real in diverting.default_generators()]
        for real, _ in found:
            real.set_state(self.generator_for(real).get_state())
        try:
            with diverting.this_thread_to(None):
                yield
        finally:
            for real, state in found:
                self.generator_for(real).set_state(real.get_state())
                real.set_state(state)

    def _draw(self, func: Any, args: Any, kwargs: dict[str, Any], default: Generator) -> Any:
        position = _argument_names(func).index("generator")
        if position < len(args) and not _torch.schema_of(func).arguments[position].kwarg_only:
            generator = self._in_place_of(args[position] or default)
            args = (*args[:position], generator, *args[position + 1 :])
        else:
            kwargs = {**kwargs, "generator": self._in_place_of(kwargs.get("generator") or default)}
        return redispatching.run(func, *args, **kwargs)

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

    def restore(self) -> None:
        while self._given:
            key, (generator, state, chosen) = self._given.popitem()
            if _torch.generator_id(chosen) == key:
                generator.set_state(state)
