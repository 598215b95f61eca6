"""What Keras 3 layers need beyond being torch modules. Keras itself is never imported here."""

from collections.abc import Iterator
from typing import Any

import torch

from gradwire._objects.keras import is_keras_layer, named_layers
from gradwire.errors import GraphError


class KerasLayers:
    """The Keras layers in a module, which usually has none.

    If the module that becomes a stage is itself a Keras layer or model, it is called a block.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        # Keras ignores a block's `training` flag, and takes the mode from an argument.
        self.is_block = is_keras_layer(module)
        self.layers: list[Any] = [each for _, each in named_layers(module) if is_keras_layer(each)]
        # A layer also lists the variables of the layers inside it.
        self.variables = list({id(x): x for layer in self.layers for x in layer.variables}.values())
        # Only those that torch knows of are checked. An unused layer inside one is never built.
        for layer in filter(is_keras_layer, module.modules()):
            if not getattr(layer, "built", True):
                raise GraphError(f"the Keras layer {layer.name} is not built: call it once first")
        # Keras runs a frozen block as in inference, even with training=True. The user may unfreeze
        # its stage, so train mode and eval mode are traced as after `block.trainable = True`.
        self._frozen = self.is_block and not module.trainable
        self.call_options: dict[str, Any] = {}  # The arguments that give a block its mode.

    def weights(self) -> Iterator[tuple[torch.Tensor, tuple[dict[str, Any], str], bool]]:
        """Each variable's tensor, the dict and key that hold it, and whether it is learned.

        A learned variable was created as trainable, and stays in `_trainable_variables` while it is
        frozen. Keras makes Parameters of the others too, such as moving statistics, but a stage
        makes buffers of them.
        """
        learned = {id(each) for layer in self.layers for each in layer._trainable_variables}
        for variable in self.variables:
            yield variable._value, (vars(variable), "_value"), id(variable) in learned

    def training_rules(self) -> list[str]:
        """The names of the variables and layers that have a regularizer or a constraint."""
        names = [each.path for each in self.variables if each.regularizer or each.constraint]
        return names + [each.name for each in self.layers if each.activity_regularizer]

    def prepare(self, training: bool | None) -> None:
        """Sets the mode of a run, and unfreezes a frozen block until `borrowed` ends.

        If `training` is None, the run is to be a plain `block(x)`, so nothing is unfrozen.
        """
        self.call_options = {"training": training} if self.is_block and training is not None else {}
        if self._frozen and training is not None:
            for layer in self.layers:
                vars(layer)["_trainable"] = True
