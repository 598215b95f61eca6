"""Connects to a worker: one that is listening, one over ssh, or a new one on this machine."""

from typing import NamedTuple

import torch

from gradwire._offload.proxy import WorkerProxy
from gradwire._sessions import ssh
from gradwire._sessions.children.environment import Python
from gradwire._sessions.children.process import ChildProcess
from gradwire._transport.address import AddressLike, parse_address
from gradwire._transport.settings import ConnectionOptions, settings_for_ops


class Target(NamedTuple):
    """The arguments of `offload` that say which worker it uses, and how."""

    address: AddressLike | None
    python: Python
    device: torch.device | str | None
    synchronous: bool
    options: ConnectionOptions

    def connect(self, may_start: bool = True) -> WorkerProxy:
        address, settings = self.address, settings_for_ops(self.options)
        # Only this user can open the socket of a worker that is started here, so it has no token.
        private = settings_for_ops(self.options | {"token": None, "tls": None})
        if isinstance(address, str) and address.startswith(ssh.PREFIX):
            address = ssh.SshAddress.parse(address, self.python, self.device, may_start)
            return WorkerProxy(address, private, self.synchronous)
        if address is not None:
            if self.python is not None or self.device is not None:
                raise ValueError(
                    f"the worker at {address} has chosen its Python and its device. python= and "
                    "device= are for an ssh:// address, or for none"
                )
            return WorkerProxy(parse_address(address), settings, self.synchronous)
        child = ChildProcess(
            "the worker on this machine",
            "gradwire._offload.worker.child",
            [self.device or "cpu", torch.get_num_threads(), settings.timeout],
            timeout=settings.timeout,
            python=self.python,
        )
        try:
            worker = WorkerProxy(child, private, self.synchronous)
        except BaseException:
            child.close()
            raise
        worker.after_close = child.close
        return worker
