"""The states of a process's global random generators, as tensors and plain values."""

import importlib.util
import random
import sys
from typing import Any

import torch


def python_states() -> dict[str, Any]:
    """Python's generator, and NumPy's if it is in use. The values can be compared with `==`."""
    states: dict[str, Any] = {"python": random.getstate()}
    if "numpy.random" in sys.modules:
        states["numpy"] = _as_lists(sys.modules["numpy.random"].get_state(legacy=False))
    return states


def random_states() -> dict[str, Any]:
    """The states of `python_states`, of torch's CPU generator, and of an accelerator in use."""
    states = {**python_states(), "cpu": torch.get_rng_state()}
    if (accelerator := torch.accelerator.current_accelerator(check_available=True)) is not None:
        backend = torch.get_device_module(accelerator)
        if getattr(backend, "is_initialized", lambda: True)():
            devices = range(backend.device_count())
            states[accelerator.type] = [backend.get_rng_state(index) for index in devices]
    return states


def restore_random_states(states: dict[str, Any]) -> None:
    """Sets each generator that this process has."""
    random.setstate(states["python"])
    torch.set_rng_state(states["cpu"].cpu())
    if "numpy" in states and importlib.util.find_spec("numpy"):
        importlib.import_module("numpy.random").set_state(states["numpy"])
    if (accelerator := torch.accelerator.current_accelerator(check_available=True)) is not None:
        backend = torch.get_device_module(accelerator)
        for index, state in enumerate(states.get(accelerator.type, [])[: backend.device_count()]):
            backend.set_rng_state(state.cpu(), index)


def _as_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_lists(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value
