"""The model that a factory makes, and an example of its arguments."""

import importlib.util
import operator
import os
import pkgutil
import re
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gradwire._cli.planning import Input
from gradwire._describe.sources.example import Example, example_of
from gradwire._serving.spawn import FACTORY_NAME
from gradwire.errors import Error

_IN_FILE = re.compile(r"(.+\.py):(\w+(?:\.\w+)*)")


def is_factory(name: str) -> bool:
    return bool(_IN_FILE.fullmatch(name) or FACTORY_NAME.fullmatch(name))


def _from_file(path: Path, attribute: str) -> Any:
    """Imports a file, and returns one of its attributes.

    As in a script, the file can import its neighbours. Its `__name__` is not "__main__".
    """
    sys.path.insert(0, str(path.resolve().parent))
    # A file may have the name of a module that is in use, such as `random.py`.
    name = f"{path.stem}.py" if path.stem in sys.modules else path.stem
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return operator.attrgetter(attribute)(module)


def call_factory(name: str) -> tuple[nn.Module, Example | None]:
    """Calls the factory with this name, and returns its module and any example.

    A factory returns a module, or a tuple of that, example args and perhaps kwargs. Its own
    exceptions keep their tracebacks.
    """
    if not is_factory(name):
        raise Error(f"{name} is not of the form package.module:factory or file.py:factory")
    sys.path.insert(0, os.getcwd())  # As `python -m` does, and the installed command does not.
    try:
        found = _IN_FILE.fullmatch(name)
        factory = _from_file(Path(found[1]), found[2]) if found else pkgutil.resolve_name(name)
    except (AttributeError, ImportError) as error:
        raise Error(f"{name} cannot be imported: {error}") from error
    made = factory() if callable(factory) and not isinstance(factory, nn.Module) else factory
    module, *example = made if type(made) is tuple and len(made) in (2, 3) else (made,)
    if not isinstance(module, nn.Module):
        raise Error(f"{name} gives a {type(module).__name__}, not an nn.Module")
    return module, example_of(example[0], example[1] if example[1:] else None) if example else None


def _made_up(wanted: Input, model: nn.Module) -> Any:
    """Integers are ones, which suit a token and a mask alike."""
    if not isinstance(shape := wanted.shape_or_value, list):
        return shape
    like = next((each for each in model.parameters() if each.is_floating_point()), torch.empty(0))
    dtype: Any = like.dtype if wanted.dtype is None else vars(torch).get(wanted.dtype)
    if not isinstance(dtype, torch.dtype):
        raise Error(f"torch has no dtype {wanted.dtype!r}")
    make: Any = torch.randn if dtype.is_floating_point or dtype.is_complex else torch.ones
    try:
        return make(shape, dtype=dtype, device=like.device)
    except (RuntimeError, TypeError) as error:
        reason = str(error).partition("\n")[0]
        raise Error(f"cannot make an --input of {shape} in {dtype}: {reason}") from error


def model_and_example(name: str, inputs: list[Input], training: bool) -> tuple[nn.Module, Example]:
    """The example is made up from `inputs`, if there are any."""
    model, example = call_factory(name)
    if not (training and model.training):  # A mix of modes for training is the factory's choice.
        model.train(training)
    if inputs:
        args = tuple(_made_up(each, model) for each in inputs if each.keyword is None)
        kwargs = {each.keyword: _made_up(each, model) for each in inputs if each.keyword}
        example = Example(args, kwargs)
    if example is None:
        raise Error(
            f"{name} gives no example. Pass one, such as --input 1x3x224x224, or return "
            "(model, example_args) from it"
        )
    return model, example
