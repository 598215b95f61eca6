"""Starts a worker on this machine, for one Offload."""

import os
import select
import shutil
import subprocess
import sys
import tempfile

import torch

from gradwire._link.transport.address import Address
from gradwire.errors import LinkError

# Importing torch takes this long on no machine, however short the link's timeout is.
_START_SECONDS = 120.0


class LocalWorker:
    """It ends when its standard input closes, so it cannot outlive this process."""

    def __init__(self, timeout: float) -> None:
        self._folder = tempfile.mkdtemp(prefix="gradwire-")
        self.address = Address(os.path.join(self._folder, "worker"), None)
        arguments = self.address, torch.get_num_threads(), timeout
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "gradwire._link.worker.child", *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
            # Ctrl-C is for the user's program, which may go on to recall the weights.
            start_new_session=True,
        )
        try:
            self._wait_until_ready()
        except BaseException:
            self.close()
            raise

    def _wait_until_ready(self) -> None:
        assert self._process.stdout is not None
        poller = select.poll()
        poller.register(self._process.stdout, select.POLLIN)
        if not (poller.poll(_START_SECONDS * 1000) and self._process.stdout.readline()):
            raise LinkError("the worker on this machine did not start: see what it has printed")

    def close(self) -> None:
        with self._process:
            self._process.kill()
        shutil.rmtree(self._folder, ignore_errors=True)
