"""Ops that fail, connections that are lost, and workers that die."""

import copy
import os
import random
import signal
import threading
import time

import pytest
import torch
from torch import nn

import gradwire as gw
from support.compare import assert_bit_equal
from support.links import Calling
from support.relays import FrameRelay
from support.workers import (
    WorkerProcess,
    discarding,
    is_far,
    middle,
    offload_to,
    small_network,
    train,
)


def with_lookup():
    """Its `rows` can make an op fail that no meta kernel objects to."""
    model = small_network()
    model[4] = nn.Sequential(Calling(lambda self, x: x[:, self.rows] + 1, rows=torch.arange(8)))
    return model


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.1)


def test_a_failed_op_is_named_with_its_module_and_the_run_goes_on(worker):
    runs = []
    for is_offloaded in (False, True):
        model = with_lookup()
        optimizer, lookup = adam(model), model[4][0]
        far = is_offloaded and worker.offload(middle(model))
        train(model, optimizer, 1)
        lookup.rows = lookup.rows + 1
        named = r"aten::index.Tensor failed .* in 4 \(Sequential\) of the offloaded Sequential: Ind"
        with pytest.raises(*[gw.GraphError if far else IndexError], match=named if far else "8"):
            train(model, optimizer, 1)
        lookup.rows = lookup.rows - 1
        runs.append((train(model, optimizer, 2), model.state_dict()))
    assert_bit_equal(*runs)
    far.close(discard=True)


def test_results_from_before_a_failure_stay_and_later_ones_raise(worker):
    layer = nn.Linear(2, 2)
    with worker.offload(layer):
        bias, expected = layer.bias.detach(), layer.bias.tolist()
        earlier, failed = bias + 0, bias[torch.tensor([9])]
        later = [bias.add_(1) * 2 for _ in range(300)]
        with pytest.raises(gw.GraphError, match="outside any module"):
            earlier.tolist()
        for use in (failed.tolist, later[-1].tolist, later[0].neg):
            with pytest.raises(gw.GraphError, match="came after one that failed"):
                use()
        assert earlier.tolist() == bias.tolist() == expected


def test_recall_brings_the_weights_home_and_reports_a_failure(worker):
    layer = nn.Linear(2, 2)
    expected, far = layer.bias.tolist(), worker.offload(layer)
    layer.bias[torch.tensor([9])]
    with pytest.raises(gw.GraphError, match="index 9"):
        far.recall()
    assert (is_far(layer.bias), layer.bias.tolist()) == (False, expected)


def test_a_synchronous_op_raises_where_it_is_called(worker):
    layer = nn.Linear(2, 2)
    with discarding(worker.offload(layer, synchronous=True)):
        with pytest.raises(gw.GraphError, match="index 9"):
            layer.bias[torch.tensor([9])]
        with pytest.raises(
            gw.GraphError, match=r"aten::addmm failed .* Linear: .* cannot be multi"
        ):
            layer(torch.ones(3, 3))


def test_a_connection_cut_at_any_frame_of_a_step(worker):
    twin = small_network()
    other = adam(twin)
    model, step = small_network(), 0
    optimizer = adam(model)
    with FrameRelay(worker.address) as relay, offload_to(relay.address, middle(model)):
        train(model, optimizer, 2), train(twin, other, 2)
        mark = len(relay.log)
        train(model, optimizer, 1), train(twin, other, 1)
        for frame in range(len(relay.log) - mark):
            for how in ("before", "inside", "after"):
                relay.cut(frame, how)
                step += 2
                assert train(model, optimizer, 2, step) == train(twin, other, 2, step)
        assert relay.cuts >= step // 2 - 1 > 20
    assert_bit_equal(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
@pytest.mark.parametrize("way", ["the same model", "discarded", "a new model"])
def test_a_checkpoint_goes_on_from_a_lost_worker(worker, tmp_path, fate, way):
    twin, model = small_network(), small_network()
    expected = train(twin, adam(twin), 4)
    optimizer = adam(model)
    with WorkerProcess() as doomed:
        far = doomed.offload(middle(model), timeout=0.5)
        train(model, optimizer, 2)
        gw.save_checkpoint(tmp_path / "step.gw", model, optimizer)
        doomed.signal(fate)
        with pytest.raises(gw.LinkError, match=doomed.address):
            train(model, optimizer, 100)
        if way != "the same model":
            far.close(discard=True)
    if way == "a new model":
        optimizer = adam(model := small_network(1))
    with worker.offload(middle(model)):
        gw.load_checkpoint(tmp_path / "step.gw", model, optimizer)
        assert train(model, optimizer, 2, 2) == expected[2:]
    assert_bit_equal(model.state_dict(), twin.state_dict())


def test_a_restarted_worker_is_not_used_as_if_it_had_the_weights(tmp_path):
    layer = nn.Linear(2, 2)
    with WorkerProcess(tmp_path / "socket") as first:
        far = first.offload(layer)
    with WorkerProcess(tmp_path / "socket"), discarding(far):
        for _ in range(2):
            with pytest.raises(gw.LinkError, match="gone"):
                layer(torch.ones(2))


def out_of_reach(relay, layer, seconds):
    """Refuses the client for longer than its timeout, as a sleeping laptop's network does."""
    target, relay.target = relay.target, "127.0.0.1:0"
    relay.cut(0, "before")
    with pytest.raises(gw.LinkError):
        layer(torch.ones(2))
    time.sleep(seconds)
    relay.target = target


@pytest.mark.parametrize("has_written", [True, False])
def test_weights_outlive_a_connection(has_written):
    layer = nn.Sequential(nn.Linear(2, 2), nn.Unflatten(0, (1, 2)), nn.BatchNorm1d(2)).eval()
    with WorkerProcess(timeout=0.4) as worker, FrameRelay(worker.address) as relay:
        far = offload_to(relay.address, layer, timeout=0.4)
        if has_written:
            layer[0].bias.data.add_(1)
        expected, other = layer(torch.ones(2)), layer[0].bias * 2
        other.tolist()
        out_of_reach(relay, layer, 1.0)
        assert_bit_equal(layer(torch.ones(2)), expected)
        assert_bit_equal(other, layer[0].bias * 2)
        far.recall()
    assert_bit_equal(layer(torch.ones(2)), expected)


def test_a_session_is_not_kept_for_ever():
    layer = nn.Linear(2, 2)
    with WorkerProcess(timeout=0.4, keep=0.5) as worker, FrameRelay(worker.address) as relay:
        far = offload_to(relay.address, layer, timeout=0.4)
        layer.bias.data.add_(1).tolist()
        out_of_reach(relay, layer, 1.0)
        with discarding(far), pytest.raises(gw.LinkError, match="given up waiting"):
            far.recall()


def test_the_weights_can_be_recalled_after_ctrl_c(worker):
    def interrupt(*_):
        raise KeyboardInterrupt

    model, pauses = small_network(), random.Random(0)
    train(model, optimizer := adam(model), 1)
    previous = signal.signal(signal.SIGPROF, interrupt)
    try:
        far = worker.offload(middle(model))
        train(model, optimizer, 2)
        for _ in range(60):
            with pytest.raises(KeyboardInterrupt):  # noqa: PT012
                signal.setitimer(signal.ITIMER_PROF, pauses.uniform(0.001, 0.02))
                train(model, optimizer, 1000)
            torch.set_grad_enabled(True)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)
    far.recall()
    assert all(not is_far(each) and each.isfinite().all() for each in model.parameters())


def test_a_forked_child_leaves_the_session_alone(worker):
    layer = nn.Linear(2, 2)
    with discarding(worker.offload(layer)):
        expected = layer(torch.ones(2))
        if (child := os.fork()) == 0:
            try:
                layer(torch.ones(2))
            except gw.LinkError as error:
                os._exit("parent process" not in str(error))
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert_bit_equal(layer(torch.ones(2)), expected)


def fail_unseen(layer):
    layer.bias.detach()[torch.tensor([99])]


def test_a_failure_loses_no_weight_state_or_table(worker):
    layer, table = nn.Linear(2, 2), torch.arange(100.0)
    optimizer = adam(layer)
    layer(torch.ones(2)).sum().backward()
    optimizer.step()
    expected = copy.deepcopy((layer.state_dict(), optimizer.state[layer.bias]["exp_avg"]))
    with discarding(worker.offload(layer)):
        for use in (
            layer.double,
            lambda: setattr(layer.bias, "data", layer.bias.data - 1),
            optimizer.step,
            lambda: (layer.bias[0] * table).tolist(),
        ):
            fail_unseen(layer)
            with pytest.raises(gw.GraphError, match="index 99"):
                use()
        assert_bit_equal((layer.state_dict(), optimizer.state[layer.bias]["exp_avg"]), expected)
        assert_bit_equal(layer.bias.detach()[0] * table, expected[0]["bias"][0] * table)


def test_a_buffer_that_no_checkpoint_has_outlives_its_worker(worker):
    block = Calling(lambda self, x: self.inner(x) * self.table, inner=nn.Linear(2, 2))
    block.register_buffer("table", torch.rand(2), persistent=False)
    state, expected = copy.deepcopy(block.state_dict()), block(torch.ones(2))
    for _ in range(2):
        worker.offload(block).close(discard=True)
    with discarding(worker.offload(block)):
        block.load_state_dict(state)
        assert_bit_equal(block(torch.ones(2)), expected)


def test_a_write_that_was_waited_for_outlives_a_connection():
    layer = nn.Linear(2, 2).requires_grad_(False)
    expected, ones = layer.weight.data + 1, torch.ones(1, 2, 1)
    with WorkerProcess(timeout=0.4) as worker, FrameRelay(worker.address) as relay:
        far = offload_to(relay.address, layer, timeout=0.4)
        layer.weight.addbmm_(ones, ones.mT)
        out_of_reach(relay, layer, 1.0)
        far.recall()
    assert_bit_equal(layer.weight.data, expected)


def test_an_idle_client_keeps_its_gradients_if_its_threads_start_slowly(monkeypatch):
    start, layer = threading.Thread.start, nn.Linear(2, 2)
    with WorkerProcess(timeout=1, keep=0) as worker:
        monkeypatch.setattr(threading.Thread, "start", lambda self: start(self) or time.sleep(0.1))
        with worker.offload(layer):
            layer(torch.ones(2)).sum().backward()
            assert layer.bias.grad.tolist() == [1, 1]
            time.sleep(2)
            assert layer.bias.grad.tolist() == [1, 1]
