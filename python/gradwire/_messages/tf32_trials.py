"""Finds how far TF32 could have moved the results of a record, by replaying it with such errors.

No message says whether its sender used TF32, and no sender could be sure: each library decides for
each call. cuDNN may use it for float32 unless told not to, oneDNN if told to, and matrix products
on an accelerator are often told to.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from gradwire import _C, _torch
from gradwire._capture.recorder.private_writes import PrivateWrites
from gradwire._format import devices
from gradwire._objects.walking import map_instances
from gradwire._replay.agreement import TF32_EPSILON

_CONVOLUTIONS = re.compile(r"aten::.*(conv(olution|\dd|_)|_rnn)")
_PRODUCTS = re.compile(r"aten::(\w*mm|\w*mv|matmul|linear|_trilinear|\w*attention\w*)\b")
# A single number, such as a loss, may by chance hardly move in one trial.
_MOST_TRIALS = 8


class _CoarseOperands(PrivateWrites):
    """Shrinks each operand at random, by as much as cutting it to TF32 could.

    Really rounding it would change nothing for a reader that uses TF32 itself.
    """

    def __init__(self, seed: int, was_accelerated: bool) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)
        self._was_accelerated = was_accelerated
        self.has_changed_any = False

    def run_op(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_product = _PRODUCTS.match(func.name()) is not None

        def coarsen(tensor: Tensor) -> Tensor:
            is_exact = is_product and tensor.is_cpu and not self._was_accelerated
            if is_exact or tensor.dtype != torch.float32 or tensor.layout != torch.strided:
                return tensor
            self.has_changed_any = True
            factors = torch.empty(tensor.shape, dtype=torch.float32, device=_torch.CPU)
            factors.uniform_(1 - TF32_EPSILON, 1, generator=self._generator)
            return torch.empty_like(tensor).copy_(tensor).mul_(factors.to(tensor.device))

        if is_product or _CONVOLUTIONS.match(func.name()):
            args = map_instances(coarsen, args)
        return super().run_op(func, args, kwargs)


class Tf32Trials:
    """Runs a trial only when asked for one more, and shares it among the results."""

    def __init__(self, message: _C.Message, replay: Callable[[], dict[int, Tensor]]) -> None:
        self._message, self._replay = message, replay
        self._trials: list[dict[int, Tensor]] = []

    def _run_trial(self) -> bool:
        """Runs one more trial, and returns False if the record has no op that TF32 would change."""
        mode = _CoarseOperands(len(self._trials), devices.uses_accelerator(self._message))
        try:
            with mode:
                results = self._replay()
            if mode.has_changed_any:
                self._trials.append(
                    {row: mode.as_it_is_now(each.detach()) for row, each in results.items()}
                )
        finally:
            mode.restore()
        return mode.has_changed_any

    def results_for(self, row: int) -> Iterator[Tensor]:
        for index in range(_MOST_TRIALS):
            if index == len(self._trials) and not self._run_trial():
                return
            yield self._trials[index][row]
