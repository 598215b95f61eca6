"""The dispatcher's state in this thread: its modes, its keys and autocast."""

from contextlib import AbstractContextManager
from functools import lru_cache, reduce
from operator import or_
from typing import TYPE_CHECKING, Any

from gradwire._torch.lookup import NO_CONTEXT, private

if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
else:
    TorchDispatchMode = private("torch.utils._python_dispatch:TorchDispatchMode", "graphs")

mode_count = private("_len_torch_dispatch_stack", "tensors")
pop_mode = private("_pop_torch_dispatch_stack", "loading a graph")
push_mode = private("_push_on_torch_dispatch_stack", "loading a graph")
exclude_key = private("_dispatch_tls_set_dispatch_key_excluded", "graphs")
LAZY_KEYS = private("DispatchKey.Conjugate", "graphs"), private("DispatchKey.Negative", "graphs")
VIEW_KEY = private("DispatchKey.ADInplaceOrView", "graphs")
autocasts = private("_is_any_autocast_enabled", "gradients")
without_autocast = private("_DisableAutocast", "gradients under autocast")
without_function_modes = private("DisableTorchFunction", "graphs")

_without_modes = private("torch.utils._python_dispatch:_disable_current_modes", "dispatch modes")
_state_on_entry = private("_RestorePythonTLSSnapshot", "recording")
_excluded_keys = private("_dispatch_tls_local_exclude_set", "recording")
_keys = private("DispatchKey.__members__", "recording")
_keys_of = private("_dispatch_keys", "graphs")
_keys_after = private("_dispatch_keyset_full_after", "graphs")
_PYTHON_KEY = private("DispatchKey.Python", "graphs")


def dispatches_in_python(tensor: Any) -> bool:
    return bool(_keys_of(tensor).has(_PYTHON_KEY))


def keys_below_modes(tensors: list[Any]) -> Any:
    """The dispatch keys that choose an op's kernel for these tensors, below all modes."""
    return reduce(or_, map(_keys_of, tensors)) & _keys_after(_PYTHON_KEY)


def unobserved() -> AbstractContextManager[object]:
    """Hides gradwire's own ops from dispatch modes, such as a record that is still open."""
    guard: AbstractContextManager[object] = _without_modes() if mode_count() else NO_CONTEXT
    return guard


def below_autograd() -> bool:
    """Whether an op's kernel or a `__torch_dispatch__` is running, where no tangent is seen."""
    return bool(_excluded_keys().has(VIEW_KEY))


@lru_cache
def _autocast_keys() -> list[Any]:
    return [key for name, key in _keys.items() if name.startswith("Autocast")]


def autocast_keys_on_entry() -> list[Any]:
    """Inside `__torch_dispatch__`: autocast's keys that were on where the op was called."""
    with _state_on_entry():
        excluded = _excluded_keys()
    return [key for key in _autocast_keys() if not excluded.has(key)]
