"""A worker on an accelerator serves a client whose tensors, to torch, are the CPU's."""

import contextlib
import copy

import pytest
import torch
from torch import nn

from support import host_device
from support.architectures import ARCHITECTURES, loss_of
from support.compare import assert_bit_equal, gradients_of
from support.workers import WorkerProcess, discarding


def on_a_gpu():
    torch.backends.cudnn.allow_tf32 = False
    return "cuda"


def on_the_stand_in():
    """Like a GPU, it lacks the CPU's fused kernels."""

    def missing(*args, **kwargs):
        raise NotImplementedError("this kernel is the CPU's")

    device = host_device.install()
    for name in ("_scaled_dot_product_flash_attention_for_cpu", "mkldnn_rnn_layer"):
        host_device.implement(name, missing)
        host_device.implement(f"{name}_backward", missing)
    return device


@pytest.fixture(
    scope="module", params=[on_the_stand_in, pytest.param(on_a_gpu, marks=pytest.mark.gpu)]
)
def worker(request):
    with WorkerProcess(set_up=request.param) as process:
        yield process


def assert_close_in_norm(actual, expected, tolerance):
    actual, expected = (
        torch.cat([each.cpu().flatten() for each in side.values() if each is not None])
        for side in (actual, expected)
    )
    assert (actual - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize(
    ("name", "autocasts"),
    [
        ("Llama", False),
        ("T5", False),
        ("BERT", True),
        ("UNet", False),
        ("UNet", True),
        ("ResNet-18", False),
    ],
)
def test_a_model_learns_as_at_home(worker, name, autocasts):
    architecture = ARCHITECTURES[name]
    model, batch = architecture.build(), architecture.batch()
    twin = copy.deepcopy(model)
    with contextlib.ExitStack() as offloads:
        for run in architecture.middle(model):
            offloads.enter_context(discarding(worker.offload(run)))
        for each in (model, twin):
            with torch.autocast("cpu", enabled=autocasts):
                loss = loss_of(each(**batch))
            loss.backward()
        assert_close_in_norm(gradients_of(model), gradients_of(twin), 0.05 if autocasts else 1e-3)
        for each in (model, twin):
            torch.optim.SGD(each.parameters(), lr=0.01, momentum=0.9, fused=True).step()
        assert_close_in_norm(model.state_dict(), twin.state_dict(), 1e-3)
        if architecture.prompt:
            prompt = architecture.prompt() | {"max_new_tokens": 4}
            assert_bit_equal(model.generate(**prompt), twin.generate(**prompt))


def test_an_lstm_falls_back_on_the_worker_s_cpu(worker):
    model, x = nn.LSTM(3, 4, 2), torch.randn(5, 2, 3)
    twin = copy.deepcopy(model)
    with worker.offload(model):
        for each in (model, twin):
            each(x)[0].square().sum().backward()
    assert_close_in_norm(gradients_of(model), gradients_of(twin), 1e-5)


def test_dropout_follows_the_client_s_seed(worker):
    model = nn.Sequential(nn.Linear(2, 1000), nn.Dropout())

    def draw(seed):
        torch.manual_seed(seed)
        return model(torch.ones(2)).tolist()

    with discarding(worker.offload(model)):
        assert draw(1) == draw(1) != draw(2)
