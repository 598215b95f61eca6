"""Forks, signals, threads, pipes, odd paths and buffers, and transfers that mangle a file."""

import io
import os
import runpy
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import gradwire as gw
from support import specification as spec
from support.compare import assert_bit_equal
from support.links import PATIENCE, in_thread
from support.processes import in_fresh_process
from support.routes import both_routes, leaf, send

KEY = b"a key that both sides hold"
with_and_without_key = pytest.mark.parametrize("key", [None, KEY], ids=["unsigned", "signed"])


def in_a_fork(function):
    """The exit status of a fork of this process, which an alarm ends if it hangs."""
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.alarm(PATIENCE)
            function()
            status = 0
        finally:
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def fork_after_threaded_copies():
    torch.set_num_threads(2)
    large = torch.from_numpy(np.arange(1 << 21, dtype=np.float32))

    def round_trip():
        assert gw.loads(gw.dumps(large)).numpy().tobytes() == large.numpy().tobytes()

    round_trip()
    return in_a_fork(round_trip)


def test_a_fork_works_after_its_parent_has_used_torchs_threads():
    assert in_fresh_process(fork_after_threaded_copies) == 0


def ids_after_a_fork():
    reading, writing = os.pipe()
    in_a_fork(lambda: os.write(writing, gw.dumps(leaf(2))[32:48]))
    return os.read(reading, 16), gw.dumps(leaf(2))[32:48]


def test_a_fork_does_not_repeat_its_parents_message_ids():
    childs, parents = in_fresh_process(ids_after_a_fork)
    assert childs != parents


def interrupt_soon():
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.1)


def interrupt_a_stalled_pipe(reads):
    reading, writing = os.pipe()
    large = torch.ones(1 << 20)
    with open(reading, "rb") as source, open(writing, "wb", buffering=0) as sink:
        sink.write(gw.dumps(large)[:1000])
        interrupt_soon()
        with pytest.raises(KeyboardInterrupt):
            gw.load(source) if reads else gw.save(large, sink)


@pytest.mark.parametrize("reads", [True, False], ids=["load", "save"])
def test_ctrl_c_ends_a_wait_for_a_pipe(reads):
    in_fresh_process(interrupt_a_stalled_pipe, reads, timeout=PATIENCE)


def interrupt_a_long_replay():
    writer = spec.Writer()
    square = writer.tensor(torch.ones(256, 256), spec.REQUIRES_GRAD)
    slow = spec.Op("aten::matrix_power", (square, 2**30 - 1), flags=spec.GRAD_OFF)
    message = writer.graph([slow] * 20_000)
    gw.loads(gw.dumps(leaf(2).exp()))
    interrupt_soon()
    with pytest.raises(KeyboardInterrupt):
        gw.loads(message)
    assert torch.is_grad_enabled()
    assert gw.loads(gw.dumps(leaf(2).exp())).grad_fn.name() == "ExpBackward0"


def test_ctrl_c_ends_a_replay_and_leaves_torch_as_it_was():
    in_fresh_process(interrupt_a_long_replay, timeout=2 * PATIENCE)


def interrupt_at_any_moment(route, path):
    x = leaf(8)

    def round_trip():
        y, message = send(route, lambda: (x * 2).tanh().sin())
        gw.save(y, path)
        loaded = gw.loads(message)
        loaded.sum().backward()
        return next(iter(gw.leaves(loaded).values())).grad

    expected = round_trip()
    start = time.perf_counter()
    round_trip()
    duration = time.perf_counter() - start
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for step in range(1, 200):
        try:
            signal.setitimer(signal.ITIMER_REAL, max(duration * step / 200, 1e-6))
            try:
                round_trip()
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt:
            pass
        assert gw.load(path).shape == (8,)
        assert_bit_equal(round_trip(), expected)


@both_routes
def test_ctrl_c_at_any_moment_leaves_the_old_file_and_a_working_library(route, tmp_path):
    in_fresh_process(interrupt_at_any_moment, route, tmp_path / "a.gw")


def test_readers_see_whole_files_while_threads_replace_them(tmp_path):
    path, start = tmp_path / "a.gw", threading.Barrier(4)
    gw.save(torch.zeros(50_000), path)

    def work(number):
        start.wait(PATIENCE)
        mapped = []
        for _ in range(20):
            gw.save(torch.full((50_000 + number,), number), path)
            mapped.append(gw.load(path, mmap=True))
        return all(tensor.eq(len(tensor) - 50_000).all() for tensor in mapped)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))
    assert os.listdir(tmp_path) == ["a.gw"]


@with_and_without_key
@pytest.mark.parametrize("buffering", [0, -1], ids=["raw", "buffered"])
def test_a_pipe_carries_several_messages(buffering, key):
    sent = [torch.randn(300_000), "between", torch.arange(3)]
    reading, writing = os.pipe()

    def write():
        with open(writing, "wb", buffering) as sink:
            for item in sent:
                gw.save(item, sink, key=key)

    writer = in_thread(write)
    with open(reading, "rb", buffering) as source:
        assert_bit_equal([gw.load(source, key=key) for _ in sent], sent)
        with pytest.raises(gw.FormatError, match="empty"):
            gw.load(source, key=key)
    writer.result(PATIENCE)


@with_and_without_key
def test_a_named_pipe_is_written_and_not_replaced(key, tmp_path):
    path, tensor = tmp_path / "pipe", torch.randn(100_000)
    os.mkfifo(path)
    writer = in_thread(gw.save, tensor, path, key=key)
    assert_bit_equal(gw.load(path, key=key), tensor)
    writer.result(PATIENCE)
    assert path.is_fifo()


@with_and_without_key
def test_a_pipe_that_is_not_ready_is_not_called_truncated(key):
    reading, writing = os.pipe2(os.O_NONBLOCK)
    with open(reading, "rb", 0) as source, open(writing, "wb", 0) as sink:
        with pytest.raises(BlockingIOError):
            gw.save(torch.ones(1 << 20), sink, key=key)
        with pytest.raises(BlockingIOError):
            gw.load(source, key=key)


class OneByteAtATime:
    """It has only `read` and `write`."""

    def __init__(self):
        self.content = bytearray()

    def write(self, data):
        self.content += data[:1]
        return 1

    def read(self, size):
        return bytes([self.content.pop(0)]) if self.content and size else b""


@with_and_without_key
def test_a_signature_and_checksums_survive_the_shortest_reads_and_writes(key):
    file, tensor = OneByteAtATime(), torch.randn(100)
    gw.save(tensor, file, key=key)
    assert file.content == gw.dumps(tensor, key=key)
    assert_bit_equal(gw.load(file, key=key), tensor)


@pytest.mark.parametrize("name", ["größe 模型 🙂.gw", b"not utf-8 \xff.gw", "n" * 255], ids=ascii)
@pytest.mark.parametrize("use_mmap", [False, True])
def test_any_file_name_and_the_home_folder_work(name, use_mmap, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    path = os.path.join(b"~" if isinstance(name, bytes) else "~", name)
    gw.save(torch.arange(3), path)
    assert os.listdir(tmp_path) == [os.fsdecode(name)]
    assert gw.load(path, mmap=use_mmap).tolist() == [0, 1, 2]


def test_saving_through_a_link_keeps_the_link_and_the_permissions(tmp_path):
    target, link = tmp_path / "target.gw", tmp_path / "latest.gw"
    target.touch(mode=0o600)
    link.symlink_to(target)
    gw.save("new", link)
    assert link.is_symlink()
    assert (gw.load(target), target.stat().st_mode & 0o777) == ("new", 0o600)


@with_and_without_key
@pytest.mark.parametrize(
    "wrap",
    [
        lambda message: memoryview(np.frombuffer(message, np.uint8).repeat(2))[::2],
        lambda message: np.frombuffer(message, np.float32).reshape(1, -1),
        lambda message: io.BytesIO(message).getbuffer(),
    ],
    ids=["strided", "two dimensions of floats", "of a BytesIO"],
)
def test_a_buffer_of_any_shape_is_read_as_its_bytes(wrap, key):
    tensor = torch.randn(5)
    assert_bit_equal(gw.loads(wrap(gw.dumps(tensor, key=key)), key=key), tensor)


TEXT_TRANSFERS = {
    "to Windows": lambda data: data.replace(b"\n", b"\r\n"),
    "unix2dos": lambda data: data.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n"),
    "to Unix": lambda data: data.replace(b"\r\n", b"\n"),
    "to old Macintosh": lambda data: data.replace(b"\n", b"\r"),
    "seven bits": lambda data: bytes(byte & 0x7F for byte in data),
    "Latin-1 to UTF-8": lambda data: data.decode("latin-1").encode(),
    "replaced characters": lambda data: data.decode(errors="replace").encode(),
    "dropped characters": lambda data: data.decode(errors="ignore").encode(),
    "byte order mark": lambda data: data.decode("cp1252", "replace").encode("utf-8-sig"),
    "PowerShell redirection": lambda data: data.decode("latin-1").encode("utf-16"),
}


@with_and_without_key
@pytest.mark.parametrize("transfer", TEXT_TRANSFERS)
def test_a_text_mode_transfer_is_named(transfer, key):
    mangled = TEXT_TRANSFERS[transfer](gw.dumps(torch.randn(50), key=key))
    with pytest.raises(gw.FormatError, match="text-mode"):
        gw.load(io.BytesIO(mangled), key=key)


def test_a_forgery_with_right_checksums_is_refused():
    metadata, data = spec.unseal(gw.dumps(torch.ones(4), key=KEY))
    signature = spec.seal(metadata, data, key=KEY)[-36:-4]
    forged = spec.seal(metadata, bytes(len(data)), key=KEY)
    trailer = forged[-40:-36] + signature
    forged = forged[:-40] + trailer + spec.checksum(trailer)
    assert not gw.loads(forged).any()
    with pytest.raises(gw.FormatError, match="signature is wrong"):
        gw.loads(forged, key=KEY)
    with pytest.raises(gw.FormatError, match="no signature"):
        gw.loads(spec.seal(metadata, data), key=KEY)


def test_wrong_metadata_is_not_parsed_under_a_wrong_signature():
    with pytest.raises(gw.FormatError, match="signature is wrong"):
        gw.loads(spec.seal(b"\xff" * 64, key=b"another key"), key=KEY)


def test_a_free_threaded_python_is_told_so(monkeypatch):
    monkeypatch.setattr(sys, "abiflags", "t")
    with pytest.raises(ImportError, match="free-threaded"):
        runpy.run_path(gw.__file__)
