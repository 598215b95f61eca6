"""Loads a transformers model whose weights only the worker reads."""

import copy
import importlib
import os
import tempfile
from pathlib import Path
from typing import Any

import torch

from gradwire._offload import stored_weights
from gradwire._offload.connecting import Target
from gradwire._offload.offload import Offload, session_for
from gradwire._offload.worker.sources import HUB_PREFIX, Location
from gradwire._sessions.children.environment import Python
from gradwire._transport.address import AddressLike
from gradwire._transport.settings import ConnectionOptions
from gradwire.errors import GraphError

# `from_pretrained` must see these, although a config would take them as its own attributes.
_NOT_FOR_THE_CONFIG = ("dtype", "torch_dtype", "quantization_config")


def offload_pretrained(
    cls: Any,
    name: str | os.PathLike[str],
    address: AddressLike | None = None,
    *,
    python: Python = None,
    device: torch.device | str | None = None,
    fetch_outputs: bool = False,
    synchronous: bool = False,
    **options: Any,
) -> tuple[Any, Offload]:
    """`cls.from_pretrained(name)`, with the whole model on a worker that reads the weights itself.

    The weights never come to this machine. The model's outputs stay on the worker, so losses and
    sampling run there.

    Args:
        cls: A model class of transformers, such as `AutoModelForCausalLM`.
        name: A folder on the worker, or else a model on the Hugging Face hub. With the prefix
            `hf://`, it is always on the hub.
        address: As for `offload`, and so are the next four.
        python: The interpreter or environment of a worker that this call starts.
        device: The device of a worker that this call starts.
        fetch_outputs: Whether what is computed from the model's outputs runs here.
        synchronous: Whether each op is waited for.
        **options: Those of a connection, such as `token` and `timeout`. The worker finds the
            files by `revision`, `subfolder`, `variant`, `local_files_only` and `force_download`,
            and the others go to `from_pretrained`. For a gated model, log in on the worker.

    Returns:
        The model, and its `Offload`.
    """
    if not any(each.__module__.startswith("transformers.") for each in getattr(cls, "__mro__", ())):
        raise TypeError(
            f"offload_pretrained takes a model class of transformers, not {cls!r}. For another "
            "model, use offload(..., weights=)"
        )
    connection: Any = {x: options.pop(x) for x in ConnectionOptions.__annotations__ if x in options}
    if options.get("cache_dir") is not None:
        raise ValueError("the worker downloads, so set HF_HOME for it in place of cache_dir=")
    name = os.fspath(name)
    hub_options = {key: options.pop(key, None) for key in Location._fields[2:]}
    location = Location(name, is_pretrained=True, **hub_options)
    with session_for(Target(address, python, device, synchronous, connection)) as made:
        with stored_weights.opening(made._worker, location) as (weights, configs):
            result = _load(cls, name.removeprefix(HUB_PREFIX), weights, configs, options)
        # With `output_loading_info=True`, the result is a pair. Its weights are remote already, so
        # none is given new values.
        made._move(result[0] if isinstance(result, tuple) else result, {}, fetch_outputs)
    return result, made


def _load(cls: Any, name: str, weights: Any, configs: dict[str, str], options: Any) -> Any:
    """Builds the model from `weights`, a dict of `StoredWeight`s that read as remote tensors."""
    transformers = importlib.import_module("transformers")
    for_model = {key: options.pop(key) for key in _NOT_FOR_THE_CONFIG if key in options}
    with tempfile.TemporaryDirectory() as folder:
        for file in configs.keys() & {"config.json", "generation_config.json"}:
            Path(folder, file).write_text(configs[file], "utf-8")
        if not isinstance(config := options.pop("config", None), transformers.PreTrainedConfig):
            if config is None and "config.json" not in configs:
                raise GraphError(f"{name} has no config.json: pass config=")
            reader = getattr(cls, "config_class", transformers.AutoConfig)
            config, options = reader.from_pretrained(
                config or folder, return_unused_kwargs=True, **options
            )
            options.pop("name_or_path", None)  # The reader has added the temporary folder.
        if options.get("generation_config") is None and configs:
            # An older model has its settings for generation in its config.
            older = {"config_file_name": "config.json", "_from_model_config": True}
            options["generation_config"] = transformers.GenerationConfig.from_pretrained(
                folder, **({} if "generation_config.json" in configs else older)
            )
    if not issubclass(cls, transformers.PreTrainedModel):
        # An auto class refuses a state dict in place of a name, so find the class that it chooses.
        with torch.device("meta"):
            cls = type(cls.from_config(copy.deepcopy(config)))
        # For a multimodal config, that class may be the language model alone.
        config = config if isinstance(config, cls.config_class) else config.get_text_config()
    result = cls.from_pretrained(None, config=config, state_dict=weights, **options, **for_model)
    model = result[0] if isinstance(result, tuple) else result
    # PEFT copies this name into the config of an adapter, to find its base later.
    model.name_or_path = model.config.name_or_path = name
    return result
