"""Runs code in another process."""

import contextlib
import faulthandler
import io
import multiprocessing
import os
import pickle
import subprocess
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor

import torch

# The fork server is a new interpreter that imports these and runs nothing. Its children share no
# object with the test, and start in milliseconds where importing torch takes seconds. Making an
# optimizer imports torch._dynamo, which takes as long.
FORK_SERVER = multiprocessing.get_context("forkserver")
FORK_SERVER.set_forkserver_preload(
    ["torch", "numpy", "pytest", "gradwire._messages.public", "torch._dynamo"]
)


def in_fresh_process(function, *args, timeout=120, **kwargs):
    """Returns `function(*args, **kwargs)` from a new process with an unpredictable seed.

    The function must be importable. Arguments and the result travel by `torch.save`, so without
    graphs. An exception is raised again here; a crash or a timeout fails the test.
    """
    results, child_end = FORK_SERVER.Pipe(duplex=False)
    call = pack((function, args, kwargs))
    process = FORK_SERVER.Process(target=_run, args=(call, os.getcwd(), child_end))
    process.start()
    child_end.close()
    try:
        assert results.poll(timeout), f"the process gave no result in {timeout} s"
        result, error = unpack(results.recv_bytes())
    except EOFError:
        process.join(timeout)
        raise AssertionError(f"the process died with status {process.exitcode}") from None
    finally:
        process.kill()
        process.join()
        results.close()
    if error is not None:
        raise error
    return result


@contextlib.contextmanager
def another_process():
    """Yields a function like `in_fresh_process`, whose calls all go to one process.

    A process imports the module of the function that it runs, which can take seconds.
    """
    with ProcessPoolExecutor(1, FORK_SERVER, initializer=torch.seed) as pool:
        yield lambda *call: unpack(pool.submit(_call, pack(call)).result(120))


def _call(call):
    function, *args = unpack(call)
    return pack(function(*args))


def run_python(*arguments, check=True, timeout=120, **options):
    """Runs a new interpreter to its end, and returns the CompletedProcess with its text."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert not check or done.returncode == 0, (
        f"status {done.returncode}\n{done.stdout}{done.stderr}"
    )
    return done


def _run(call, directory, results):
    faulthandler.enable()
    os.chdir(directory)
    torch.seed()
    try:
        function, args, kwargs = unpack(call)
        reply = pack((function(*args, **kwargs), None))
    except BaseException as error:  # pytest's own failures are not Exceptions
        if not isinstance(error, Exception):
            error = AssertionError(repr(error))
        error.add_note(f"In the other process:\n{traceback.format_exc()}")
        reply = pack((None, error))
    results.send_bytes(reply)


def pack(value):
    file = io.BytesIO()
    torch.save(value, file, pickle_protocol=pickle.HIGHEST_PROTOCOL)
    return file.getvalue()


def unpack(data):
    return torch.load(io.BytesIO(data), weights_only=False)
