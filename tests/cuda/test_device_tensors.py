"""Device tensors through the public API.

Each case runs on a stand-in device and driver, in a process of its own, and under
`make test-gpu` on a real GPU.
"""

import contextlib
import ctypes
import io
import os
import tempfile
import warnings

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import gradwire as gw
from gradwire._format import codecs, devices
from support import host_device
from support.c_programs import build_program
from support.compare import assert_bit_equal
from support.processes import in_fresh_process

STREAM = 0x5EED
CASES = []


def case(function):
    CASES.append(function)
    return function


def moved(value, device):
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), value)


def assert_arrived(received, expected, device):
    assert {tensor.device for tensor in pytree.tree_leaves(received)} == {device}
    assert_bit_equal(moved(received, "cpu"), moved(expected, "cpu"))


def samples():
    special = torch.randn(1000).relu()
    special[:4] = torch.tensor([torch.inf, -torch.inf, torch.nan, -0.0])
    dtypes = [torch.bool, torch.half, torch.bfloat16, torch.double, torch.int64, torch.cdouble]
    return {
        "large": torch.randn(1_100_003).relu(),
        "dense": torch.randn(3000),
        "special": special,
        "scalar": torch.tensor(3.0),
        "empty": torch.empty(0, 3),
        **{str(dtype): (torch.randn(9001).relu() * 4).to(dtype) for dtype in dtypes},
    }


@case
def every_codec_gives_the_values_that_the_cpu_gives(device):
    on_cpu = samples()
    on_device = moved(on_cpu, device)
    for codec in codecs.NAMES:
        from_cpu = gw.dumps(on_cpu, graph=False, codec=codec)
        from_device = gw.dumps(on_device, graph=False, codec=codec)
        expected = gw.loads(from_cpu)
        assert abs(len(from_device) - len(from_cpu)) <= 128  # The device's name.
        assert_arrived(gw.loads(from_device), expected, device)
        assert_arrived(gw.loads(from_cpu, map_location=device), expected, device)
        assert_bit_equal(gw.loads(from_device, map_location="cpu"), expected)


@case
def files_and_streams(device):
    sent = moved(samples(), device)
    with tempfile.TemporaryDirectory() as folder:
        for codec in None, "sparse":
            gw.save(sent, f"{folder}/x.gw", codec=codec, key=b"sixteen bytes of key")
            for options in {}, {"mmap": True}, {"key": b"sixteen bytes of key"}:
                assert_arrived(gw.load(f"{folder}/x.gw", **options), sent, device)


@case
def views_and_overlaps(device):
    x, y, z, wide = (torch.randn(200, 300).relu().to(device) for _ in range(4))
    sent = [x.t(), x[3:], y[1:, 5::2], z.view(-1)[7:], wide[::3, 5:200:2]]
    for codec in None, "sparse":
        received = gw.loads(gw.dumps(sent, codec=codec))
        assert_arrived(received, sent, device)
        assert received.pop().is_contiguous()
        assert [each.stride() for each in received] == [each.stride() for each in sent[:-1]]
        received[1].fill_(7)
        assert (received[0][:, 3:] == 7).all()


@case
def threads_share_a_transfer(device):
    x = torch.randn(3_000_000).relu().to(device)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        for codec in None, "sparse":
            assert_arrived(gw.loads(gw.dumps(x, codec=codec)), x, device)
    finally:
        torch.set_num_threads(threads)


@case
def damage_and_failing_files_are_errors(device):
    class Full(io.BytesIO):
        def write(self, data):
            if self.tell() > 1 << 20:
                raise OSError("full")
            return super().write(data)

    x = torch.randn(2_000_000).to(device)
    blob = gw.dumps(x)
    with pytest.raises(gw.FormatError, match="checksum"):
        gw.loads(blob[:5000] + bytes([blob[5000] ^ 1]) + blob[5001:])
    with pytest.raises(gw.FormatError, match="truncated"):
        gw.load(io.BytesIO(blob[: 5 << 20]))
    with pytest.raises(OSError, match="full"):
        gw.save(x, Full())
    assert_arrived(gw.loads(blob), x, device)


def network(device):
    layers = nn.Linear(16, 200), nn.ReLU(), nn.Dropout(), nn.Linear(200, 40), nn.Tanh()
    return nn.Sequential(*layers).to(device), torch.randn(32, 16).to(device)


def gradients_of(tensors):
    return {name: tensor.grad for name, tensor in dict(tensors).items()}


@case
def graphs_give_the_same_gradients(device):
    model, x = network(device)
    with gw.record(model) as record:
        y = model(x)
    blobs = [gw.dumps(y, model=model, record=each, codec="sparse") for each in (None, record)]
    y.sum().backward()
    expected = gradients_of(model.named_parameters())
    for blob in blobs:
        received = gw.loads(blob)
        received.sum().backward()
        assert_arrived(gradients_of(gw.leaves(received)), expected, device)


@case
def graphs_move_between_devices(device):
    for home, away in (device, torch.device("cpu")), (torch.device("cpu"), device):
        model, x = network(home)
        with gw.record(model) as record:
            y = model(x) + torch.ones(40, device=home)
        blobs = [gw.dumps(y, model=model, record=each) for each in (None, record)]
        y.sum().backward()
        expected = moved(gradients_of(model.named_parameters()), "cpu")
        for blob in blobs:
            with warnings.catch_warnings(action="ignore"):  # A GPU rounds differently.
                received = gw.loads(blob, map_location=away)
            assert received.device == away
            received.sum().backward()
            found = moved(gradients_of(gw.leaves(received)), "cpu")
            torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


@case
def a_reply_returns_to_the_device(device):
    gradient = torch.randn(5000)
    for away in device, "cpu":
        x = torch.randn(5000).to(device).requires_grad_()
        sent = x + 1
        received = gw.loads(gw.dumps(sent, graph=False, codec="bf16"), map_location=away)
        received.backward(gradient.to(away))
        gw.backward(sent, gw.dumps_grads(received, codec="bf16"))
        assert_arrived(x.grad, gradient.bfloat16().float(), device)


@pytest.mark.gpu
@pytest.mark.parametrize("check", CASES)
def test_on_a_gpu(check):
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        check(torch.device("cuda", 0))


@pytest.mark.gpu
@pytest.mark.parametrize("codec", [None, "sparse"])
def test_work_follows_the_current_stream_on_a_gpu(codec):
    x = torch.zeros(1 << 22, device="cuda")
    gw.dumps(x, codec=codec)  # The checks of first use would hide a missing wait.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)
        x[::2] = 1
        assert gw.loads(gw.dumps(x, codec=codec)).sum().item() == x.numel() // 2


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "driver.so"
    return str(build_program(path, "host_driver.c", "-shared", "-fPIC"))


def variable(name, kind=ctypes.c_long):
    """One of those in tests/c/host_driver.h."""
    return kind.in_dll(ctypes.CDLL(devices.DRIVER), f"host_driver_{name}")


def on_stand_in(check, driver):
    torch.manual_seed(0)
    devices.DRIVER = driver
    devices.current_stream = lambda device: STREAM
    # The stand-in device's own ops do not go through the driver's queue, so they cannot wait.
    variable("eager", ctypes.c_int).value = 1
    warnings.simplefilter("error", RuntimeWarning)
    check(host_device.install())


def only_coded_bytes_cross_and_on_the_current_stream(device):
    x = torch.randn(1 << 20).relu().to(device)
    gw.dumps(x, codec="sparse")
    for codec, share in (None, 1), ("sparse", 17 / 32), ("fp16", 1 / 2), ("int8", 33 / 128):
        variable("bytes_moved").value = variable("last_stream").value = 0
        gw.loads(gw.dumps(x, graph=False, codec=codec))
        assert variable("bytes_moved").value == pytest.approx(2 * share * x.nbytes, rel=0.01)
        assert variable("last_stream").value == STREAM
    assert variable("pinnings").value == 1


def assert_falls_back(device, warning):
    x = torch.randn(5000)
    expected = gw.loads(gw.dumps(x, graph=False, codec="int8"))
    with pytest.warns(RuntimeWarning, match=warning) if warning else contextlib.nullcontext():
        blob = gw.dumps(x.to(device), graph=False, codec="int8")
    assert_arrived(gw.loads(blob), expected, device)  # A second warning would be an error.


def a_wrong_kernel_is_not_used(device):
    variable("broken_kernel", ctypes.c_int).value = 8
    assert_falls_back(device, "int8 kernels and the CPU give different bytes")


def a_missing_compiler_is_not_needed(device):
    devices.find_nvrtc = lambda version: "libabsent.so"
    assert_falls_back(device, "kernels do not work.*libabsent.so")


def a_missing_driver_is_not_needed(device):
    devices.DRIVER = "libabsent.so"
    assert_falls_back(device, "transfers do not work.*libabsent.so")


def the_environment_turns_it_off(device):
    os.environ["GRADWIRE_CUDA"] = "0"
    assert_falls_back(device, None)
    assert variable("resources").value == 0


def a_driver_failure_is_an_error(device):
    x = torch.randn(1 << 20).to(device)
    blob = gw.dumps(x)
    for call in lambda: gw.dumps(x), lambda: gw.save(x, io.BytesIO()), lambda: gw.loads(blob):
        variable("calls_to_failure", ctypes.c_int).value = 4
        with pytest.raises(RuntimeError, match=r"CUDA error 999.*injected failure"):
            call()
    assert_arrived(gw.loads(blob), x, device)


DRIVER_CASES = [
    only_coded_bytes_cross_and_on_the_current_stream,
    a_wrong_kernel_is_not_used,
    a_missing_compiler_is_not_needed,
    a_missing_driver_is_not_needed,
    the_environment_turns_it_off,
    a_driver_failure_is_an_error,
]


@pytest.mark.parametrize("check", CASES + DRIVER_CASES)
def test_on_the_stand_in(check, driver):
    in_fresh_process(on_stand_in, check, driver)
