"""A served module: its layers, the tensors that clients see, and the description that says so."""

import functools
import inspect
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradwire import _C, _torch
from gradwire._remote_tensors.optimizers import parameters_of
from gradwire._remote_tensors.sealed import is_sealed
from gradwire._remote_tensors.tensor import RemoteTensor
from gradwire._serving.client import step_counts
from gradwire._serving.client.mirror import PRIVATE_ATTRIBUTES, Mirror, torch_class_named
from gradwire._serving.client.remote import Remote, local_layers
from gradwire._serving.client.steps import is_fixed
from gradwire._serving.description import Description, LayerInfo, TensorInfo, Training
from gradwire._serving.server import functions
from gradwire.errors import GraphError
from gradwire.limits import Limits

# Beside `tensor_bytes`, a client may hold this many times the served weights: gradients, two or
# three tensors of optimizer state, and a step's temporaries.
WEIGHTS_ALLOWANCE = 8
_PLAIN = (type(None), bool, int, float, str)


class ExposedTensor(NamedTuple):
    """A tensor that clients have a handle for."""

    name: str
    tensor: Tensor
    buffer_of: tuple[dict[str, Any], str] | None
    info: TensorInfo
    """What every client is told, whatever has become of the tensor since."""

    def has_changed_shape(self) -> bool:
        """Clients keep the shape that they were told, and a forward may give a buffer another."""
        return self.buffer_of is not None and _geometry(self.current()) != self.info[:3]

    def current(self) -> Tensor:
        """A forward may assign a new tensor to a buffer."""
        return self.tensor if self.buffer_of is None else self.buffer_of[0][self.buffer_of[1]]


def _geometry(tensor: Tensor | None) -> tuple[Any, ...]:
    if tensor is None or tensor.layout != torch.strided:
        return ()
    return tuple(tensor.shape), tensor.stride(), tensor.dtype


class ServedModule:
    def __init__(
        self,
        target: Callable[..., Any],
        optimizer: torch.optim.Optimizer | None,
        training: Training,
        limits: Limits,
        is_spawned: bool,
    ) -> None:
        self._limits, self.shares_state = limits, is_spawned and optimizer is not None
        self.target, self.optimizer, self.training = target, optimizer, training
        self.root = target if isinstance(target, nn.Module) else functions.root_for(target)
        self.named_layers = found = local_layers(self.root)
        self.remotes = [layer for layer in found.values() if isinstance(layer, Remote)]
        self.own_layers = [layer for layer in found.values() if not isinstance(layer, Mirror)]
        own = (each for layer in self.own_layers for each in layer.parameters(recurse=False))
        every = dict.fromkeys([*own, *self.optimized()])
        self.own_parameters = [each for each in every if not isinstance(each, RemoteTensor)]
        self.device = self.own_parameters[0].device if self.own_parameters else _torch.CPU
        self._tied = dict(self._tied_across_cuts())
        self.check_ties()
        if training != Training.NOTHING and any(map(nn.parameter.is_lazy, self.own_parameters)):
            raise ValueError("the module has lazy parameters: run it once before serving it")

    def optimized(self) -> list[Tensor]:
        return [] if self.optimizer is None else list(parameters_of(self.optimizer))

    def buffers_checksum(self) -> int:
        """Of those that a state dict of its own would hold. It is 0 if there are none."""
        checksum = 0
        for layer in self.own_layers:
            _, buffers, transient = _torch.module_tensors(layer)
            for name, each in buffers.items():
                if type(each) is Tensor and each.layout == torch.strided and name not in transient:
                    checksum = zlib.crc32(_C.memory_of(each.detach().cpu().contiguous()), checksum)
        return checksum

    def _tied_across_cuts(self) -> Iterator[tuple[str, Tensor]]:
        trained = self.own_parameters if self.training == Training.CLIENT else self.optimized()
        for path, layer in self.named_layers.items():
            # A stage knows which of its weights another stage holds too.
            if isinstance(getattr(type(layer), "tied_names", None), property):
                named = dict(layer.named_parameters(remove_duplicate=False))
                for name in named.keys() & layer.tied_names:  # type: ignore[operator]
                    if any(named[name] is each for each in trained):
                        yield f"{path}.{name}".lstrip("."), named[name]

    def check_ties(self) -> None:
        if tied := sorted(name for name, each in self._tied.items() if each.requires_grad):
            raise GraphError(
                f"{', '.join(tied)} is tied to a weight of another stage, and this server would "
                "see only part of its gradient. Freeze it here, and there too"
            )

    # The rest needs the servers below, and so waits for the first client.

    def describe_below(self) -> list[Description]:
        """Connects to them. No cached property may do that: in Python 3.11 its lock is shared with
        every other server of this process, which may be the one below."""
        return [remote._mirror().description for remote in self.remotes]

    @functools.cached_property
    def layers(self) -> list[nn.Module]:
        return list(self.root.modules())

    @functools.cached_property
    def exposed(self) -> list[ExposedTensor]:
        found: dict[int, ExposedTensor] = {}
        optimized = {id(each): each for each in self.optimized()}
        for path, layer in self.root.named_modules():
            parameters, buffers, _ = _torch.module_tensors(layer)
            for key, tensor in (*parameters.items(), *buffers.items()):
                if tensor is None or id(tensor) in found:
                    continue
                fixed = is_fixed(tensor) or (key in parameters and self._is_own_fixed(tensor))
                sealed = fixed or is_sealed(tensor) or id(tensor) in optimized
                if sealed or self.training == Training.CLIENT:
                    name = f"{path}.{key}".lstrip(".")
                    place = (buffers, key) if key in buffers else None
                    found[id(tensor)] = _expose(name, tensor, place, sealed, fixed)
        for number, loose in enumerate([x for x in optimized.values() if id(x) not in found]):
            found[id(loose)] = _expose(f"parameter_{number}", loose, None, True, False)
        return list(found.values())

    def _is_own_fixed(self, parameter: Tensor) -> bool:
        """Whether a client's optimizer would wrongly expect to train it."""
        is_plain = not (isinstance(parameter, RemoteTensor) or nn.parameter.is_lazy(parameter))
        is_trainable = parameter.requires_grad and parameter.layout == torch.strided
        return self.training == Training.NOTHING and is_plain and is_trainable

    @functools.cached_property
    def memory_limit(self) -> int:
        """The bytes that one client's own tensors may take."""
        size = sum(each.tensor.nbytes for each in self.exposed if not each.info.is_fixed)
        return min(self._limits.tensor_bytes + WEIGHTS_ALLOWANCE * size, (1 << 63) - 1)

    @functools.cached_property
    def stepped(self) -> list[Tensor]:
        """The parameters whose gradients a step takes, those that it passes down among them."""
        return [x.tensor for x in self.exposed if x.info.sealed and not x.info.is_fixed]

    @functools.cached_property
    def trained(self) -> set[int]:
        """The ids of the parameters that a step will reach."""
        return {id(each.tensor) for each in self.exposed}.union(map(id, self.optimized()))

    def describe(self, below: list[Description], modes: bytes) -> Description:
        places = {id(each.current()): at for at, each in enumerate(self.exposed)}
        places.pop(id(None), None)
        indices = {id(layer): index for index, layer in enumerate(self.layers)}
        pairs = zip(self.layers, modes, strict=True)
        layers = [self._describe_layer(x, bool(mode), indices, places) for x, mode in pairs]
        # The optimizer may hold tensors that no layer has. They become the root's parameters.
        listed = {at for x in layers for at in (*x.parameters.values(), *x.buffers.values())}
        unlisted = {each.name: at for at, each in enumerate(self.exposed) if at not in listed}
        layers[0].parameters.update(unlisted)
        is_manual = self.training == Training.MANUAL or any(each.steps_manually for each in below)
        dtypes = [each.dtype for each in self.own_parameters if each.is_floating_point()]
        dtypes += [dtype for each in below for dtype in each.float_dtypes]
        return Description(
            training=int(self.training),
            layers=layers,
            tensors=[each.info for each in self.exposed],
            float_dtypes=list(dict.fromkeys(dtypes)),
            counts_steps=self.optimizer is not None or any(each.counts_steps for each in below),
            steps_manually=is_manual,
            is_chain=bool(below),
            irregular_keys=self._irregular_keys(below),
            memory_limit=self.memory_limit,
            shares_state=self.shares_state,
        )

    def _describe_layer(
        self, layer: nn.Module, mode: bool, indices: dict[int, int], places: dict[int, int]
    ) -> LayerInfo:
        parameters, buffers, transient = _torch.module_tensors(layer)

        def exposed(table: dict[str, Any]) -> dict[str, int | None]:
            is_open = self.training == Training.CLIENT
            found = {name: each for name, each in table.items() if id(each) in places or is_open}
            return {name: places.get(id(each)) for name, each in found.items()}

        torch_class = _nearest_torch_class(layer)
        attributes = {name: vars(layer).get(name, layer) for name in _setting_names(torch_class)}
        children = _torch.children_of(layer).items()
        return LayerInfo(
            class_name=_torch.display_name(layer),
            torch_class=torch_class.__name__,
            training=mode,
            attributes={name: each for name, each in attributes.items() if _is_plain(each)},
            children={name: indices[id(each)] for name, each in children if each is not None},
            parameters=exposed(parameters),
            buffers=exposed(buffers),
            transient=sorted(transient),
        )

    def _irregular_keys(self, below: list[Description]) -> list[str]:
        if self.training != Training.CLIENT:
            return []
        if found := [key for each in below for key in each.irregular_keys]:
            return found
        usable = {id(each.current()) for each in self.exposed if not each.has_changed_shape()}
        expected = set()
        for path, layer in self.root.named_modules(remove_duplicate=False):
            parameters, buffers, transient = _torch.module_tensors(layer)
            for name, tensor in (*parameters.items(), *buffers.items()):
                if id(tensor) in usable and name not in transient and not is_sealed(tensor):
                    expected.add(f"{path}.{name}".lstrip("."))
        return sorted(self.state_dict().keys() ^ expected)[:10]

    def state_dict(self) -> dict[str, Any]:
        """Without the step counts of the servers below."""
        state = self.root.state_dict().items()
        return {key: each for key, each in state if key.rpartition(".")[2] not in step_counts.KEYS}


def _expose(name: str, tensor: Tensor, buffer_of: Any, sealed: bool, fixed: bool) -> ExposedTensor:
    if not (geometry := _geometry(tensor)):
        raise GraphError(f"{name} is sparse, and a Remote shows only dense weights")
    flags = buffer_of is None, buffer_of is None and tensor.requires_grad, sealed, fixed
    return ExposedTensor(name, tensor, buffer_of, TensorInfo._make((*geometry, *flags)))


def _nearest_torch_class(layer: nn.Module) -> Any:
    """A stage's part has the name of the class that it stands for. DataParallel is skipped, because
    libraries would unwrap a Remote of that class."""
    stands_for = vars(layer).get("_class_name")
    for name in (str(stands_for), *(base.__name__ for base in type(layer).__mro__)):
        found = torch_class_named(name)
        is_like = name == stands_for or isinstance(layer, found)
        if is_like and found not in (nn.Module, nn.DataParallel):
            return found
    return nn.Module


@functools.cache
def _setting_names(torch_class: type[nn.Module]) -> list[str]:
    """Only torch's own settings are exposed. A subclass's attributes may be anything."""
    arguments = inspect.signature(torch_class.__init__).parameters
    names = [*getattr(torch_class, "__constants__", ()), *arguments, *PRIVATE_ATTRIBUTES]
    return [] if torch_class is nn.Module else list(dict.fromkeys(names))


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, list, dict):
        values = value.values() if isinstance(value, dict) else ()
        return all(type(each) in _PLAIN for each in (*value, *values))
    return type(value) in _PLAIN
