"""Training checkpoints that keep gradients, and that restore a run in place or not at all.

A checkpoint is an ordinary message that holds a dict, with an entry for each member: the model, the
optimizer and each object in `state=`. Where one member holds another's module or parameter, the
file has a reference by name, which loading resolves to the live object.

Loading has three phases. First every member compares the file with its live object and lists what
does not fit, changing nothing. Then the members that run others' code, such as a custom
`load_state_dict`, are restored, each with a backup that undoes it if any of them fails. Last come
the steps that cannot fail.

- `members`: the phases, as the methods of `Member`, and the simple kinds of member.
- `modules` and `optimizers`: those two kinds.
- `references`: names live objects, and finds them again.
- `filling`: puts an optimizer's saved data into the containers that it already has.
- `remotes`: the parts of a model that are on servers.
- `convert`: the work of `gradwire convert`, between this format and others.

Activation checkpointing is another thing: see `_torch.activation_checkpoints`.
"""

import contextlib
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from gradwire._checkpoints.members import GeneratorMember, Member, ScalerMember
from gradwire._checkpoints.modules import ModuleMember
from gradwire._checkpoints.optimizers import OptimizerMember
from gradwire._checkpoints.references import LiveObjects, ReferenceDecoder, ReferenceEncoder
from gradwire._messages.encoding import encode
from gradwire._messages.public import load
from gradwire._objects.randomness import random_states, restore_random_states
from gradwire.errors import FormatError, GraphError

__all__ = ["is_checkpoint", "load_checkpoint", "save_checkpoint"]

FORMAT = "gradwire.checkpoint"
VERSION = 1


def save_checkpoint(
    file: Any,
    model: torch.nn.Module,
    optimizer: Any = None,
    *,
    state: Mapping[str, Any] | None = None,
    extra: Any = None,
    key: bytes | None = None,
) -> None:
    """Saves weights, buffers, gradients, the optimizer and the random state. A path is atomic.

    `state` maps names to further modules, optimizers, generators, and objects with `state_dict`
    and `load_state_dict`. `extra` is whatever else `dumps` takes; only its values are kept.
    """
    objects = _named_objects(model, optimizer, state)
    members = {name: _member(name, each) for name, each in objects.items()}
    encoder = ReferenceEncoder(LiveObjects(objects))
    checkpoint = {
        "format": FORMAT,
        "version": VERSION,
        "members": {name: member.save(encoder) for name, member in members.items()},
        "random": random_states(),
        "extra": encoder.encode(extra, "extra"),
    }
    encode(checkpoint, graph=False, key=key, replies=False, keeps_gaps=True).save(file)


def load_checkpoint(
    file: Any,
    model: torch.nn.Module,
    optimizer: Any = None,
    *,
    state: Mapping[str, Any] | None = None,
    strict: bool = True,
    map_location: Any = None,
    allow: Iterable[Any] = (),
    key: bytes | None = None,
    limits: Any = None,
) -> Any:
    """Restores what `save_checkpoint` saved into these objects, and returns its `extra`.

    If the file does not fit them, a GraphError lists every difference and nothing is changed.
    Without `strict`, a module's names that only one side has are passed over, and so is a
    server's count of steps.
    """
    objects = _named_objects(model, optimizer, state)
    members = {name: _member(name, each, strict) for name, each in objects.items()}
    checkpoint = load(
        file, graph=False, map_location=map_location, allow=allow, key=key, limits=limits
    )
    if not is_checkpoint(checkpoint):
        raise FormatError("this gradwire file is not a checkpoint: read it with gw.load")
    if checkpoint.get("version") != VERSION:
        raise FormatError(
            f"this checkpoint has version {checkpoint.get('version')!r}; upgrade gradwire"
        )
    decoder = ReferenceDecoder(LiveObjects(objects))
    try:
        saved, generators = checkpoint["members"], checkpoint["random"]
        problems = _prepare(members, saved, decoder, whole=state is not None)
        extra = decoder.decode(checkpoint["extra"], required=False)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise FormatError(f"the checkpoint is malformed: {error!r}") from error
    if problems:
        raise GraphError(
            "the checkpoint does not fit, and nothing was changed:\n  " + "\n  ".join(problems)
        )
    _restore(list(members.values()), generators)
    unused = [name for member in members.values() for name in member.unrestored]
    if optimizer is not None:
        unused += [name for name in saved if name not in members]
    if unused:
        warnings.warn(f"the checkpoint's {', '.join(unused)} was not restored", stacklevel=2)
    return extra


def is_checkpoint(value: Any) -> bool:
    """Whether this is what `load` returns for a checkpoint."""
    name = value.get("format") if isinstance(value, dict) else None
    return isinstance(name, str) and name == FORMAT


def _named_objects(model: Any, optimizer: Any, state: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    if not isinstance(state, Mapping | None):
        raise TypeError(f"state must map names to objects, not be a {type(state).__name__}")
    objects = {"model": model} if optimizer is None else {"model": model, "optimizer": optimizer}
    return objects | {f"state.{name}": value for name, value in (state or {}).items()}


def _member(name: str, value: Any, strict: bool = True) -> Member:
    if isinstance(value, torch.nn.Module):
        return ModuleMember(name, value, strict)
    if isinstance(value, torch.optim.Optimizer):
        return OptimizerMember(name, value)
    if isinstance(value, torch.Generator):
        return GeneratorMember(name, value)
    if isinstance(value, torch.amp.GradScaler):
        return ScalerMember(name, value)
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return Member(name, value)
    raise TypeError(
        f"{name} is a {type(value).__name__}, which has no state_dict and load_state_dict. "
        "Plain values go in extra="
    )


def _prepare(
    members: dict[str, Member], saved: dict[str, Any], decoder: ReferenceDecoder, *, whole: bool
) -> list[str]:
    problems = []
    for name, member in members.items():
        if name in saved:
            problems += [f"{name}: {problem}" for problem in member.prepare(saved[name], decoder)]
        else:
            problems.append(f"{name}: missing from the file")
    if whole:
        unexpected = [name for name in saved if name not in members and name != "optimizer"]
        problems += [f"{name}: in the file, but not given" for name in unexpected]
    return problems


def _restore(members: list[Member], generators: dict[str, Any]) -> None:
    """First the steps that run others' code and so may fail, each ready to be undone."""
    with contextlib.ExitStack() as undo:
        undo.callback(restore_random_states, random_states())
        for member in members:
            try:
                if member.may_fail():
                    undo.callback(member.backup())
                    member.restore()
            except Exception as error:
                raise GraphError(
                    f"{member.name} refused its saved state, and nothing was changed: {error}"
                ) from error
        restore_random_states(generators)
        undo.pop_all()
    for member in members:
        if not member.may_fail():
            member.restore()
        member.finish()
