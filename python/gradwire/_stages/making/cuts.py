"""The modules that `after=` names, and whether the model calls them as a cut needs."""

import functools
from collections.abc import Sequence

import torch

from gradwire._objects.keras import children_of, named_layers
from gradwire._stages.making.functional_module import FunctionalModule
from gradwire.errors import GraphError

# The user's name for each cut, by the module's path and the number of its call, if one is given.
Cuts = dict[tuple[str, int | None], str]


def parse_cuts(functional: FunctionalModule, after: Sequence[str]) -> Cuts:
    first_paths = {id(module): path for path, module in named_layers(functional.module)}
    cuts: Cuts = {}
    for name in [after] if isinstance(after, str) else after:
        path, _, number = name.partition("#")
        if not path or path not in functional.layers or (number and not number.isdecimal()):
            known = ", ".join(children_of(functional.module))
            raise ValueError(f"the model has no submodule {name!r}; its children are {known}")
        key = first_paths[id(functional.layers[path])], int(number) if number else None
        if key in cuts:
            raise ValueError(f"after= names {name} twice")
        cuts[key] = name
    return cuts


def list_returns(functional: FunctionalModule, cuts: Cuts) -> list[str]:
    """A list that gets the path of a module to cut after, each time that one returns.

    `FunctionalModule.borrowed` removes the hooks when it ends.
    """
    paths: list[str] = []
    for path in {path for path, _ in cuts}:
        # Through the base class, since the parts of a stage within the module refuse hooks.
        add_hook = functools.partial(torch.nn.Module.register_forward_hook, functional.layers[path])
        add_hook(lambda *_, path=path: paths.append(path))
    return paths


def cuts_in_run(cuts: Cuts, paths: list[str]) -> list[str]:
    """The names of the cuts that a real run passed, in order."""
    names: list[str] = []
    for index, path in enumerate(paths):
        name = cuts.get((path, paths[: index + 1].count(path))) or cuts.get((path, None))
        if name in names:
            raise ValueError(f'{name} runs more than once: name one call, such as "{name}#1"')
        if name is not None:
            names.append(name)
    return names


def check_cuts(cuts: Cuts, orders: list[list[str]]) -> None:
    """Raises unless every run passed every cut, in the same order.

    `orders` has the names of the cuts that each run or trace passed.
    """
    for order in orders:
        if absent := [name for name in cuts.values() if name not in order]:
            raise ValueError(
                f"cannot cut after {', '.join(absent)}: the model must call it in both train and "
                "eval mode. For a ModuleList, name one of its items"
            )
        if order != orders[0]:
            raise GraphError("the modules in after= do not always run in the same order")
