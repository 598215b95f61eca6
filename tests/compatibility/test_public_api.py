"""The public API only grows. public_api.txt pins it; as a program, this prints the present one."""

import inspect
from functools import cached_property
from pathlib import Path

import gradwire as gw


def signature(function):
    """Without annotations, which may be refined."""
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([item.replace(annotation=item.empty) for item in parameters])


def public_bases(cls):
    """A base that gradwire does not export stands for its own bases. Its methods are listed."""
    for base in cls.__bases__:
        if base.__module__.startswith("gradwire.") and base.__name__ not in gw.__all__:
            yield from (name for name in public_bases(base) if name != "object")
        elif not base.__name__.startswith("_"):
            yield base.__name__


def describe_class(name, cls):
    yield f"class {name}({', '.join(public_bases(cls))})"
    if hasattr(cls, "_fields"):
        yield from (f"{name}.{field} = {cls._field_defaults[field]}" for field in cls._fields)
        return
    own = [base for base in cls.__mro__ if base.__module__.startswith("gradwire.")]
    for attribute in sorted({attribute for base in own for attribute in vars(base)}):
        member = inspect.getattr_static(cls, attribute)
        is_constructor = attribute == "__init__" and name in CONSTRUCTED
        if attribute.startswith("_") and not is_constructor and attribute != "__enter__":
            continue
        if isinstance(member, property | cached_property):
            yield f"{name}.{attribute}"
        elif inspect.isroutine(getattr(cls, attribute)):
            yield f"{name}.{attribute}{signature(getattr(cls, attribute))}"


# Users get the other classes' instances from functions.
CONSTRUCTED = {"Parcel", "Remote"}


def public_api():
    for name in [*gw.__all__, "open"]:
        member = getattr(gw, name)
        if inspect.isclass(member):
            yield from describe_class(name, member)
        else:
            yield f"{name}{signature(member)}"


def test_the_public_api_is_the_pinned_one():
    pinned = Path(__file__).with_name("public_api.txt").read_text().splitlines()
    assert list(public_api()) == pinned


if __name__ == "__main__":
    print(*public_api(), sep="\n")
