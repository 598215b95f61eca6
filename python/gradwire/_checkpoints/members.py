"""The things that a checkpoint saves, each of which is checked before any is restored."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from gradwire import _torch
from gradwire._checkpoints import lazy_tensors, references
from gradwire._checkpoints.references import ReferenceDecoder, ReferenceEncoder
from gradwire._remote_tensors import upload_if_remote
from gradwire.errors import GraphError


class Wanted(NamedTuple):
    """The parts of one member that a load restores."""

    values: bool = True
    """A module's weights, or all of another member."""
    gradients: bool = True
    attributes: bool = True
    strict: bool = True


class Member:
    """Any object with `state_dict` and `load_state_dict`; the base of the other kinds."""

    kind = "object"

    def __init__(self, name: str, live: Any) -> None:
        self.name = name
        self.live = live
        self.class_name = type(live).__name__
        self.wanted = Wanted()
        self.warnings: list[str] = []
        self._state: Any = None

    def save(self, encoder: ReferenceEncoder) -> dict[str, Any]:
        saved = {"kind": self.kind, "class": self.class_name, **self._save(encoder)}
        classes, encoder.classes = sorted(encoder.classes), set()
        return saved | {"classes": classes} if classes else saved

    def prepare(self, saved: dict[str, Any], decoder: ReferenceDecoder) -> list[str]:
        """Gets ready to restore, and returns what stands in the way. Changes nothing."""
        # A model may come back as another class, such as a stage, so long as its names fit.
        is_same_class = saved["class"] in (self.class_name, type(self.live).__name__)
        if saved["kind"] != self.kind or not (is_same_class or self.kind == "module"):
            return [f"the file has a {saved['class']}, not a {self.class_name}"]
        unknown = [each for each in saved.get("classes", ()) if each not in decoder.known_classes]
        if names := ", ".join(unknown):
            return [f"it holds {names}, which this run does not use: pass it in allow="]
        if problem := saved.get("problem"):
            return [f"{problem}: load it on as many ranks as saved it, or leave it out with only="]
        problems = [*self._prepare(saved, decoder), *decoder.problems]
        decoder.problems.clear()
        return list(dict.fromkeys(problems))

    def may_fail(self) -> bool:
        """Whether `restore` runs code that `prepare` cannot vouch for."""
        return True

    def backup(self) -> Callable[[], object]:
        """Returns what undoes `restore`."""
        state = references.copy_tensors(self._current_state())
        return lambda: self._load(state)

    def restore(self) -> None:
        self._load(self._state)

    def finish(self) -> None:
        """The steps that cannot fail, which `backup` need not cover."""

    def _current_state(self) -> Any:
        return self.live.state_dict()

    def _load(self, state: Any) -> None:
        self.live.load_state_dict(references.protect_groups(state))

    def _save(self, encoder: ReferenceEncoder) -> dict[str, Any]:
        return {"state_dict": encoder.encode(self._current_state(), self.name)}

    def _prepare(self, saved: dict[str, Any], decoder: ReferenceDecoder) -> Iterator[str]:
        self._state = decoder.decode(saved["state_dict"])
        yield from ()


class GeneratorMember(Member):
    kind = "generator"

    def _current_state(self) -> Any:
        return self.live.get_state()

    def _load(self, state: Any) -> None:
        self.live.set_state(state.cpu())


class ScalerMember(Member):
    """A GradScaler, which may be saved between a backward pass and its step."""

    def finish(self) -> None:
        if self.wanted.gradients:
            _torch.forget_unscaling(self.live)
        # A scaler makes its scale at the first `scale()`, and refuses to step before that.
        if self._device is not None:
            self.live.scale(torch.zeros((), device=self._device))

    def _save(self, encoder: ReferenceEncoder) -> dict[str, Any]:
        if _torch.has_unscaled(self.live):
            raise GraphError(
                f"{self.name} has unscaled the gradients, and a resumed run would unscale them "
                "again. Save before unscale_(), or after step()"
            )
        return super()._save(encoder)

    def _prepare(self, saved: dict[str, Any], decoder: ReferenceDecoder) -> Iterator[str]:
        devices = (each.device for each in decoder.live.objects.values() if torch.is_tensor(each))
        kind = _torch.device_type_of(self.live)
        self._device = next((device for device in devices if device.type == kind), None)
        return super()._prepare(saved, decoder)


def misfit(name: str, saved: Any, live: torch.Tensor) -> Iterator[str]:
    """Yields the reason, if any, why a saved value cannot be copied into a live tensor."""
    if not isinstance(saved, torch.Tensor):
        yield f"{name} is not a tensor in the file"
    elif live.is_meta:
        yield f"{name} is on the meta device, which holds no values"
    elif torch.nn.parameter.is_lazy(live):
        return
    elif saved.shape != live.shape:
        yield f"{name} has shape {list(saved.shape)} in the file, and {list(live.shape)} here"
    elif (saved.dtype, saved.layout) != (live.dtype, live.layout):
        attribute = "dtype" if saved.dtype != live.dtype else "layout"
        yield f"{name} is {getattr(saved, attribute)} in the file, {getattr(live, attribute)} here"
    elif lazy_tensors.is_expanded(live) and not torch.equal(live, saved.to(live.device)):
        yield f"{name} is expanded here, so it cannot be written to: clone it"


def gradient_misfit(name: str, gradient: Any, live: torch.Tensor) -> Iterator[str]:
    """Yields the reason, if any, why a saved gradient cannot be set.

    The tensor's value has been checked already, so only the dtype can differ.
    """
    if gradient is not None and gradient.dtype != live.dtype == getattr(live, "grad_dtype", None):
        yield f"the gradient of {name} is {gradient.dtype} in the file, and {live.dtype} here"


def set_gradient(live: torch.Tensor, gradient: torch.Tensor | None) -> None:
    """Sets `.grad`, in place if it is part of a flat buffer such as a DDP bucket."""
    if gradient is not None and is_in_bucket(live.grad) and gradient.layout == torch.strided:
        assert live.grad is not None
        return lazy_tensors.copy_into(live.grad.detach(), gradient)
    spare, live.grad = lazy_tensors.spare_memory([live.grad]), None
    if gradient is not None:
        gradient = laid_out_as(live, lazy_tensors.read(gradient, live, spare).to(live.device))
        live.grad = upload_if_remote(live, gradient)


def laid_out_as(parameter: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """The tensor with the parameter's strides, which fused optimizers assume of grads and state."""
    if tensor.shape != parameter.shape or {tensor.layout, parameter.layout} != {torch.strided}:
        return tensor
    if tensor.stride() == parameter.stride() or type(tensor) is not torch.Tensor:
        return tensor
    return torch.empty_like(parameter, dtype=tensor.dtype).copy_(tensor.detach())


def is_in_bucket(gradient: torch.Tensor | None) -> bool:
    """Whether a gradient is part of a flat buffer, whose owner relies on its staying there."""
    if gradient is None or references.memory_of(gradient) is None:
        return False
    return gradient.untyped_storage().nbytes() > gradient.nbytes
