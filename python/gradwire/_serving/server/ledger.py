"""For `step="manual"`: a server's gradients, kept apart by client until that client's step."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gradwire._serving.server.session_state import Account, Holdings
from gradwire._serving.server.weights import ServedWeights
from gradwire._sessions import requests
from gradwire._sessions.turns import ClientScheduler
from gradwire.errors import GraphError


class Ledger:
    """One account at a time has its gradients in the parameters' `.grad`. So the real backward
    runs, with its hooks and any DistributedDataParallel, and a single client never pays for a
    swap."""

    def __init__(self, weights: ServedWeights, turns: ClientScheduler[Any]) -> None:
        self._weights, self._turns = weights, turns
        self._current: Account | None = None

    def account(self, holdings: Holdings, client: int) -> Account:
        if client not in holdings.accounts:
            holdings.check_room_for(client, holdings.accounts)
            holdings.accounts[client] = Account(holdings.name_of(client))
        return holdings.accounts[client]

    def credit(self, account: Account) -> None:
        """Directs the coming backward into the account."""
        if account.steps is None:
            account.steps = self._weights.steps
        self._make_current(account)

    def apply(self, holdings: Holdings, client: int, grad_scale: float, check_only: bool) -> int:
        """Returns a reply's flags. The account ends, unless it has only been checked."""
        if (account := holdings.accounts.get(client)) is None:
            return 0
        is_over = True
        try:
            outcome = self._check_and_step(account, grad_scale, check_only)
            is_over = not check_only
            return outcome
        finally:
            if is_over:
                self.discard(holdings, client, wait=False)

    def _check_and_step(self, account: Account, grad_scale: float, check_only: bool) -> int:
        """Checks here, steps further down, and only then steps here."""
        is_due = account.steps is not None and account.below.is_whole
        if is_due:
            if account.steps != self._weights.steps:
                raise GraphError(
                    "another client's step changed the weights that these gradients were computed "
                    "against, so the server has dropped them"
                )
            self._make_current(account)
            if grad_scale != 1.0 and not all(map(_is_finite, self._gradients())):
                return requests.OVERFLOWED
        outcome = account.below.apply(grad_scale, check_only)
        if is_due and not check_only and not outcome & requests.OVERFLOWED:
            if grad_scale != 1.0:
                for gradient in self._gradients():
                    gradient.div_(grad_scale)
            self._current = None  # The step leaves no gradients.
            self._weights.step()
        return outcome

    def discard(self, holdings: Holdings, client: int, *, wait: bool) -> None:
        """`wait` is until the servers below have done so too."""
        if (account := holdings.accounts.pop(client, None)) is None:
            return
        account.stored = {}
        self._turns.drop(account)
        if account is self._current:
            self._current = None
            self._weights.clear_gradients()
        if wait:
            account.below.clear()
        else:
            account.below.drop()

    def _make_current(self, account: Account) -> None:
        if account is not self._current:
            parameters = self._weights.stepped()
            if self._current is not None:
                self._current.stored = {each: each.grad for each in parameters}
            stored, account.stored, self._current = account.stored, {}, account
            for parameter in parameters:
                parameter.grad = stored.get(parameter) if stored else None

    def _gradients(self) -> Iterator[Tensor]:
        return (each.grad for each in self._weights.stepped() if each.grad is not None)


def _is_finite(gradient: Tensor) -> bool:
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    return bool(torch.isfinite(values).all())
