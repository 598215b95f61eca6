"""`save`, `load`, and the buffers that `loads` takes."""

import array
import errno
import gc
import io
import mmap
import os
import resource
import signal
import stat

import numpy as np
import pytest
import torch

import gradwire as gw
from support.compare import assert_bit_equal, backpropagate
from support.processes import in_fresh_process
from support.routes import both_routes, capture, leaf, observe, send


def mapped(message):
    memory = mmap.mmap(-1, len(message))
    memory.write(message)
    return memory


BUFFERS = {
    "bytes": bytes,
    "bytearray": bytearray,
    "memoryview": memoryview,
    "unaligned": lambda message: memoryview(bytearray(b"123" + message))[3:],
    "array": lambda message: array.array("B", message),
    "numpy": lambda message: np.frombuffer(message, dtype=np.uint8).copy(),
    "mmap": mapped,
}


@both_routes
@pytest.mark.parametrize("kind", BUFFERS)
def test_loads_takes_any_buffer_and_never_writes_to_it(kind, route):
    x = leaf(300)
    sent, message = send(route, lambda: [(x * 2).relu_(), torch.ones(300)])
    assert type(message) is bytes
    pristine = bytearray(message)
    buffer = BUFFERS[kind](message)
    loaded = gw.loads(buffer)
    assert_bit_equal(loaded, sent)
    backpropagate(loaded)
    with torch.no_grad():
        for tensor in [*loaded, *gw.leaves(loaded).values()]:
            tensor.fill_(7)
    assert bytes(buffer) == pristine


def test_the_buffer_is_free_for_reuse_after_loads():
    tensor = torch.randn(5000)
    buffer = bytearray(gw.dumps(tensor))
    loaded = gw.loads(buffer)
    buffer[:] = bytes(len(buffer))
    buffer.clear()
    assert_bit_equal(loaded, tensor)


def test_a_loaded_tensor_can_be_resized_and_shared():
    first, second = gw.loads(gw.dumps([torch.arange(4), torch.ones(2**20)]))
    assert first.resize_(1000)[:4].tolist() == [0, 1, 2, 3]
    assert second.share_memory_().sum() == 2**20


@pytest.mark.parametrize("data", ["text", None, 5])
def test_loads_refuses_what_is_not_a_buffer(data):
    with pytest.raises(TypeError):
        gw.loads(data)


def load_and_observe(path, **options):
    loaded = gw.load(path, **options)
    return observe(loaded, gw.leaves(loaded))


@both_routes
@pytest.mark.parametrize("use_mmap", [False, True])
def test_a_file_carries_the_graph_to_another_process(route, use_mmap, tmp_path):
    names = {"x": leaf(5, 5)}
    y, options = capture(route, lambda: (names["x"] @ names["x"]).tanh())
    gw.save(y, tmp_path / "y.gw", names=names, **options)
    received = in_fresh_process(load_and_observe, str(tmp_path / "y.gw"), mmap=use_mmap)
    assert_bit_equal(received, observe(y, names))


def test_files_and_messages_are_the_same_bytes(tmp_path):
    path, tensor = tmp_path / "a.gw", torch.randn(9)
    gw.save(tensor, str(path))
    assert_bit_equal(gw.loads(path.read_bytes()), tensor)
    path.write_bytes(gw.dumps(tensor))
    assert_bit_equal(gw.load(path), tensor)


def test_a_file_object_is_used_from_its_position_and_left_open():
    file = io.BytesIO()
    file.write(b"prefix")
    gw.save("first", file)
    gw.save(torch.arange(3), file)
    file.seek(6)
    assert gw.load(file) == "first"
    assert gw.load(file).tolist() == [0, 1, 2]
    assert not file.closed


class Trickle(io.RawIOBase):
    """A stream that cannot seek and moves a few bytes a call, as a raw pipe may."""

    def __init__(self):
        self.content = bytearray()

    def write(self, data):
        piece = bytes(memoryview(data).cast("B")[:1000])
        self.content += piece
        return len(piece)

    def readinto(self, buffer):
        count = min(len(buffer), len(self.content), 777)
        buffer[:count] = self.content[:count]
        del self.content[:count]
        return count


def test_short_reads_and_writes_lose_nothing():
    stream, tensor = Trickle(), torch.randn(50_000)
    gw.save(tensor, stream)
    assert_bit_equal(gw.load(stream), tensor)


def test_a_text_file_is_refused():
    with pytest.raises(TypeError):
        gw.save(1, io.StringIO())


def test_missing_paths_are_the_usual_errors(tmp_path):
    with pytest.raises(FileNotFoundError):
        gw.load(tmp_path / "absent.gw")
    with pytest.raises(FileNotFoundError):
        gw.save(1, tmp_path / "absent" / "a.gw")


def test_a_refused_value_leaves_the_old_file_whole(tmp_path):
    path = tmp_path / "a.gw"
    gw.save("old", path)
    with pytest.raises(gw.GraphError):
        gw.save([torch.ones(10), object()], path)
    assert gw.load(path) == "old"
    assert os.listdir(tmp_path) == ["a.gw"]


def save_past_a_size_limit(path, on_limit):
    signal.signal(signal.SIGXFSZ, on_limit)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    gw.save(torch.ones(100_000), path)


def test_a_failed_write_leaves_the_old_file_whole(tmp_path):
    path = tmp_path / "a.gw"
    gw.save("old", path)
    with pytest.raises(OSError, match=os.strerror(errno.EFBIG)):
        in_fresh_process(save_past_a_size_limit, path, signal.SIG_IGN)
    assert gw.load(path) == "old"
    assert os.listdir(tmp_path) == ["a.gw"]


def test_a_writer_that_is_killed_leaves_the_old_file_whole(tmp_path):
    path = tmp_path / "a.gw"
    gw.save("old", path)
    with pytest.raises(AssertionError, match=f"died with status {-signal.SIGXFSZ}"):
        in_fresh_process(save_past_a_size_limit, path, signal.SIG_DFL)
    assert gw.load(path) == "old"


def test_a_new_file_has_the_usual_permissions(tmp_path):
    (tmp_path / "usual").touch()
    gw.save(1, tmp_path / "a.gw")
    assert (tmp_path / "a.gw").stat().st_mode == (tmp_path / "usual").stat().st_mode


WRITERS = {
    "save": lambda path: gw.save("new", path),
    "save_checkpoint": lambda path: gw.save_checkpoint(path, torch.nn.Linear(1, 1)),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_file_is_on_the_disk_before_it_replaces_another(writer, tmp_path, monkeypatch):
    path, synced = tmp_path / "best.gw", []

    def sync(descriptor):
        status = os.fstat(descriptor)
        synced.append((status.st_ino, gw.load(path) == "old"))

    monkeypatch.setattr(os, "fsync", sync)
    gw.save("old", path)
    assert synced == []
    WRITERS[writer](path)
    assert synced == [(path.stat().st_ino, True), (tmp_path.stat().st_ino, False)]


@pytest.mark.parametrize(("code", "kept"), [(errno.EIO, "old"), (errno.EINVAL, "new")])
def test_a_failed_sync_keeps_the_old_file_unless_none_can_be_had(code, kept, tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(code, os.strerror(code))

    gw.save("old", path := tmp_path / "best.gw")
    monkeypatch.setattr(os, "fsync", fail)
    if kept == "old":
        with pytest.raises(OSError, match=os.strerror(code)):
            gw.save("new", path)
    else:
        gw.save("new", path)
    assert (gw.load(path), os.listdir(tmp_path)) == (kept, ["best.gw"])


@pytest.mark.parametrize("writer", WRITERS)
def test_a_read_only_file_is_not_replaced(writer, tmp_path):
    gw.save("old", path := tmp_path / "best.gw")
    path.chmod(stat.S_IRUSR)
    (link := tmp_path / "latest.gw").symlink_to(path)
    for name in path, link:
        with pytest.raises(PermissionError, match="read-only"):
            WRITERS[writer](name)
    assert (gw.load(path), len(os.listdir(tmp_path))) == ("old", 2)


def mapped_file_at(address):
    with open("/proc/self/maps") as regions:
        for region in regions:
            start, end = (int(bound, 16) for bound in region.split()[0].split("-"))
            if start <= address < end:
                return region.split()[-1]
    return None


def test_mmap_maps_copy_on_write(tmp_path):
    path, tensor = tmp_path / "a.gw", torch.randn(100_000)
    gw.save(tensor, path)
    loaded = gw.load(path, mmap=True)
    gc.collect()
    assert mapped_file_at(loaded.data_ptr()) == str(path)
    assert loaded.data_ptr() % 64 == 0
    loaded.zero_()
    assert_bit_equal(gw.load(path, mmap=True), tensor)


def test_a_mapped_file_can_be_replaced_even_by_its_own_content(tmp_path):
    path, tensor = tmp_path / "a.gw", torch.randn(100_000)
    gw.save(tensor, path)
    loaded = gw.load(path, mmap=True)
    gw.save([loaded], path)
    assert_bit_equal(gw.load(path), [tensor])
    gw.save("short", path)
    path.unlink()
    assert_bit_equal(loaded, tensor)


def test_a_wrong_call_of_save_writes_nothing(tmp_path):
    with pytest.raises(IsADirectoryError):
        gw.save(1, f"{tmp_path}/folder/")
    with pytest.raises(TypeError, match="save does not take replies"):
        gw.save(1, tmp_path / "file", replies=False)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("missing", ["rename", "fchmod"])
def test_a_mount_that_cannot_replace_fails_before_writing(missing, tmp_path, monkeypatch):
    def refuse(*_):
        sizes.extend(each.stat().st_size for each in tmp_path.glob(".*"))
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    path, sizes = tmp_path / "a.gw", []
    gw.save(torch.zeros(3), path)
    monkeypatch.setattr(os, missing, refuse)
    with pytest.raises(OSError, match=r"needs rename and chmod.*open\(path, 'wb'\)") as raised:
        gw.save(torch.ones(3), path)
    assert (raised.value.errno, raised.value.filename, sizes) == (errno.ENOSYS, str(path), [0])
    assert list(tmp_path.iterdir()) == [path]
    assert not gw.load(path).any()
    with open(path, "wb") as file:
        gw.save(torch.ones(3), file)
    assert gw.load(path).all()
