"""A variant is a stage's program for one mode and one family of input shapes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gradwire._stages.patterns import Mismatch, match
from gradwire._stages.regions import Body
from gradwire._torch import pytree
from gradwire.errors import GraphError


class Variant:
    """A program with the pattern of its inputs, or a pattern with the reason for refusing it."""

    def __init__(self, payload: dict[str, Any]) -> None:
        self.inputs = payload["inputs"]
        self.refusal: str | None = payload.get("refusal")
        if self.refusal is not None:
            return
        self.exits: list[str] = payload["exits"]
        self._body = Body(payload["body"])
        self._reads: list[str] = payload["reads"]
        self._updates: list[str] = payload["updates"]
        self._constants: list[torch.Tensor] = payload["constants"]
        self._literals: list[Any] = payload["literals"]
        self._dtype: torch.dtype = payload["dtype"]
        self._dtype_source: int | None = payload["dtype_source"]
        self._dtype_refusal: str | None = payload["dtype_refusal"]
        self._positions, self._structure = pytree.tree_flatten(payload["outputs"])

    def run(
        self, state: Mapping[str, torch.Tensor], inputs: Sequence[Any]
    ) -> tuple[Any, dict[str, torch.Tensor]]:
        """Returns the output, and the new tensor for each buffer that the module reassigns."""
        values = [*(state[name] for name in self._reads), *inputs]
        if self._dtype_source is None:
            devices = (value.device for value in values if isinstance(value, torch.Tensor))
            dtype, device = self._dtype, next(devices, None) or torch.get_default_device()
        else:
            dtype, device = values[self._dtype_source].dtype, values[self._dtype_source].device
        if self._dtype_refusal is not None and dtype != self._dtype:
            raise GraphError(
                f"this stage runs in {self._dtype} only, because {self._dtype_refusal}. "
                f"Convert the module to {dtype} before making the stage"
            )
        results = self._body.run([device, dtype, *self._constants, *values])
        updates = dict(zip(self._updates, results, strict=False))
        results = [*results, *self._literals]
        output = self._structure.unflatten([results[position] for position in self._positions])
        return output, updates


def choose_variant(
    variants: Sequence[Variant], arguments: Mapping[str, Any]
) -> tuple[Variant, list[Any]]:
    """Returns the first variant that takes these arguments, and its inputs among them."""
    problem = "the stage has no program"
    for variant in variants:
        inputs: list[Any] = []
        try:
            match(variant.inputs, arguments, inputs, {})
        except Mismatch as mismatch:
            if variant is variants[-1]:  # The most general one explains best what is expected.
                problem = mismatch.explain()
            continue
        if variant.refusal is not None:
            raise GraphError(variant.refusal)
        return variant, inputs
    raise GraphError(problem)
