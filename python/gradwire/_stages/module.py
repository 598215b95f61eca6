"""The Stage module: a tree of weights with the model's names, and the programs that use them."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import nn

from gradwire import _torch
from gradwire._messages.collectors import untag_leaf
from gradwire._messages.parcel import Parcel
from gradwire._objects import registry
from gradwire._objects.kinds import Kind
from gradwire._stages import ties
from gradwire._stages.regions import listed
from gradwire._stages.variants import Variant, choose_variant
from gradwire.errors import FormatError, GraphError

VERSION = 1

_NO_REPLY = "the message holds a stage, whose gradients stay in its own .grad; send those back"


class Part(_torch.ConvertibleModule):
    """Stands where a submodule stood. It holds that module's tensors and mode, and never runs."""

    def __init__(self, class_name: str) -> None:
        super().__init__()
        self._class_name = class_name

    def _name_to_display(self) -> str:
        return f"Part[{self._class_name}]"

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise GraphError(
            f"this {self._class_name} is part of a stage, which runs as one program: it cannot "
            "be called or hooked by itself. Split the model there, and use that stage"
        )

    # A part is never called, so a hook on it would silently never fire.
    forward = _refuse
    register_forward_hook = register_forward_pre_hook = _refuse
    register_backward_hook = _refuse
    register_full_backward_hook = register_full_backward_pre_hook = _refuse


class StagePlan:
    """The fixed part of a stage, which its copies share: its names, its ties and its variants.

    A module is known by its position in `paths`. A tensor's place is its module's position, the
    name of that module's table of parameters or of buffers, and its key in that table.
    """

    def __init__(self, payload: dict[str, Any]) -> None:
        self.payload = payload
        self.arguments: list[str] = list(listed(payload, "arguments"))
        self.tied: dict[str, list[str]] = dict(listed(payload, "tied"))
        self.paths: list[str] = list(listed(payload, "modules"))
        index_of = {path: index for index, path in enumerate(self.paths)}

        def place(name: str) -> tuple[int, str]:
            parent, _, child = name.rpartition(".")
            return index_of[parent], child

        self.children = [place(path) for path in self.paths[1:]]
        self.places: dict[str, tuple[int, str, str]] = {}
        for field, table in ("parameters", _torch.PARAMETERS_KEY), ("buffers", _torch.BUFFERS_KEY):
            for name in listed(payload, field):
                owner, key = place(name)
                self.places[name] = owner, table, key
        self.aliases: dict[str, str] = payload["aliases"]
        self.modes: list[tuple[list[bool], list[Variant]]] = []
        for mode in listed(payload, "modes"):
            variants = [Variant(each) for each in listed(mode, "routes")]
            self.modes.append((list(listed(mode, "training")), variants))
        if len(self.modes) < 2 or any(len(flags) != len(self.paths) for flags, _ in self.modes):
            raise FormatError("a stage's modes do not fit its modules")

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return StagePlan, (Parcel(self.payload),)


class Stage(_torch.ConvertibleModule):
    """A module that runs without its class. `stage` and `split` make one; `load` returns one."""

    def __init__(
        self, plan: dict[str, Any], tensors: dict[str, torch.Tensor], training: list[bool]
    ) -> None:
        super().__init__()
        self._plan = StagePlan(plan)
        parts: list[nn.Module] = [self]
        for (parent, name), path in zip(self._plan.children, self._plan.paths[1:], strict=True):
            parts.append(Part(plan["modules"][path]))
            _torch.children_of(parts[parent])[name] = parts[-1]
        for name, (owner, table, key) in self._plan.places.items():
            if table == _torch.PARAMETERS_KEY and not isinstance(tensors[name], nn.Parameter):
                raise FormatError(f"the stage's {name} is not a parameter")
            if table == _torch.BUFFERS_KEY and not plan["buffers"][name]:
                _, _, non_persistent = _torch.module_tensors(parts[owner])
                non_persistent.add(key)
            vars(parts[owner])[table][key] = tensors[name]
        self._set_training(training)

    @property
    def tied_names(self) -> dict[str, list[str]]:
        """For each tensor that another stage holds too, all its names in the whole model."""
        return dict(self._plan.tied)

    def untie(self) -> Self:
        """Lets this stage train its copies of tied tensors, independently of the other stages.

        It only turns off the check, and copies no tensor that the stages still share.
        """
        self._plan = StagePlan(self._plan.payload | {"tied": {}})
        return self

    @property
    def exit_keys(self) -> list[str]:
        """The keys, in the dict handed on, of the model's outputs that this stage finishes."""
        return list(self._variants(self._parts())[-1].exits)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if _torch.autocasts() and self._plan.payload.get("refuses_autocast") is True:
            raise GraphError(
                "the module's forward gives another result when autocast is on, and its stage has "
                "only the program for when it is off. Call the stage outside torch.autocast"
            )
        parts = self._parts()
        variant, inputs = choose_variant(self._variants(parts), self._bind(args, kwargs))
        tensors = self._tensors(parts)
        if tied := self._plan.tied:
            first_names = self._plan.aliases
            ties.note_run(self, {name: tensors[first_names.get(name, name)] for name in tied})
        output, updates = variant.run(tensors, inputs)
        if updates:
            self._assign(parts, updates)
        return output

    def train(self, mode: bool = True) -> Self:
        """Sets each part's mode as the model's own `train` did, frozen BatchNorm included."""
        if not isinstance(mode, bool):
            raise ValueError("training mode is expected to be boolean")
        self._set_training(self._plan.modes[0 if mode else 1][0])
        return self

    def extra_repr(self) -> str:
        return f"of {self._plan.payload['modules']['']}"

    def _to_payload(self) -> dict[str, Any]:
        """The stage as plain data, tensors and programs."""
        parts = self._parts()
        # A buffer that the forward reassigns may have history, which is no part of the stage.
        tensors = {name: x if x.is_leaf else x.detach() for name, x in self._tensors(parts).items()}
        training, plan = [part.training for part in parts], self._plan.payload
        return {"version": VERSION, "plan": plan, "tensors": tensors, "training": training}

    @classmethod
    def _from_payload(cls, payload: Any) -> Self:
        try:
            if type(payload["version"]) is not int or payload["version"] != VERSION:
                raise FormatError(
                    f"this stage has version {payload['version']!r}; upgrade gradwire to load it"
                )
            plan, tensors = payload["plan"], dict(listed(payload, "tensors"))
            for tensor in tensors.values():
                untag_leaf(tensor, _NO_REPLY)
            for alias, name in plan["aliases"].items():
                tensors[alias] = tensors[name]
            return cls(plan, tensors, listed(payload, "training"))
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise FormatError(f"the message holds a malformed stage: {error!r}") from error

    def _convert_tensors(self, convert: Callable[..., Any], recurse: bool) -> None:
        super()._convert_tensors(convert, recurse)
        # torch converts a tied tensor once for each name, which can untie it.
        parts = self._parts()
        places = ((name, *self._plan.places[name]) for name in self._plan.aliases.values())
        self._assign(parts, {name: vars(parts[at])[table][key] for name, at, table, key in places})

    def _assign(self, parts: list[nn.Module], tensors: dict[str, torch.Tensor]) -> None:
        """Replaces some tensors, given by their first names, under all of their names."""
        for name, (owner, table, key) in self._plan.places.items():
            if (first_name := self._plan.aliases.get(name, name)) in tensors:
                vars(parts[owner])[table][key] = tensors[first_name]

    def _parts(self) -> list[nn.Module]:
        """The stage and its submodules, in the order of the plan's paths."""
        parts: list[nn.Module] = [self]
        for parent, name in self._plan.children:
            part = _torch.children_of(parts[parent]).get(name)
            if type(part) is not Part:
                raise GraphError(
                    f"{self._plan.paths[len(parts)]} was replaced, but a stage runs the program "
                    "that it was made with. Split the model there, and replace that stage"
                )
            parts.append(part)
        return parts

    def _tensors(self, parts: list[nn.Module]) -> dict[str, torch.Tensor]:
        """The parameters and buffers as they are now, a tied one under its first name only."""
        plan = self._plan
        tensors: dict[str, Any] = {}
        try:
            for name, (owner, table, key) in plan.places.items():
                tensors[name] = vars(parts[owner])[table][key]
        except KeyError:
            raise GraphError(f"{name} was removed from the stage, which needs it") from None
        for alias, name in plan.aliases.items():
            if tensors.pop(alias) is not tensors[name]:
                raise GraphError(f"{alias} and {name} were tied when the stage was made: tie them")
        return tensors

    def _set_training(self, flags: list[bool]) -> None:
        for part, flag in zip(self._parts(), flags, strict=True):
            if type(flag) is not bool:
                raise FormatError("a stage's modes are not booleans")
            vars(part)["training"] = flag  # Module.__setattr__ would double the time to load.

    def _variants(self, parts: list[nn.Module]) -> list[Variant]:
        """The variants that were traced for the present mix of train and eval modes."""
        flags = [part.training for part in parts]
        for training, variants in self._plan.modes:
            if training == flags:
                return variants
        usual = self._plan.modes[0 if self.training else 1][0]
        odd = [path for path, a, b in zip(self._plan.paths, flags, usual, strict=True) if a != b]
        raise GraphError(
            f"the stage has no program for this mix of train and eval modes ({', '.join(odd)}). "
            "Call train() or eval() on the whole stage, or set the mix before making it"
        )

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """A call's arguments by name."""
        names = self._plan.arguments
        if len(args) == 1 < len(names) and not kwargs and isinstance(args[0], tuple):
            args = args[0]  # nn.Sequential passes on a single value.
        arguments = dict(zip(names, args, strict=False))
        if len(args) > len(names) or not arguments.keys().isdisjoint(kwargs):
            raise TypeError(f"the stage takes {', '.join(names)} by position, each once")
        return arguments | kwargs


_KIND = Kind("stage", lambda x: (None, x._to_payload()), lambda _, x: Stage._from_payload(x))
registry.add_kind(Stage, _KIND)
