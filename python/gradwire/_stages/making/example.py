"""The example arguments, and which of their sizes are free."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch

from gradwire._objects.arrays import refuse_symbolic
from gradwire._objects.signatures import positional_names
from gradwire._stages.patterns import Pattern
from gradwire.errors import GraphError

Place = tuple[int, int]  # The number of a tensor among the arguments, and one of its dimensions.
Corner = frozenset[Place]  # The free sizes that are 1.

LITERALS = (type(None), bool, int, float, complex, str, bytes, torch.dtype)


@dataclasses.dataclass(frozen=True)
class Example:
    arguments: dict[str, Any]
    positional: list[str]  # The names of those that the module is given by position.
    names: list[str]  # For each tensor, in the order of the arguments.
    tensors: list[torch.Tensor]
    free: set[Place]
    required: set[Place]  # The free sizes that the module must not fix.
    doubled: list[str]  # The free sizes that the user's example has at 1.

    def call_arguments(self, tensors: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The example's args and kwargs, with other tensors in them."""
        kwargs = self.named_arguments(tensors)
        return [kwargs.pop(name) for name in self.positional], kwargs

    def named_arguments(self, tensors: Sequence[Any]) -> dict[str, Any]:
        supply, items = iter(tensors), self.arguments.items()
        return {name: _refill(value, name, lambda *_: next(supply)) for name, value in items}

    def pattern(self, tensors: Sequence[Pattern]) -> Pattern:
        return _pattern(self.arguments, iter(tensors))

    def size_name(self, place: Place) -> str:
        return f"{self.names[place[0]]}.shape[{place[1]}]"

    def corner_name(self, corner: Corner) -> str:
        return " and ".join(f"{self.size_name(place)} is 1" for place in sorted(corner))

    def fixed(self) -> Self:
        """The example with no free size."""
        return dataclasses.replace(self, free=set(), required=set())

    def with_ones(self, places: Corner) -> Self:
        """The example with these sizes fixed at 1."""
        tensors = list(self.tensors)
        for index, dimension in places:
            tensors[index] = tensors[index].narrow(dimension, 0, 1)
        tensors = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
        return dataclasses.replace(self, tensors=tensors, free=self.free - places, required=set())


def make_example(
    forward: Callable[..., Any], args: Any, kwargs: Mapping[str, Any], free: Any
) -> Example:
    args = tuple(args) if type(args) in (tuple, list) else (args,)
    positional = positional_names(forward, len(args))
    arguments = dict(zip(positional, args, strict=True)) | dict(kwargs)
    found: dict[str, torch.Tensor] = {}
    owners: list[str] = []  # For each tensor, the argument that holds it.
    for argument, value in arguments.items():
        _refill(value, argument, found.setdefault)
        owners += [argument] * (len(found) - len(owners))
    names, tensors = list(found), [tensor.detach() for tensor in found.values()]
    if free is None:
        places, required = _batch_places(tensors)
    else:
        places = required = _named_places(free, positional, owners, tensors)
    doubled = []
    for index, dimension in sorted(places):
        size = tensors[index].shape[dimension]
        if size == 0:
            raise ValueError(f"the example's {names[index]} is empty")
        if size == 1:  # torch.export takes a size of 1 for a constant.
            tensors[index] = torch.cat([tensors[index]] * 2, dimension)
            doubled.append(f"{names[index]}.shape[{dimension}]")
    return Example(arguments, positional, names, tensors, places, required, doubled)


def _batch_places(tensors: list[torch.Tensor]) -> tuple[set[Place], set[Place]]:
    """The first size of the first tensor, and the sizes in other tensors that may be the same."""
    first = next((index for index, tensor in enumerate(tensors) if tensor.dim()), None)
    if first is None:
        return set(), set()
    batch = tensors[first].shape[0]
    places = {(first, 0)}
    for index, tensor in enumerate(tensors[first + 1 :], first + 1):
        if batch in tensor.shape[: 1 if batch == 1 else None]:
            places.add((index, tensor.shape.index(batch)))
    return places, {(first, 0)}


def _named_places(
    free: Any, positional: list[str], owners: list[str], tensors: list[torch.Tensor]
) -> set[Place]:
    places = set()
    requests = free.items() if isinstance(free, Mapping) else [(None, free)]
    for key, dimensions in requests:
        name = positional[key] if isinstance(key, int) and key < len(positional) else key
        for dimension in dimensions:
            found = {
                (index, dimension % tensor.dim())
                for index, tensor in enumerate(tensors)
                if name in (None, owners[index]) and -tensor.dim() <= dimension < tensor.dim()
            }
            if not found:
                where = "the example" if key is None else f"the argument {key!r}"
                raise ValueError(f"free= names dimension {dimension}, which {where} does not have")
            places |= found
    return places


# These two walks must agree with `patterns.match`, so they do not use `_objects.walking`: a stage
# takes any Mapping as a dict, and refuses dataclasses, sets and other containers.
def _refill(value: Any, name: str, convert: Callable[[str, torch.Tensor], Any]) -> Any:
    """The value with `convert(name, tensor)` in place of each tensor."""
    if isinstance(value, torch.Tensor):
        return convert(name, value)
    if isinstance(value, Mapping):
        return {key: _refill(item, f"{name}[{key!r}]", convert) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_refill(item, f"{name}[{at}]", convert) for at, item in enumerate(value)]
        return getattr(value, "_make", type(value))(items)
    if not isinstance(value, LITERALS):
        refuse_symbolic(value)
        raise GraphError(
            f"{name} is a {type(value).__name__}. A stage takes torch tensors and plain values, "
            "in lists, tuples and dicts"
        )
    return value


def _pattern(value: Any, tensors: Iterator[Pattern]) -> Pattern:
    if isinstance(value, torch.Tensor):
        return next(tensors)
    if isinstance(value, Mapping):
        items = {key: _pattern(item, tensors) for key, item in value.items()}
        return {"kind": "dict", "items": items}
    if isinstance(value, list | tuple):
        return {"kind": "list", "items": [_pattern(item, tensors) for item in value]}
    return {"kind": "constant", "value": value}
