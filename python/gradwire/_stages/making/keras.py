"""What Keras 3 layers need beyond being torch modules. Keras itself is never imported here."""

from collections.abc import Iterator
from typing import Any

import torch

from gradwire._objects.keras import is_keras_layer, named_layers
from gradwire.errors import GraphError


class KerasLayers:
    """The Keras layers in a module, which usually has none."""

    def __init__(self, module: torch.nn.Module) -> None:
        # Whether the module is itself a Keras layer, whose `training` flag Keras ignores.
        self.is_block = is_keras_layer(module)
        self.layers: list[Any] = [each for _, each in named_layers(module) if is_keras_layer(each)]
        self.variables = [variable for layer in self.layers for variable in layer.variables]
        for layer in filter(is_keras_layer, module.modules()):
            if not getattr(layer, "built", True):
                raise GraphError(f"the Keras layer {layer.name} is not built: call it once first")
        # Keras runs a frozen block as in inference. Its stage can be unfrozen, so it gets both
        # programs.
        self._frozen = self.is_block and not module.trainable
        self._training: bool | None = None

    def weights(self) -> Iterator[tuple[torch.Tensor, tuple[dict[str, Any], str], bool]]:
        """Each variable's tensor, where Keras keeps it, and whether gradients can ever train it.

        Keras makes a Parameter of moving statistics too, and a stage makes buffers of those.
        """
        learned = {id(each) for layer in self.layers for each in layer._trainable_variables}
        for variable in self.variables:
            yield variable._value, (vars(variable), "_value"), id(variable) in learned

    def prepare(self, training: bool | None) -> None:
        """Unfreezes the layers for a run, which `FunctionalModule.borrowed` undoes.

        With None, the block is to run as a plain call of it does.
        """
        self._training = training
        if self._frozen and training is not None:
            for layer in self.layers:
                vars(layer)["_trainable"] = True

    def call_options(self) -> dict[str, Any]:
        """Keras takes its mode from an argument, where torch has a flag."""
        return {"training": self._training} if self.is_block and self._training is not None else {}
