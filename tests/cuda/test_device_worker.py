"""A worker on an accelerator serves a client whose tensors, to torch, are the CPU's."""

import contextlib
import copy
import functools

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import gradwire as gw
from support import host_device
from support.architectures import ARCHITECTURES, loss_of
from support.compare import assert_bit_equal, gradients_of
from support.links import PATIENCE
from support.workers import WorkerProcess, discarding


def on_the_stand_in():
    """The CPU's fused kernels are taken away, so that nothing can fall back on them unseen."""

    def missing(*args, **kwargs):
        raise NotImplementedError("this kernel is the CPU's")

    device = host_device.install()
    for name in ("_scaled_dot_product_flash_attention_for_cpu", "mkldnn_rnn_layer"):
        host_device.implement(name, missing)
        host_device.implement(f"{name}_backward", missing)
    return device


def on_a_gpu():
    return "cuda"


@pytest.fixture(
    scope="module", params=[on_the_stand_in, pytest.param(on_a_gpu, marks=pytest.mark.gpu)]
)
def worker(request):
    with WorkerProcess(set_up=request.param) as process:
        yield process


@pytest.fixture(autouse=True)
def without_tf32_convolutions():
    """It is the client's setting that counts, and the worker has torch's defaults."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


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
def test_a_model_learns_as_in_one_process(worker, name, autocasts):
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


def assert_same_gradients(worker, model, loss_of, tolerance):
    twin = copy.deepcopy(model)
    with worker.offload(model):
        for each in (model, twin):
            loss_of(each).backward()
    assert_close_in_norm(gradients_of(model), gradients_of(twin), tolerance)
    assert_close_in_norm(model.state_dict(), twin.state_dict(), tolerance)


@pytest.mark.parametrize("is_packed", [False, True])
def test_an_lstm_stays_on_the_device(worker, is_packed):
    x = torch.randn(5, 2, 3)
    x = nn.utils.rnn.pack_padded_sequence(x, [5, 3]) if is_packed else x
    assert_same_gradients(worker, nn.LSTM(3, 4, 2), lambda m: m(x)[1][0].square().sum(), 1e-4)


def test_a_layer_norm_trains_in_bfloat16(worker):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 2)).bfloat16()
    x = torch.randn(4, 8).bfloat16()
    assert_same_gradients(worker, model, lambda m: m(x).float().square().mean(), 0.03)


@pytest.mark.parametrize("norm", [nn.GroupNorm(2, 4), nn.BatchNorm2d(4), nn.RMSNorm(3)], ids=repr)
def test_a_norm_takes_a_channels_last_input(worker, norm):
    x = torch.randn(2, 4, 3, 3).contiguous(memory_format=torch.channels_last)
    model = nn.Sequential(nn.Conv2d(4, 4, 1), copy.deepcopy(norm))
    assert_same_gradients(worker, model, lambda m: m(x).sin().sum(), 1e-4)


def test_a_gradient_penalty_passes_through_a_norm(worker):
    model = nn.Sequential(nn.Linear(4, 4), nn.GroupNorm(1, 4), nn.Tanh())
    x = torch.randn(3, 4, requires_grad=True)

    def penalty(model):
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().sum()

    assert_same_gradients(worker, model, penalty, 1e-4)


def test_a_norm_works_under_a_dispatch_mode(worker):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)).bfloat16()
    x = torch.randn(4, 8).bfloat16()

    def counted(model):
        with FlopCounterMode(display=False):
            return model(x).float().sin().sum()

    assert_same_gradients(worker, model, counted, 0.03)


@pytest.mark.parametrize("wrong", ["token", "label"])
def test_an_index_out_of_range_is_refused_before_the_device_sees_it(worker, wrong):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 4))

    def loss(tokens, labels):
        inner = model[1].forward(model[0](torch.tensor(tokens)))
        return nn.functional.cross_entropy(inner, torch.tensor(labels)).item()

    expected = loss([0, 4], [-100, 3])
    with worker.offload(model):
        with pytest.raises(IndexError, match="index 9 is out of range"):
            loss([0, 9], [0, 1]) if wrong == "token" else loss([0, 1], [0, 9])
        assert loss([0, 4], [-100, 3]) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("set_up", [on_the_stand_in, pytest.param(on_a_gpu, marks=pytest.mark.gpu)])
def test_a_device_side_assert_ends_the_worker(set_up):
    with WorkerProcess(set_up=set_up) as worker:
        layer = nn.Linear(2, 2)
        with discarding(worker.offload(layer, synchronous=True)):
            indices = layer.bias.detach().new_full((1,), 7, dtype=torch.int64)
            with pytest.raises(gw.LinkError, match="device-side assert"):
                layer.weight.index_select(0, indices)
        worker.process.join(PATIENCE)
        assert worker.process.exitcode not in (None, 0)


def test_dropout_follows_the_client_s_seed(worker):
    model = nn.Sequential(nn.Linear(2, 1000), nn.Dropout())

    def draw(seed):
        torch.manual_seed(seed)
        return model(torch.ones(2)).tolist()

    with discarding(worker.offload(model)):
        assert draw(1) == draw(1) != draw(2)


# What the stand-in is asked to do.


def reporting_to(path):
    class Log(list):
        def append(self, event):
            with path.open("a") as file:
                print(event, file=file)

    host_device.events = Log()
    return host_device.install()


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    path = tmp_path_factory.mktemp("device") / "events"
    with WorkerProcess(set_up=functools.partial(reporting_to, path)) as process:

        def take_events():
            events = path.read_text().splitlines() if path.exists() else []
            path.unlink(missing_ok=True)
            return events

        yield process, take_events


class GroupedAttention(nn.Linear):
    def forward(self, x):
        query = super().forward(x)
        shared = query[:, :2]
        return nn.functional.scaled_dot_product_attention(
            query, shared, shared, dropout_p=0.25, enable_gqa=True
        )


@pytest.mark.parametrize("autocasts", [False, True])
def test_attention_reaches_the_device_s_own_function(watched, autocasts):
    worker, take_events = watched
    dtype = torch.float32 if autocasts else torch.bfloat16
    model, x = GroupedAttention(8, 8, dtype=dtype), torch.randn(1, 4, 5, 8, dtype=dtype)
    with worker.offload(model):
        take_events()
        with torch.autocast("cpu", enabled=autocasts):
            output = model(x)
        output.float().sum().backward()
    assert output.dtype == torch.bfloat16
    assert model.weight.grad.any()
    calls = [each for each in take_events() if "attention" in each]
    assert calls == [str(("attention", torch.bfloat16, 0.25, 4, 2))]


def test_no_op_waits_for_the_device_unless_the_client_asks(watched):
    worker, take_events = watched
    for synchronous in (False, True):
        model = nn.Sequential(nn.Embedding(5, 4), nn.MaxPool2d(2), nn.Linear(2, 2))
        with discarding(worker.offload(model, synchronous=synchronous)):
            take_events()
            model(torch.tensor([[1, 2, 3, 4]])).sum().backward()
            assert model[0].weight.grad.cpu().any()
            assert ("synchronize" in take_events()) == synchronous
