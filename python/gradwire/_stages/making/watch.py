"""Watches a forward for what torch.export would silently lose, such as hooks."""

import contextlib
import linecache
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from gradwire import _torch
from gradwire._objects.randomness import python_states
from gradwire.errors import GraphError

USE_REMOTE = "Keep such a module's code, run it with gw.serve and call it through gw.Remote"

# The beginnings of the file names of code that is not the user's.
_PACKAGES = Path(torch.__file__).parent, Path(__file__).parents[2]
_LIBRARIES = (*(f"{folder}/" for folder in _PACKAGES), "<frozen", "<string>")


def user_line(error: Exception | None = None) -> str:
    """The innermost line outside torch and gradwire, of an error's traceback or of this thread."""
    frames = traceback.extract_tb(error.__traceback__) if error else []
    found = ((x.filename, x.lineno) for x in frames[::-1] if not x.filename.startswith(_LIBRARIES))
    if (place := next(found, None) if error else _torch.user_line()) is None:
        return "a line inside torch"
    text = linecache.getline(place[0], place[1] or 0).strip()
    return "{}:{}".format(*place) + (f" ({text})" if text else "")


def call_name(function: Callable[..., Any]) -> str:
    """A name such as "relu", or "data.__get__" for a property."""
    name: str = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        return f"{getattr(getattr(function, '__self__', None), '__name__', '')}.{name}"
    return name


class CallWatcher(TorchFunctionMode):
    """Refuses the calls that a trace cannot hold, and lists the others."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[str] = []
        self.node_read_at: str | None = None
        self._data: dict[int, tuple[Any, Any]] = {}  # A tensor and its `.data`, by the latter's id.

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = call_name(func)
        if name in ("register_hook", "register_post_accumulate_grad_hook"):
            hook = getattr(args[-1], "__qualname__", None) or repr(args[-1])
            raise GraphError(
                f"a stage cannot carry the hook {hook}, registered at {user_line()}. "
                "Write it as an autograd.Function, which a stage does carry"
            )
        if name == "data.__set__":
            if self._data.get(id(args[1]), [None])[0] is args[0]:
                return None  # The end of `weight.data *= mask`.
            raise GraphError(
                f"a stage cannot carry the assignment to .data at {user_line()}. "
                "Use copy_() under no_grad"
            )
        if func in (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward):
            raise GraphError(f"the module runs autograd itself at {user_line()}. {USE_REMOTE}")
        if name == "grad_fn.__get__":
            self.node_read_at = user_line()
        if not name.endswith("__get__") and name not in ("size", "dim"):
            self.calls.append(name)
        result = self.run(name, func, args, kwargs or {})
        if name == "data.__get__":
            self._data[id(result)] = args[0], result
        return result

    def run(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)


@contextlib.contextmanager
def watched() -> Iterator[CallWatcher]:
    """Runs a real forward under a CallWatcher.

    A hook on a grad_fn makes no torch call, so it is detected by the new handle that it takes.
    """
    handle_count = RemovableHandle.next_id
    with CallWatcher() as watch:
        yield watch
    if watch.node_read_at and RemovableHandle.next_id != handle_count:
        raise GraphError(f"a stage cannot carry the hook on the grad_fn at {watch.node_read_at}")


@contextlib.contextmanager
def forbid_python_draws() -> Iterator[None]:
    before = python_states()
    yield
    after = python_states()
    if any(after[name] != state for name, state in before.items()):
        raise GraphError(
            "the module draws from Python's or NumPy's random generator, and a stage would repeat "
            "one draw for ever. Draw with torch"
        )


@contextlib.contextmanager
def zeroing_padding(model: torch.nn.Module) -> Iterator[bool]:
    """Makes each nn.TransformerEncoder give zeros at padded positions, as its fast path does.

    torch takes that path only in inference, and never in a trace or under a CallWatcher. Yields
    whether any encoder may take it.
    """
    encoders = (each for each in model.modules() if isinstance(each, torch.nn.TransformerEncoder))
    last_layers = [
        each.layers[-1] for each in encoders if getattr(each, "use_nested_tensor", False)
    ]
    with contextlib.ExitStack() as hooks:
        for layer in last_layers:
            hooks.enter_context(layer.register_forward_hook(_zero_padding, with_kwargs=True))
        yield bool(last_layers)


def _zero_padding(layer: torch.nn.Module, args: Any, kwargs: Any, output: torch.Tensor) -> Any:
    padding = kwargs.get("src_key_padding_mask")
    if layer.training or padding is None or kwargs.get("src_mask") is not None:
        return output
    if not padding.any():
        warnings.warn(
            "in inference nn.TransformerEncoder gives zeros at padded positions, and a stage does "
            "not. Give an example with padding, so that gradwire can check whether that matters",
            stacklevel=1,
        )
    return output.masked_fill(padding.bool().unsqueeze(-1), 0)


class ForbidWrites(TorchFunctionMode):
    """Refuses a `train()` that changes tensors, as some LoRA layers' do. A stage's cannot."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = call_name(func)
        in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
        if in_place or name in ("data.__set__", "__setitem__"):
            raise GraphError(
                f"the module's train() changes a tensor at {user_line()}, which a stage's cannot"
            )
        return func(*args, **(kwargs or {}))
