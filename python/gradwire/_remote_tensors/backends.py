"""torch's global settings that choose kernels, such as TF32. A worker uses its client's.

A plan names the settings that its op depends on. The callback reads those as the op is queued, so
a setting that holds only inside a `with` block reaches exactly the ops of that block.
"""

from collections.abc import Callable
from typing import Any

import torch

from gradwire import _torch

Getter = Callable[[], Any]

_BY_WORD: dict[tuple[str, ...], list[tuple[str, ...]]] = {
    ("mm", "linear", "matmul", "attention", "lstm", "gru", "rnn"): [
        ("fp32_precision", "cuda", "matmul"),
        ("fp32_precision", "mkldnn", "matmul"),
    ],
    ("conv", "lstm", "gru", "rnn", "batch_norm"): [
        ("fp32_precision", "cuda", "conv"),
        ("fp32_precision", "cuda", "rnn"),
        ("fp32_precision", "mkldnn", "conv"),
        ("cudnn_enabled",),
        ("cudnn_deterministic",),
        ("cudnn_benchmark",),
    ],
    ("attention",): [
        (f"{backend}_sdp_enabled",) for backend in ("flash", "mem_efficient", "cudnn", "math")
    ],
}
_ACCESSORS: dict[str, tuple[Getter, Callable[[Any], None]]] = {
    ".".join(each): _torch.backend_setting(*each) for group in _BY_WORD.values() for each in group
}
# torch.get_deterministic_debug_mode is Python, so C watches these two builtins in its place. When
# either changes, the client sends that mode.
_DETERMINISM = {"determinism": _torch.is_deterministic, "warn_only": _torch.only_warns}
_ACCESSORS |= {name: (x, torch.set_deterministic_debug_mode) for name, x in _DETERMINISM.items()}
_NAMES = {getter: name for name, (getter, _) in _ACCESSORS.items()}


def getters_for(op_name: str) -> tuple[Getter, ...]:
    """For an op that is neither a view nor pointwise."""
    groups = (group for words, group in _BY_WORD.items() if any(x in op_name for x in words))
    names = [*_DETERMINISM, *(".".join(each) for group in groups for each in group)]
    return tuple(_ACCESSORS[name][0] for name in names)


def describe(getter: Getter, value: Any) -> tuple[str, Any]:
    """The arguments of the op that changes a setting on the worker."""
    name = _NAMES[getter]
    if name in _DETERMINISM:
        return "determinism", torch.get_deterministic_debug_mode()
    return name, value


# On a worker: the values that sessions have given the process, and those that it had before.
_current: dict[str, Any] = {}
_original: dict[str, Any] = {}


def apply(settings: dict[str, Any]) -> None:
    """A worker's sessions take turns. This makes one session's settings the process's."""
    for name, value in (_original | settings).items() - _current.items():
        getter, setter = _ACCESSORS[name]
        _original.setdefault(name, describe(getter, getter())[1])
        setter(value)
        _current[name] = value


def change(settings: dict[str, Any], name: str, value: Any) -> None:
    """The op with which a client changes one. A value that torch refuses is not kept."""
    apply(settings | {name: value})
    settings[name] = value
