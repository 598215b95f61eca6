"""The far side of a split model, in a process of its own."""

import contextlib
import multiprocessing
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import nn

import gradwire as gw

Ready = Callable[[str], object]
FarSide = Callable[[Ready], object]
"""Listens, calls its argument with the address, and then serves without end."""


class Server:
    def __init__(self, pipe: Connection, process_id: int) -> None:
        self._pipe, self.process_id = pipe, process_id
        self.address: str = pipe.recv()

    def cpu_time(self) -> float:
        """Seconds that its process has used, on all threads and in the kernel."""
        self._pipe.send(None)
        return self._pipe.recv()


def serve_module(
    make_module: Callable[[], nn.Module],
    make_optimizer: Callable[..., torch.optim.Optimizer] | None,
    ready: Ready,
    **options: Any,
) -> None:
    """Without an optimizer of its own, the module is `trainable`."""
    module = make_module()
    if make_optimizer is None:
        gw.serve(module, 0, trainable=True, ready=ready, **options)
    else:
        gw.serve(module, 0, optimizer=make_optimizer(module.parameters()), ready=ready, **options)


def served_both_ways(
    make_module: Callable[[], nn.Module], make_optimizer: Callable[..., torch.optim.Optimizer]
) -> dict[str, FarSide]:
    return {
        "`trainable=True`": partial(serve_module, make_module, None),
        "`optimizer=`": partial(serve_module, make_module, make_optimizer),
    }


def _run(far_side: FarSide, pipe: Connection) -> None:
    def tell_cpu_times() -> None:
        with contextlib.suppress(EOFError):
            while True:
                pipe.recv()
                pipe.send(time.process_time())

    torch.set_num_threads(1)
    threading.Thread(target=tell_cpu_times, daemon=True).start()
    far_side(pipe.send)


@contextlib.contextmanager
def running(far_sides: Mapping[str, FarSide]) -> Iterator[dict[str, Server]]:
    """Starts each in a new process, which is killed at the end of the block."""
    processes, started = multiprocessing.get_context("spawn"), {}
    with contextlib.ExitStack() as stack:
        for name, far_side in far_sides.items():
            near, far = processes.Pipe()
            process = processes.Process(target=_run, args=(far_side, far), daemon=True)
            process.start()
            far.close()
            started[name] = near, process.pid
            stack.callback(process.join)
            stack.callback(process.kill)
        yield {name: Server(*each) for name, each in started.items()}
