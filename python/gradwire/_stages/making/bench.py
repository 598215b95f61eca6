"""What all runs and traces of one module share, so that each starts from the same state."""

from collections.abc import Sequence

import torch

from gradwire._objects.randomness import random_states
from gradwire._stages.making.cuts import parse_cuts
from gradwire._stages.making.example import Example
from gradwire._stages.making.functional_module import FunctionalModule, Mode
from gradwire._stages.making.trials import Tensors
from gradwire.errors import GraphError


class Bench:
    """The module, its example and its cuts, and the dtype and device that it computes in."""

    def __init__(
        self, functional: FunctionalModule, example: Example, after: Sequence[str]
    ) -> None:
        self.functional = functional
        self.example = example
        self.cuts = parse_cuts(functional, after)
        tensors = [*(slot.tensor for slot in functional.slots.values()), *example.tensors]
        floating = [tensor for tensor in tensors if tensor.is_floating_point()]
        reference = (floating or tensors or [torch.empty(0)])[0]
        self.dtype = reference.dtype if floating else torch.get_default_dtype()
        self.device = reference.device
        if any(tensor.is_meta for tensor in tensors):
            raise GraphError("a stage is checked on real values, and meta tensors have none")
        # A stage can be unfrozen later, so it is made as if everything needed a gradient.
        self.unfreezes = True
        # A probe is a run that looks for a branch which the trace did not take. In one, frozen
        # weights stay frozen. Weights that are all zeros, as a gate's or an adapter's are at first,
        # get other values, because they would hide their branch.
        self.is_probing = False
        self.random_states = random_states()
        # Each submodule's `training` flag, in each mode that the stages will have.
        self.flags: dict[Mode, dict[str, bool]] = {
            mode: functional.training_flags(mode) for mode in (True, False)
        }

    def tensors(self, example: Example) -> tuple[Tensors, Tensors]:
        """Fresh copies of an example's tensors and of the module's state, each by name."""
        inputs = dict(zip(example.names, map(torch.clone, example.tensors), strict=True))
        state = self.functional.copy_state()
        slots = self.functional.slots
        weights = [state[name] for name in state if slots[name].is_parameter]
        for tensor in (*inputs.values(), *(() if self.is_probing else weights)):
            if self.unfreezes and (tensor.is_floating_point() or tensor.is_complex()):
                tensor.requires_grad_()
        for weight in weights:
            if self.is_probing and weight.is_floating_point() and not weight.any():
                weight.detach().fill_(0.125)
        return inputs, state
