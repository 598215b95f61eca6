"""`offload` and `recall` keep every object, and change nothing when they refuse."""

import contextlib
import copy
import gc
import pickle
import re
import signal
import subprocess
import sys
import weakref
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

import gradwire as gw
from gradwire._offload import weights
from support.compare import assert_bit_equal, gradients_of
from support.links import Peer, eventually, join_group, serving
from support.workers import (
    TOKEN,
    WorkerProcess,
    discarding,
    is_far,
    middle,
    offload_to,
    small_network,
    train,
)


class Labelled(nn.Parameter):
    pass


def with_everything():
    model = small_network()
    model[5].weight = model[2].weight
    model[5].bias = Labelled(model[5].bias.detach())
    model[5].bias.label = "kept"
    model[2].bias.register_hook(lambda gradient: gradient * 3)
    model[6].bias.register_post_accumulate_grad_hook(lambda bias: bias.grad.neg_() is None or None)
    return model, torch.optim.AdamW(model.parameters(), lr=0.1)


def test_a_run_goes_on_across_both_moves(worker):
    (model, optimizer), (twin, other) = with_everything(), with_everything()
    before = [(each, type(each)) for each in (*model.parameters(), *model.buffers())]
    expected = train(twin, other, 2), gradients_of(twin), train(twin, other, 2), gradients_of(twin)
    first = train(model, optimizer, 2)
    with worker.offload(middle(model)):
        assert isinstance(model[5].bias, Labelled)
        assert is_far(model[2].weight.grad)
        assert_bit_equal((first, gradients_of(model)), expected[:2])
        second = train(model, optimizer, 2)
        assert is_far(optimizer.state[model[2].weight]["exp_avg"])
        state = model.state_dict()
    assert_bit_equal((second, gradients_of(model)), expected[2:])
    assert train(model, optimizer, 2) == train(twin, other, 2)
    after = [*model.parameters(), *model.buffers()]
    assert all(
        new is old and type(new) is cls for new, (old, cls) in zip(after, before, strict=True)
    )
    assert vars(model[5].bias) == {"label": "kept"}
    assert_bit_equal(state, twin.state_dict())
    assert_bit_equal(optimizer.state_dict(), other.state_dict())
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())


def test_a_graph_from_before_a_move_raises(worker):
    model, x = small_network(), torch.randn(3, 4)
    loss = model(x).sum()
    with worker.offload(middle(model)):
        with pytest.raises(gw.GraphError, match="before offload"):
            loss.backward()
        loss, inner = model(x).sum(), model[2](torch.ones(8))
    with pytest.raises(gw.LinkError, match="was closed"):
        loss.backward()
    assert_bit_equal(inner, model[2](torch.ones(8)))
    for inputs in (None, [model[2].weight]):
        with pytest.raises(gw.GraphError, match="recall"):
            inner.sum().backward(inputs=inputs)


@pytest.mark.parametrize("name", ["weight", "bias"])
def test_an_old_graph_does_not_find_a_moved_weight_unused(worker, name):
    model, twin, x = small_network(), small_network(), torch.randn(3, 4)
    weight, old = getattr(model[5], name), model(x).square().sum()
    expected = torch.autograd.grad(twin(x).square().sum(), [twin[0].bias, getattr(twin[5], name)])
    with discarding(worker.offload(middle(model))):
        with pytest.raises(gw.GraphError, match="before offload"):
            old.backward(inputs=[weight])
        with pytest.raises(gw.GraphError, match="before offload"):
            torch.autograd.grad(old, [model[0].bias, weight], allow_unused=True)
        assert_bit_equal(torch.autograd.grad(old, model[0].bias, retain_graph=True), expected[:1])
        new = model(x).square().sum()
        assert_bit_equal(torch.autograd.grad(new, [model[0].bias, weight]), expected)
        assert type(type(weight)(torch.ones(1))) is nn.Parameter
        del old
        model(x)
        assert type(weight) is type(model[3].running_mean)


def test_aliases_from_before_offload_follow_their_weight_after_recall(worker):
    def run(move):
        torch.manual_seed(0)
        layer, flat = nn.Linear(3, 2), torch.randn(10)
        layer.weight.data = flat[4:].view(3, 2).t()
        state, array = layer.state_dict(), layer.bias.data
        with move(layer):
            row = layer.weight.detach()[1]
        loss = layer(torch.ones(3, requires_grad=True)).sum()
        state["weight"].mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        with torch.no_grad():
            layer.bias.add_(1), row.neg_()
        return flat, state, array, row, layer.state_dict()

    assert_bit_equal(run(worker.offload), run(contextlib.nullcontext))


@pytest.mark.parametrize("name", ["weight", "running_mean", "num_batches_tracked"])
def test_a_weight_with_an_alias_cannot_be_trained_on_the_worker(worker, name):
    """A recall relies on it, since it takes such a weight's values from the local memory."""
    layer = nn.BatchNorm1d(2)
    alias = getattr(layer, name).detach()
    optimizer = torch.optim.Adam(layer.parameters(), fused=True)
    with worker.offload(layer), pytest.raises(gw.GraphError, match=f"{name} was offloaded"):
        optimizer.step(lambda: layer(torch.randn(3, 2)).square().sum().backward())
    assert getattr(layer, name).data_ptr() == alias.data_ptr()


def test_an_alias_of_a_weight_with_gaps_is_refused(worker):
    layer, whole = nn.Linear(2, 2), torch.randn(2, 4)
    layer.weight.data = whole[:, ::2]
    with pytest.raises(gw.GraphError, match="weight has a layout that a worker does not keep"):
        worker.offload(layer)


@pytest.mark.parametrize("written", [0, 1])
def test_a_recalled_view_shares_its_history_with_its_base(worker, written):
    def run(move):
        torch.manual_seed(0)
        layer, x = nn.Linear(4, 4), torch.randn(4, requires_grad=True)
        with move(layer):
            cache = layer.weight.detach() * 2
            tensors = cache, cache[1], cache[:, 2]
        tensors[written].add_(x.exp())
        return [torch.autograd.grad(y.square().sum(), x, retain_graph=True) for y in tensors]

    assert_bit_equal(run(worker.offload), run(contextlib.nullcontext))


def test_recalled_views_refuse_what_would_lose_a_gradient(worker):
    layer, x = nn.Linear(2, 2), torch.ones(2, requires_grad=True)
    with worker.offload(layer):
        row, real = layer.weight[0], (layer.bias.detach() * 1j).real
    with pytest.raises(gw.GraphError, match="recall"):
        row.sum().backward()
    for view, words in (row, "view of a leaf"), (real, "view was created in no_grad"):
        with pytest.raises(RuntimeError, match=words):
            view.add_(x)


@pytest.mark.parametrize("group_bytes", [1000, 1 << 20])
def test_large_and_odd_tensors_move_whole(monkeypatch, group_bytes):
    monkeypatch.setattr(weights, "GROUP_BYTES", group_bytes)
    model = nn.Conv2d(30, 40, 3).to(memory_format=torch.channels_last)
    model.empty = nn.Parameter(torch.empty(0, 3))
    model.single = nn.Parameter(torch.tensor(2.0, dtype=torch.float64))
    model.gaps = nn.Parameter(torch.randn(50, 200)[:, ::2])
    model.buffers_ = nn.BatchNorm1d(2)
    model.register_buffer("expanded", torch.arange(3).expand(5, 3))
    model.register_buffer("sparse", torch.eye(2).to_sparse())
    expected = {name: each.clone() for name, each in model.state_dict().items()}
    with (
        WorkerProcess(limits=gw.Limits(message_bytes=20_000)) as small,
        small.offload(model, limits=gw.Limits(message_bytes=80_000)),
    ):
        assert_bit_equal(model.state_dict(), expected)
    assert_bit_equal(model.state_dict(), expected)
    assert model.weight.is_contiguous(memory_format=torch.channels_last)


def test_a_long_move_shows_progress(worker, monkeypatch, capsys):
    monkeypatch.setattr(weights, "PROGRESS_DELAY_SECONDS", 0)
    worker.offload(nn.Linear(100, 100)).recall()
    shown = capsys.readouterr().err
    assert "Offloading: 100%" in shown
    assert "Recalling: 100%" in shown


def sharing_with_home():
    model = small_network()
    model[0].bias = nn.Parameter(model[2].weight.data[1])
    return model


def with_sparse_weight():
    model = small_network()
    model[5].weight = nn.Parameter(model[5].weight.detach().to_sparse())
    return model


@pytest.mark.parametrize(
    ("build", "problem"),
    [
        (sharing_with_home, "2.weight shares memory with a parameter that stays local"),
        (with_sparse_weight, "5.weight is a Parameter with the layout torch.sparse_coo"),
        (lambda: small_network().insert(3, torch.jit.script(nn.Linear(8, 8))), "TorchScript"),
        (lambda: small_network().insert(3, nn.LazyLinear(8)), "3.weight is not initialized"),
    ],
)
def test_what_cannot_move_is_named(worker, build, problem):
    model = build()
    with pytest.raises(gw.GraphError, match=problem):
        worker.offload(middle(model))
    assert not any(map(is_far, model.parameters()))


@pytest.mark.parametrize(
    ("modules", "options", "error"),
    [
        ([], {}, ValueError),
        (torch.ones(2), {}, TypeError),
        (nn.Linear, {}, TypeError),
        (nn.ReLU(), {"codec": "int8"}, ValueError),
        (nn.ReLU(), {"map_location": "cpu"}, TypeError),
        (nn.ReLU(), {"token": "wrong"}, gw.LinkError),
    ],
)
def test_wrong_arguments(worker, modules, options, error):
    with pytest.raises(error):
        worker.offload(modules, **options)


def test_offloading_twice_is_refused(worker):
    model = small_network()
    with discarding(worker.offload(middle(model))):
        for again in (model[2], middle(model)):
            with pytest.raises(gw.GraphError, match="already"):
                worker.offload(again)


def test_a_server_is_no_worker():
    with serving(nn.ReLU(), token=TOKEN) as address, pytest.raises(gw.LinkError, match="Remote"):
        offload_to(address, nn.ReLU())


def test_a_worker_needs_a_token_on_tcp():
    with pytest.raises(gw.LinkError, match="even on loopback"):
        gw.worker(0)


def test_weights_without_values_wait_to_be_loaded(worker):
    with torch.device("meta"):
        layer = nn.Linear(4, 2)
    source, x = nn.Linear(4, 2), torch.randn(3, 4)
    with worker.offload(layer):
        with pytest.raises(gw.GraphError, match="load_state_dict first"):
            layer(x)
        layer.load_state_dict(source.state_dict())
        assert_bit_equal(layer(x), source(x))


def test_the_modules_keep_their_offload_alive_and_no_longer(worker):
    model = small_network()
    far = weakref.ref(worker.offload(middle(model)))
    proxy, x = weakref.ref(far()._worker), torch.randn(30, 8)
    gc.collect()
    model[2](x).tolist()
    del model
    gc.collect()
    assert far() is None
    eventually(lambda: proxy() is None)


LOCAL = """
import torch, gradwire as gw, psutil, time
model = torch.nn.Linear(2, 2)
expected = model(torch.ones(2)).tolist()
with gw.offload(model):
    assert model(torch.ones(2)).tolist() == expected
assert not psutil.Process().children() and model(torch.ones(2)).tolist() == expected
gw.offload(model)
print(psutil.Process().children()[0].pid, flush=True)
time.sleep(60)
"""


def test_a_local_worker_ends_with_its_offload_or_its_client(tmp_path, monkeypatch):
    (long := tmp_path / ("longer than a socket's path " * 4)).mkdir()
    monkeypatch.setenv("TMPDIR", str(long))
    with subprocess.Popen([sys.executable, "-c", LOCAL], stdout=subprocess.PIPE) as client:
        child = psutil.Process(int(client.stdout.readline()))
        (folder,) = (Path(each) for each in child.cmdline() if "/gradwire-" in each[:20])
        client.send_signal(signal.SIGKILL)
    eventually(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
    assert not folder.exists()


@pytest.mark.parametrize("group_bytes", [1, 1 << 20])
def test_views_still_share_memory_after_a_recall(worker, monkeypatch, group_bytes):
    monkeypatch.setattr(weights, "GROUP_BYTES", group_bytes * 16)
    layer = nn.Linear(4, 4)
    with worker.offload(layer):
        flat = nn.utils.parameters_to_vector(layer.parameters()).detach()
        nn.utils.vector_to_parameters(flat, layer.parameters())
        column, signs = layer.weight.data[:, 1], flat.view(torch.uint8)[3::4]
        expected = flat.cpu()
    assert_bit_equal(flat, expected)
    flat.copy_(-torch.arange(20.0))
    assert (layer.bias.tolist(), column.tolist()) == ([-16, -17, -18, -19], [-1, -5, -9, -13])
    assert signs.min() >= 128


def test_copies_of_a_parameter_keep_its_class_and_attributes(worker):
    model, _ = with_everything()
    model[2].bias.label = "kept"
    with discarding(worker.offload(middle(model))):
        copied, pickled = copy.deepcopy(model[5].bias), pickle.loads(pickle.dumps(model[2].bias))
    assert (type(copied), vars(copied)) == (Labelled, {})
    assert (type(pickled), vars(pickled)) == (nn.Parameter, {"label": "kept"})


def test_a_module_s_cpu_moves_nothing(worker):
    model = small_network()
    with discarding(worker.offload(middle(model))) as far:
        before = far.round_trips
        assert all(map(is_far, middle(model.cpu()).buffers()))
        assert far.round_trips == before


def test_an_interrupted_offload_loses_nothing(worker, monkeypatch):
    (model, optimizer), (twin, other) = with_everything(), with_everything()
    assert train(model, optimizer, 1) == train(twin, other, 1)
    seen = []

    def interrupt(tensor):
        seen.append(tensor)
        if len(seen) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(weights, "page_out_if_mapped", interrupt)
    with pytest.raises(KeyboardInterrupt):
        worker.offload(middle(model))
    assert not any(map(is_far, model.parameters()))
    assert_bit_equal(gradients_of(model), gradients_of(twin))
    assert train(model, optimizer, 2) == train(twin, other, 2)


def test_a_scripted_layer_without_weights_can_be_the_last(worker):
    model, twin = small_network(), small_network()
    model[4] = torch.jit.script(model[4])
    with worker.offload(model[2:5]):
        losses = train(model, torch.optim.SGD(model.parameters(), lr=0.1), 2)
    assert losses == train(twin, torch.optim.SGD(twin.parameters(), lr=0.1), 2)


def test_a_recall_finds_what_the_collector_has_frozen(worker):
    model, optimizer = with_everything()
    try:
        with worker.offload(middle(model)):
            train(model, optimizer, 1)
            gc.freeze()
    finally:
        gc.unfreeze()
    assert not is_far(optimizer.state[model[2].weight]["exp_avg"])


def offload_what_is_data_parallel(pipe, address, path):
    join_group(0, 1, path)
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
    try:
        offload_to(address, model.module)
    except gw.GraphError as error:
        pipe.send(str(error))


def test_layers_that_are_data_parallel_already_are_refused(worker, tmp_path):
    with Peer(offload_what_is_data_parallel, worker.address, tmp_path / "group") as client:
        assert "would stop averaging" in client.hear()


def test_weights_with_equal_bytes_come_back_apart(worker):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4), nn.LayerNorm(4))

    model, twin = build(), build()
    worker.offload(model).recall()
    assert len({each.data_ptr() for each in model.parameters()}) == 6
    for each in (model, twin):
        train(each, torch.optim.SGD(each.parameters(), lr=0.1), 3)
    assert_bit_equal(model.state_dict(), twin.state_dict())


def test_stale_views_and_results_come_back_with_the_memory_that_they_share(worker):
    layer = nn.Linear(3, 3)
    with worker.offload(layer):
        rows, result = layer.weight.unbind(), layer(torch.ones(3))
        alias, lent = result.detach(), layer(torch.ones(3)).detach()
        lent.numpy()[:] = 5
        with torch.no_grad():
            column = layer.weight[:, 0]
            layer.weight.add_(1)
    assert lent.tolist() == [5] * 3
    version = layer.weight._version
    alias.zero_(), column.detach().zero_(), layer.weight.data.fill_(2)
    assert layer.weight._version == version + 1
    assert [x.tolist() for x in (result, rows[1], column)] == [[0] * 3, [2] * 3, [2] * 3]


def test_only_the_outermost_modules_have_forward_hooks(worker):
    def hooked():
        return [x for x in model.modules() if x._forward_hooks or x._forward_pre_hooks]

    model = nn.ModuleList(nn.TransformerEncoderLayer(4, 2, 4) for _ in range(2))
    with discarding(worker.offload(model)):
        assert hooked() == list(model)
        model[0].linear1 = nn.Linear(4, 4)
        model[0].forward(torch.ones(2, 4))  # As PEFT calls its model, past that one's hooks.
        assert is_far(model[0].linear1.weight)
        assert hooked() == list(model)


@pytest.mark.parametrize("fetches", [True, False])
def test_outputs_can_stay_on_the_worker(worker, fetches):
    layer, x, labels = nn.Linear(4, 5000), torch.randn(2, 4), torch.tensor([1, 2])
    expected = nn.functional.cross_entropy(layer(x), labels)
    with discarding(worker.offload(layer, fetch_outputs=fetches)) as far:
        loss = nn.functional.cross_entropy(layer(x), labels)
        assert_bit_equal(loss, expected)
        assert (is_far(loss), far.received_bytes > 40_000) == (not fetches, fetches)


def test_waits_are_counted_by_line(worker):
    layer = nn.Linear(2, 5000)
    with discarding(worker.offload(layer)) as far:
        line = f"{__file__}:{sys._getframe().f_lineno + 2}"
        for _ in range(20):
            layer.bias.tolist()
        assert far.waits.most_common(1) == [(line, 20)]
        assert far.waits.total() == far.round_trips
        header, first, *_, memory = far.report().splitlines()
    assert header.split() == ["Round", "trips", "Sent", "Received", "Line"]
    assert re.fullmatch(rf" +20 .* 39\d.\d KiB  {re.escape(line)}", first)
    assert re.fullmatch(r"Memory at .*: 58.6 KiB of .*", memory)


class Params4bit(nn.Parameter):
    __module__ = "bitsandbytes.nn.modules"


def test_a_bitsandbytes_weight_points_to_torchao(worker):
    layer = nn.Linear(2, 2)
    layer.weight = Params4bit(torch.zeros(2, 1, dtype=torch.uint8), requires_grad=False)
    with pytest.raises(gw.GraphError, match=r"weight is a Params4bit.*torchao"):
        worker.offload(layer)
