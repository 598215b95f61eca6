"""Asks a user's unpack hook once for each saved tensor, however many times that is read."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor

from gradwire._torch import activation_checkpoints, saved_hooks


class _AnswerKeeper:
    """Takes a hook's place in one saved tensor, so that the sender's backward gets its answer."""

    def __init__(self, settle: Callable[[Tensor], Tensor], hook: Callable[[Any], Any]) -> None:
        self._settle: Callable[[Tensor], Tensor] | None = settle
        self._hook = hook
        self._answer: Tensor | None = None

    def __call__(self, packed: Any) -> Any:
        if self._settle is not None:
            answer = self._hook(packed)
            if not isinstance(answer, Tensor):
                return answer  # torch has the error for this.
            # With its history, the answer could keep its own node alive.
            self._answer = self._settle(answer.detach() if answer.requires_grad else answer)
            self._settle = None
        return self._answer


def keep_answers(saved_tensors: Iterable[Any], settle: Callable[[Tensor], Tensor]) -> set[Any]:
    """Returns torch's own hooks that unpacking these raw saved tensors may call.

    `settle` turns an answer into a tensor whose values will last.
    """
    pending, exact = list(saved_tensors), set()
    while pending:
        saved = pending.pop()
        hook = saved.unpack_hook
        if hook is None or hook is Tensor.detach or isinstance(hook, _AnswerKeeper):
            continue
        if not activation_checkpoints.is_exact(hook):
            saved_hooks.wrap_unpack_hook(saved, partial(_AnswerKeeper, settle))
        elif hook not in exact:
            exact.add(hook)
            pending += activation_checkpoints.saved_inputs(hook)
    return exact
