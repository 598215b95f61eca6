"""Modules, and parts of modules, that load and train without their code.

A `Stage` is an nn.Module with the model's own names for its weights and buffers, and traced
programs of ATen ops in place of its Python. The ops run eagerly, so autograd differentiates them as
usual. All of it is plain data, tensors and programs, which a message can hold.

One trace is right only for one mix of train and eval modes and one family of input shapes, so a
stage holds several, each called a variant. A call picks the variants for the present modes, takes
the first whose pattern fits the arguments, and runs its program on them and on the stage's tensors.

- `module`: `Stage`, the `Part`s that stand for submodules, and the stored form.
- `variants`: chooses a variant and runs it. Stored payloads list them under the key "routes".
- `ties`: refuses the gradient of a weight whose other uses are in stages that ran elsewhere.
- `patterns`: matches arguments against the shapes and constants that a variant was traced for.
- `regions`: runs a program, with its `no_grad` and autocast blocks and its custom Functions.
- `making`: traces and splits a module. It is imported only for that, since torch.export takes
  seconds to import and loading a stage does not need it.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from gradwire._format.storages import have_same_bytes
from gradwire._stages.module import Stage
from gradwire.errors import GraphError

__all__ = ["Stage", "merge", "split", "stage"]

Free = Sequence[int] | Mapping[int | str, Sequence[int]]


def stage(
    module: torch.nn.Module,
    example_args: Any,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    free: Free | None = None,
) -> Stage:
    """Returns a copy of `module` that `save` can write and that runs without its class.

    `free` lists the dimensions whose sizes may change. `(0, 1)` applies to every tensor argument,
    and `{"tokens": (0, 1)}` or `{0: (0, 1)}` to the argument with that name or position. The
    default is the batch size. The module and the random state are left as they were, and the stage
    starts by computing what the module does.
    """
    return split(module, example_args, example_kwargs, after=(), free=free)[0]


def split(
    model: torch.nn.Module,
    example_args: Any,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    after: Sequence[str],
    free: Free | None = None,
) -> list[Stage]:
    """Cuts `model` where each module named in `after` returns; see `stage` for the rest.

    `nn.Sequential(*stages)` computes the model. A stage hands on a tensor, or a dict where more
    than one value crosses the cut. For a module that runs several times, "path#2" names its
    second call.
    """
    from gradwire._stages.making.build import build_stages

    return build_stages(model, example_args, example_kwargs or {}, after, free)


def merge(stages: Iterable[Stage]) -> dict[str, torch.Tensor]:
    """Returns the stages' weights and buffers as a state dict for the whole model.

    Raises GraphError if the copies of a weight that is tied across a cut have drifted apart.
    """
    merged: dict[str, torch.Tensor] = {}
    seen: dict[str, torch.Tensor] = {}
    drifted = set()
    for part in stages:
        if not isinstance(part, Stage):
            raise TypeError(f"merge takes stages, not {type(part).__name__}")
        for name, value in part.state_dict().items():
            merged[name] = value
            aliases = part.tied_names.get(name, (name,))
            other = seen.setdefault(aliases[0], value)
            if other is not value and not have_same_bytes(other, value):
                drifted.add(" = ".join(aliases))
    if drifted:
        raise GraphError(
            f"the stages hold different values for {', '.join(sorted(drifted))}. "
            "Freeze what is tied across a cut, or copy one value over the others before merging"
        )
    return merged
