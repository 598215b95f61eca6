"""A server's gradients, kept apart by whom they are for, and the optimizer that applies them."""

from collections.abc import Iterator

import torch

from gradwire._link.client.passes import Group
from gradwire._link.protocol import frames as protocol
from gradwire._link.server.turns import Turns
from gradwire.errors import GraphError


class Account(Group):
    """What one pass, or one client, has accumulated here and on the servers further down."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        # The ledger's step count when the first gradient came, or None if none has.
        self.steps: int | None = None
        self.whole = True
        # Of a pass: the account of the client that it belongs to.
        self.client: Account | None = None
        self.stored: dict[torch.Tensor, torch.Tensor | None] = {}


class Ledger:
    """The caller holds the server's lock.

    One account at a time has its gradients in the parameters' `.grad`. So the real backward runs,
    with its hooks and any DistributedDataParallel, and a single client never pays for a swap.
    """

    def __init__(self, optimizer: torch.optim.Optimizer | None, manual: bool, turns: Turns) -> None:
        self.accounts: dict[int, Account] = {}
        self.steps = 0
        self._optimizer = optimizer
        self._manual = manual
        self._turns = turns
        self._current: Account | None = None

    def open(self, pass_number: int, client_number: int) -> tuple[Account, Account]:
        """The accounts of a backward that is about to accumulate."""
        for number in (pass_number, client_number):
            if number not in self.accounts:
                self.accounts[number] = Account(number)
        this_pass, client = self.accounts[pass_number], self.accounts[client_number]
        this_pass.client = client
        return this_pass, client

    def credit(self, this_pass: Account, client: Account, caller: int) -> None:
        """Directs the coming backward into the account that the next step will apply."""
        account = client if self._manual else this_pass
        self._turns.resume(caller, account)
        if self._optimizer is not None:
            if account.steps is None:
                account.steps = self.steps
            self._make_current(account)

    def settle(self, kind: int, number: int, flags: int, fields: bytes) -> int:
        """Serves END_PASS or STEP: checks here, settles further down, and only then steps."""
        scale = protocol.unpack(protocol.STEP_FIELDS, fields)[0] if kind == protocol.STEP else 1.0
        outcome = 0
        if self._optimizer is not None:
            outcome = protocol.MANUAL if self._manual else protocol.AUTOMATIC
        account = self.accounts.get(number)
        if account is None:
            return outcome
        try:
            due = account.steps is not None
            if due:
                self._check(account)
                self._make_current(account)
            if due and scale != 1.0 and not self._all_finite():
                outcome |= protocol.OVERFLOW
            else:
                outcome |= account.settle(kind, flags, fields)
            if flags & protocol.CHECK_ONLY:
                return outcome
            if due and not outcome & protocol.OVERFLOW:
                self._step(scale)
        except BaseException:
            self.discard(number)
            raise
        self._close(account)
        return outcome

    def discard(self, number: int) -> None:
        account = self.accounts.get(number)
        if account is not None:
            if account.client is not None and self._manual:
                account.client.whole = False
            self._close(account)

    def _check(self, account: Account) -> None:
        if not account.whole:
            raise GraphError(
                "a backward pass failed part-way, so the server has dropped this client's "
                "gradients in place of applying them"
            )
        if account.steps != self.steps:
            raise GraphError(
                "another client's step changed the weights that these gradients were computed "
                "against, so the server has dropped them"
            )

    def _step(self, scale: float) -> None:
        assert self._optimizer is not None
        self.steps += 1
        if scale != 1.0:
            for gradient in self._gradients():
                gradient.div_(scale)
        try:
            self._optimizer.step()
        finally:
            self._turns.clear()

    def _close(self, account: Account) -> None:
        del self.accounts[account.number]
        account.discard()
        account.stored = {}
        if account is self._current:
            self._current = None
            for parameter in self._parameters():
                parameter.grad = None
        self._turns.drop(account)

    def _make_current(self, account: Account) -> None:
        if account is not self._current:
            if self._current is not None:
                self._current.stored = {each: each.grad for each in self._parameters()}
            stored, account.stored, self._current = account.stored, {}, account
            for parameter in self._parameters():
                parameter.grad = stored.get(parameter) if stored else None

    def _parameters(self) -> Iterator[torch.Tensor]:
        assert self._optimizer is not None
        for group in self._optimizer.param_groups:
            yield from group["params"]

    def _gradients(self) -> Iterator[torch.Tensor]:
        return (each.grad for each in self._parameters() if each.grad is not None)

    def _all_finite(self) -> bool:
        return all(
            (gradient.coalesce().values() if gradient.is_sparse else gradient).isfinite().all()
            for gradient in self._gradients()
        )
