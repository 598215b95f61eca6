"""`load_checkpoint`."""

import contextlib
import os
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from gradwire._checkpoints import background, layout, missing_classes, ranks, remotes, replicas
from gradwire._checkpoints.classes import allowed_classes
from gradwire._checkpoints.members import Member, Wanted
from gradwire._checkpoints.migration import upgrade
from gradwire._checkpoints.references import LiveObjects, ReferenceDecoder
from gradwire._checkpoints.run import members_of
from gradwire._checkpoints.source import ReadOptions, read_file
from gradwire._format import files
from gradwire._format.folders import reading_checkpoint
from gradwire._objects.randomness import random_states, restore_random_states
from gradwire.errors import GraphError

PARTS = ("weights", "grads", "optimizer", "state", "random")


def load_checkpoint(
    file: Any,
    model: torch.nn.Module,
    optimizer: Any = None,
    *,
    state: Mapping[str, Any] | None = None,
    group: Any = None,
    strict: bool = True,
    only: Collection[str] | None = None,
    map_location: Any = None,
    allow: Iterable[Any] = (),
    key: bytes | None = None,
    limits: Any = None,
) -> Any:
    """Restores what `save_checkpoint` saved into these objects, and returns its `extra`.

    If the file does not fit them, a GraphError lists every difference and nothing is changed.

    Args:
        group: A process group, all of whose ranks make this call, and all succeed or none.
        strict: If false, names that only the file or only the objects have are skipped with a
            warning. It is then also only a warning if the server of a `Remote` has made another
            number of steps with its own optimizer than it had at the save.
        only: The parts to take, of "weights", "grads", "optimizer", "state" and "random". By
            default that is all. If the file has an optimizer and this call passes none, the default
            is "weights" and "state".
    """
    ranks.check_group(group)
    background.wait()
    with ranks.together(group):
        parts = _checked_parts(only)
        objects, members = members_of(model, optimizer, state)
        allow = [allow] if isinstance(allow, str | type) else list(allow)
        known = allowed_classes(objects.values(), allow)
        options = ReadOptions(map_location, (*allow, *known.values()), key, limits)
        is_folder = files.is_path(file, "read") and os.path.isdir(files.expand(file))
    with reading_checkpoint():
        if is_folder:
            from gradwire._checkpoints.folders.reading import read_folder

            checkpoint = read_folder(files.expand(file), options, group)
        else:
            with ranks.together(group):
                checkpoint = _read_file(file, objects, options, "random" in (parts or ()))
    with ranks.together(group), reading_checkpoint():
        saved, decoder = checkpoint["members"], ReferenceDecoder(LiveObjects(objects), known)
        is_not_resuming = parts is None and "optimizer" in saved and optimizer is None
        if parts is None:
            parts = {"weights", "state"} if is_not_resuming else {*PARTS}
        members = _choose(members, parts, strict)
        missing_classes.refuse_any([checkpoint["extra"], *(saved.get(name) for name in members)])
        problems = _prepare(members, saved, decoder)
        if strict and state is not None and "state" in parts:
            surplus = [name for name in saved if name not in members and name.startswith("state.")]
            problems += [f"{name}: in the file, but not given" for name in surplus]
        if "optimizer" in parts and "optimizer" in saved and optimizer is None:
            problems.append("optimizer: only= names it, but no optimizer was given")
        if problems:
            raise GraphError(
                "the checkpoint does not fit, and nothing was changed:\n  " + "\n  ".join(problems)
            )
        extra = decoder.decode(checkpoint["extra"], required=False)
    present = [member for name, member in members.items() if name in saved]
    generators = checkpoint["random"] if "random" in parts else None
    _restore_undoably(present, generators, group)
    if group is not None:
        orders = saved.get("model", {}).get("bucket_orders", []) if "grads" in parts else []
        replicas.restore_bucket_orders(model, orders, group)
    for member in present:
        if not member.may_fail():
            member.restore()
        member.finish()
    remotes.restore_random_states(objects, generators or {})
    said = [note for part, note in checkpoint["notes"] if part in parts]
    said += [each for member in members.values() for each in member.warnings]
    if optimizer is not None and "state" in parts and (unused := saved.keys() - objects.keys()):
        said.append(f"the checkpoint's {', '.join(sorted(unused))} was not restored")
    # A scheduler or a generator is of use only to a run that resumes. A second module may not be.
    if is_not_resuming and any(member.kind != "module" for member in present):
        said.append(
            "the checkpoint's optimizer, gradients and random state were not restored, since no "
            'optimizer was given. Pass it to resume, or else pass only=["weights", "state"]'
        )
    for each in dict.fromkeys(said):
        warnings.warn(each, stacklevel=2)
    return extra


def _checked_parts(only: Collection[str] | None) -> set[str] | None:
    if only is None:
        return None
    parts = {only} if isinstance(only, str) else set(only)
    if unknown := parts - set(PARTS):
        raise ValueError(f"only= takes {', '.join(map(repr, PARTS))}, not {unknown.pop()!r}")
    return parts


def _read_file(file: Any, live: dict[str, Any], options: ReadOptions, wants_random: bool) -> Any:
    checkpoint = read_file(file, options)
    layout.check_alone(checkpoint)
    layout.check(checkpoint)
    # Release 1.0 did not store the rank. If the caller asks for the random state, assume that
    # this rank wrote the file.
    checkpoint = upgrade(checkpoint, live, ranks.position()[0] if wants_random else 0)
    checkpoint["notes"] = ranks.withhold_from_others(checkpoint)
    return checkpoint


def _choose(members: dict[str, Member], parts: set[str], strict: bool) -> dict[str, Member]:
    """Tells each member which of its parts to load, and returns the members that have any."""
    chosen, attributes = {}, not parts.isdisjoint(("grads", "optimizer"))
    for name, member in members.items():
        member.wanted = Wanted(layout.part_of(name) in parts, "grads" in parts, attributes, strict)
        if member.wanted.values or (name == "model" and attributes):
            chosen[name] = member
    return chosen


def _prepare(members: dict[str, Member], saved: Any, decoder: ReferenceDecoder) -> list[str]:
    """Compares each member with its entry in `saved`, and lists what does not fit."""
    problems = []
    for name, member in members.items():
        if name in saved:
            with reading_checkpoint(TypeError, ValueError):
                problems += [f"{name}: {each}" for each in member.prepare(saved[name], decoder)]
        elif member.wanted.strict:
            problems.append(f"{name}: missing from the file")
        else:
            member.warnings.append(f"{name} is missing from the file, and was passed over")
    return problems


def _restore_undoably(members: list[Member], generators: dict[str, Any] | None, group: Any) -> None:
    """Restores the members that run the user's code. If one fails, all of them are put back."""
    with contextlib.ExitStack() as undo:
        undo.callback(restore_random_states, before := random_states())
        with ranks.together(group):
            for member in members:
                try:
                    if member.may_fail():
                        undo.callback(member.backup())
                        member.restore()
                except Exception as error:
                    raise GraphError(
                        f"{member.name} refused its saved state, and nothing was changed: {error}"
                    ) from error
            restore_random_states(generators or before)
        undo.pop_all()
