"""`Remote` and `serve`, against the same modules run in one piece."""

import copy
import gc
import multiprocessing
import os
import pickle
import time
import weakref
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwire as gw
from support.compare import assert_bit_equal, gradients_of
from support.links import (
    PATIENCE,
    Calling,
    eventually,
    in_thread,
    linked,
    serving,
    sgd,
    synchronize,
    train_step,
    weights_of,
)
from support.processes import in_fresh_process


def block():
    return nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh())


def twins(module):
    return module, copy.deepcopy(module)


def batch():
    return torch.randn(5, 4)


def test_training_matches_one_process_with_one_forward_a_step():
    front, whole_front = twins(nn.Linear(4, 4))
    back, whole_back = twins(block())
    whole = nn.Sequential(whole_front, whole_back)
    with serving(back, optimizer=sgd(back)) as address:
        model = nn.Sequential(front, gw.Remote(address))
        optimizer, whole_optimizer = sgd(model), sgd(whole)
        for rows in (5, 2, 9):
            x = torch.randn(rows, 4)
            train_step(optimizer, model(x).square().sum())
            train_step(whole_optimizer, whole(x).square().sum())
            synchronize(model[1])
            assert weights_of(nn.Sequential(front, back)) == weights_of(whole)
    assert back[2].num_batches_tracked == 3


def test_arguments_keywords_and_the_loss_on_the_server():
    def forward(self, h, extra, *, labels, scale):
        logits = self.layer(h) * scale
        loss = nn.functional.cross_entropy(logits, labels)
        return {"loss": loss, "guess": logits.argmax(1), "unused": self.spare(extra["x"]), "n": 1}

    back, whole = twins(Calling(forward, layer=nn.Linear(4, 3), spare=nn.Linear(4, 1)))
    h, extra = batch().requires_grad_(), batch().requires_grad_()
    options = {"labels": torch.randint(3, (5,)), "scale": 0.5}
    expected = whole(h, {"x": extra}, **options)
    expected["loss"].backward()
    expected_gradient, h.grad = h.grad, None
    with serving(back) as address:
        result = gw.Remote(address)(h, {"x": extra}, **options)
        assert_bit_equal(result, expected)
        result["loss"].backward()
    assert_bit_equal([h.grad, extra.grad], [expected_gradient, None])
    assert_bit_equal(gradients_of(back), gradients_of(whole))


def test_an_absent_front_still_trains_the_server():
    back, whole = twins(nn.Embedding(7, 3))
    tokens = torch.tensor([1, 5, 1])
    with serving(back, optimizer=sgd(back)) as address, gw.Remote(address) as remote:
        train_step(sgd(remote), remote(tokens).relu_().sum())
    train_step(sgd(whole), whole(tokens).relu_().sum())
    assert weights_of(back) == weights_of(whole)


def view_without_history():
    x = batch().requires_grad_()
    with torch.no_grad():
        return x, x[:2]


def inference_leaf():
    with torch.inference_mode():
        return (batch().requires_grad_(),) * 2


@pytest.mark.parametrize("make", [view_without_history, inference_leaf])
def test_an_argument_that_requires_grad_and_has_no_usual_edge(make):
    def gradients(run):
        torch.manual_seed(0)
        (leaf, x), bias = make(), torch.ones(4, requires_grad=True)
        run(x, bias)
        return leaf.grad, bias.grad

    def over_a_link(*arguments):
        with linked() as (sender, receiver):
            ticket = sender.send(arguments)
            torch.add(*receiver.recv()).sum().backward()
            ticket.backward()

    expected = gradients(lambda x, bias: (x + bias).sum().backward())
    with serving(torch.add) as address:
        remote = gw.Remote(address)
        assert_bit_equal(gradients(lambda x, bias: remote(x, bias).sum().backward()), expected)
    assert_bit_equal(gradients(over_a_link), expected)


def test_an_output_requires_grad_only_if_the_served_one_does():
    with serving(nn.Linear(4, 4).requires_grad_(False)) as address:
        remote = gw.Remote(address)
        assert not remote(batch()).requires_grad
        assert remote(batch().requires_grad_()).requires_grad


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_keeps_nothing(mode):
    with serving(
        lambda x: (x * 2, torch.is_grad_enabled()), limits=gw.Limits(pending=1)
    ) as address:
        remote, x = gw.Remote(address), batch().requires_grad_()
        with mode():
            results = [remote(x) for _ in range(3)]
        assert all(not y.requires_grad and not grad_mode for y, grad_mode in results)


def test_autocast_follows_the_caller():
    back, x = nn.Linear(4, 4), batch()
    with serving(back) as address, torch.autocast("cpu", torch.bfloat16):
        assert_bit_equal(gw.Remote(address)(x), back(x))


@pytest.mark.parametrize("caches", [False, True])
def test_autocast_s_cache_follows_the_caller(caches):
    with serving(torch.is_autocast_cache_enabled) as address:
        remote = gw.Remote(address)
        with torch.autocast("cpu", cache_enabled=caches):
            assert remote() is caches


def test_autocast_follows_the_caller_in_a_backward_too():
    back, whole = twins(block())
    x, found = batch(), []
    with serving(back, trainable=True) as address, gw.Remote(address) as remote:
        for model in (remote, whole):
            loss = model(x.clone()).sin().sum()
            with torch.autocast("cpu", torch.bfloat16):
                loss.backward()
            found.append([each.grad.cpu() for each in model.parameters()])
    assert_bit_equal(*found)


def test_two_calls_in_one_pass_make_one_step():
    back, whole = twins(nn.Linear(4, 4))
    with serving(back, optimizer=sgd(back), patience=60) as address, gw.Remote(address) as remote:
        optimizer, whole_optimizer = sgd(remote), sgd(whole)
        for _ in range(2):
            x = batch()
            train_step(optimizer, remote(remote(x).sin()).sum())
            train_step(whole_optimizer, whole(whole(x).sin()).sum())
    assert weights_of(back) == weights_of(whole)


@pytest.mark.parametrize("how", ["grad", "inputs"])
def test_asking_only_for_input_gradients_neither_steps_nor_accumulates(how):
    middle, last = nn.Linear(4, 4), nn.Linear(4, 4)
    whole = copy.deepcopy(nn.Sequential(middle, last))
    x = batch().requires_grad_()
    expected = torch.autograd.grad(whole(x).sum(), x)[0]
    with (
        serving(last, optimizer=sgd(last)) as far,
        serving(nn.Sequential(middle, gw.Remote(far)), optimizer=sgd(middle)) as near,
    ):
        remote = gw.Remote(near)
        y = remote(x)
        if how == "grad":
            x.grad = torch.autograd.grad(y.sum(), x, retain_graph=True)[0]
        else:
            y.sum().backward(inputs=[x], retain_graph=True)
        assert_bit_equal(x.grad, expected)
        assert all(each.grad is None for each in remote.parameters())
        train_step(sgd(remote), y.square().sum())
        remote.close()
    train_step(sgd(whole), whole(x).square().sum())
    assert weights_of(nn.Sequential(middle, last)) == weights_of(whole)


def test_a_chain_steps_once_for_two_calls():
    middle, last = nn.Linear(4, 4), nn.Linear(4, 4)
    whole, x = copy.deepcopy(nn.Sequential(middle, last)), batch()
    with (
        serving(last, optimizer=sgd(last)) as far,
        serving(nn.Sequential(middle, gw.Remote(far)), optimizer=sgd(middle)) as near,
    ):
        remote = gw.Remote(near)
        train_step(sgd(remote), remote(remote(x)).sum())
        remote.close()
    train_step(sgd(whole), whole(whole(x)).sum())
    assert weights_of(nn.Sequential(middle, last)) == weights_of(whole)


@pytest.fixture
def manual_chain():
    middle, last = nn.Linear(4, 4), nn.Linear(4, 4)
    with serving(last, optimizer=sgd(last), step="manual") as far:
        relay = nn.Sequential(middle, gw.Remote(far))
        with serving(relay, optimizer=sgd(middle), step="manual") as near:
            yield near, *twins(nn.Sequential(middle, last))


def test_accumulation_and_loss_scaling_down_a_chain(manual_chain):
    address, served, whole = manual_chain
    remote, optimizer = gw.Remote(address), sgd(whole)
    remote(batch()).sum().backward()
    remote.zero_grad()
    for _ in range(2):
        for x in (batch(), batch(), batch()):
            (remote(x).square().sum() * 1024).backward()
            whole(x).square().sum().backward()
        assert remote.step(grad_scale=1024) is True
        optimizer.step()
        optimizer.zero_grad()
        assert weights_of(served) == weights_of(whole)


@pytest.mark.parametrize("overflowing", [0, 1])
def test_an_overflow_anywhere_skips_the_step_everywhere(manual_chain, overflowing):
    address, served, whole = manual_chain
    remote, x = gw.Remote(address), batch()
    with served[overflowing].bias.register_hook(lambda gradient: gradient * torch.inf):
        remote(x).sum().backward()
    assert remote.step(grad_scale=2.0) is False
    assert weights_of(served) == weights_of(whole)
    remote(x).sum().backward()
    remote.step()
    train_step(sgd(whole), whole(x).sum())
    assert weights_of(served) == weights_of(whole)


def test_clients_accumulate_apart_and_stale_gradients_are_refused(manual_chain):
    address, served, whole = manual_chain
    first, second, x = gw.Remote(address), gw.Remote(address), batch()
    first(x).sum().backward()
    second(batch()).sum().backward()
    first(x * 2).sum().backward()
    first.step()
    with pytest.raises(gw.GraphError, match="another client's step"):
        second.step()
    whole(x).sum().backward()
    train_step(sgd(whole), whole(x * 2).sum())
    assert weights_of(served) == weights_of(whole)


def test_gradients_lost_with_a_connection_fail_the_step(manual_chain):
    address, served, whole = manual_chain
    remote, x = gw.Remote(address), batch()
    remote(batch()).sum().backward()
    remote.close()
    remote(batch()).sum().backward()
    with pytest.raises(gw.LinkError):
        remote.step()
    remote(x).sum().backward()
    remote.step()
    train_step(sgd(whole), whole(x).sum())
    assert weights_of(served) == weights_of(whole)


def test_step_is_an_error_when_the_server_follows_an_optimizer():
    back = nn.Linear(4, 4)
    with serving(back, optimizer=sgd(back)) as address, pytest.raises(gw.LinkError, match="manual"):
        gw.Remote(address).step()


@pytest.mark.parametrize("fused", [False, True])
def test_a_backward_against_changed_weights_is_an_error(fused):
    back = nn.Linear(4, 4)
    with serving(back, optimizer=sgd(back, fused=fused)) as address:
        first, second = gw.Remote(address), gw.Remote(address)
        optimizers = sgd(first), sgd(second)
        early, late = first(batch()), second(batch())
        train_step(optimizers[0], early.sum())
        synchronize(first)
        after_one_step = weights_of(back)
        with pytest.raises(gw.GraphError, match="weights have changed"):
            late.sum().backward()
        assert weights_of(back) == after_one_step
        pending = second(batch())
        nn.init.zeros_(back.bias)
        with pytest.raises(gw.GraphError, match="weights have changed"):
            pending.sum().backward()
        second(batch()).sum().backward()


def test_statistics_that_another_client_moved_are_an_error():
    with serving(nn.BatchNorm1d(4)) as address:
        pending = gw.Remote(address).eval()(batch().requires_grad_())
        with torch.no_grad():
            gw.Remote(address)(batch())
        with pytest.raises(gw.GraphError, match="have changed"):
            pending.sum().backward()


def test_zero_grad_reaches_the_end_of_a_chain_before_it_returns():
    last = nn.Linear(4, 4)
    with serving(last) as far, serving(gw.Remote(far)) as near:
        remote = gw.Remote(near)
        remote(batch()).sum().backward()
        assert last.weight.grad is not None
        remote.zero_grad()
        assert last.weight.grad is None


@pytest.mark.parametrize("relayed", [False, True])
def test_concurrent_clients_take_turns(relayed):
    order = []

    def forward(self, x):
        order.append(x)
        return self.layer(x)

    def train(address):
        with gw.Remote(address) as remote:
            optimizer = sgd(remote)
            for _ in range(15):
                y = remote(batch())
                time.sleep(0.001)
                train_step(optimizer, y.square().mean())

    back, whole = twins(nn.Linear(4, 4))
    with (
        serving(Calling(forward, layer=back), optimizer=sgd(back), patience=30) as address,
        serving(gw.Remote(address), trainable=True, patience=30) as relay,
    ):
        for job in [in_thread(train, relay if relayed else address) for _ in range(3)]:
            job.result()
    optimizer = sgd(whole)
    for x in order:
        train_step(optimizer, whole(x).square().mean())
    assert len(order) == 45
    assert weights_of(back) == weights_of(whole)


def test_a_quiet_client_loses_its_turn():
    def train():
        with gw.Remote(address) as other:
            train_step(sgd(other), other(batch()).sum())

    back = nn.Linear(4, 4)
    with serving(back, optimizer=sgd(back), patience=0.05) as address:
        remote = gw.Remote(address)
        optimizer, pending = sgd(remote), remote(batch())
        in_thread(train).result(10)
        with pytest.raises(gw.GraphError, match="weights have changed"):
            train_step(optimizer, pending.sum())


def fail(gradient):
    raise ValueError("a bad gradient")


@pytest.mark.parametrize("where", ["client", "server"])
def test_a_manual_step_never_applies_a_pass_that_failed_part_way(where):
    back, whole = twins(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    with serving(back, optimizer=sgd(back), step="manual") as address:
        remote, x = gw.Remote(address), batch().requires_grad_()
        with (
            (x if where == "client" else back[0].weight).register_hook(fail),
            pytest.raises((ValueError, gw.LinkError), match="a bad gradient"),
        ):
            remote(x).sum().backward()
        with pytest.raises(gw.GraphError, match="failed part-way"):
            remote.step()
        remote(x).sum().backward()
        remote.step()
    train_step(sgd(whole), whole(x).sum())
    assert weights_of(back) == weights_of(whole)


def test_an_exception_reaches_the_client_and_the_server_goes_on():
    with serving(nn.Linear(4, 4)) as far, serving(gw.Remote(far)) as near:
        remote = gw.Remote(near)
        pending = remote(batch())
        with pytest.raises(gw.LinkError, match="RuntimeError: mat1 and mat2 shapes"):
            remote(torch.ones(1, 3))
        pending.sum().backward()


def test_a_second_backward_needs_retain_graph():
    back, whole = twins(nn.Linear(4, 4))
    x = batch()
    with serving(back) as address:
        y, expected = gw.Remote(address)(x), whole(x)
        for each in (y, expected):
            each.sum().backward(retain_graph=True)
            (each * 2).sum().backward()
        with pytest.raises(gw.GraphError, match="retain_graph"):
            y.sum().backward()
    assert_bit_equal(gradients_of(back), gradients_of(whole))


def test_double_backward_raises():
    with serving(nn.Tanh()) as address:
        x = batch().requires_grad_()
        with pytest.raises(gw.GraphError, match=r"double backward.*offload\(\).*dumps\(\)"):
            torch.autograd.grad(gw.Remote(address)(x).sum(), x, create_graph=True)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_works_inside_the_server_and_is_refused_around_it(reentrant):
    def forward(self, x):
        return checkpoint(self.layer, x, use_reentrant=reentrant)

    back, whole = twins(nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
    x = batch().requires_grad_()
    with serving(Calling(forward, layer=back), optimizer=sgd(back)) as address:
        remote = gw.Remote(address)
        train_step(sgd(remote), remote(x).sum())
        with pytest.raises(gw.GraphError, match="checkpointing"):
            checkpoint(lambda h: remote(h).sin(), x, use_reentrant=reentrant).sum().backward()
    train_step(sgd(whole), whole(x).sum())
    assert weights_of(back) == weights_of(whole)


def test_history_kept_between_calls_is_an_error_not_a_lost_gradient():
    def forward(self, x):
        self.state = self.state + x
        return self.state

    with serving(Calling(forward, state=0)) as address:
        remote = gw.Remote(address)
        remote(batch().requires_grad_())
        with pytest.raises(gw.GraphError, match="detach what it keeps"):
            remote(batch().requires_grad_()).sum().backward()


def test_a_dropped_output_frees_the_server_s_graph():
    held = weakref.WeakSet()

    def forward(x):
        held.add(saved := torch.randn(4))
        return x * saved

    with serving(forward, limits=gw.Limits(pending=2)) as address:
        remote, x = gw.Remote(address), batch().requires_grad_()
        outputs = [remote(x), remote(x)]
        with pytest.raises(gw.LimitError, match="holds 2 graphs"):
            remote(x)
        assert len(held) == 2
        del outputs
        eventually(lambda: not held)
        remote(x).sum().backward()


def test_a_pending_graph_outlives_its_remote_and_the_server_s_timeout():
    x = batch().requires_grad_()
    with serving(nn.Tanh(), timeout=1.0) as address:
        # A pass over all that the suite has imported would hold the GIL for longer than the
        # timeout.
        gc.freeze()
        try:
            y = gw.Remote(address)(x)
            gc.collect()
        finally:
            gc.unfreeze()
        time.sleep(1.5)
        y.sum().backward()
    assert_bit_equal(x.grad, torch.autograd.grad(x.tanh().sum(), x)[0])


def test_copies_are_new_clients_and_hold_no_state(monkeypatch):
    with serving(nn.Tanh(), token="secret") as address:
        remote, x = gw.Remote(address, token="secret"), batch()
        remote(x)
        assert_bit_equal(copy.deepcopy(remote)(x), x.tanh())
        assert_bit_equal(pickle.loads(ForkingPickler.dumps(remote))(x), x.tanh())
        pickled = pickle.dumps(remote)
        assert b"secret" not in pickled
        monkeypatch.setenv("GRADWIRE_TOKEN", "secret")
        assert_bit_equal(pickle.loads(pickled)(x), x.tanh())
    assert not remote.state_dict()
    assert repr(remote) == f"Remote('{address}')"


@pytest.mark.parametrize("protocol", range(2, pickle.HIGHEST_PROTOCOL + 1))
@pytest.mark.parametrize("has_connected", [False, True])
def test_no_pickle_holds_a_token(protocol, has_connected):
    with serving(nn.Linear(4, 4), token="a long secret") as address:
        model = nn.Sequential(gw.Remote(address, token="a long secret"))
        if has_connected:
            model(batch())
        for each in (model, copy.deepcopy(model)) if has_connected else [model]:
            assert b"a long secret" not in pickle.dumps(each, protocol)


def test_the_environment_s_token_is_used_only_if_the_server_asks_for_one(monkeypatch):
    monkeypatch.setenv("GRADWIRE_TOKEN", "secret")
    for token in (None, "secret"):
        with serving(nn.Identity(), token=token) as address:
            assert gw.Remote(address)(1) == 1
    with (
        serving(nn.Identity(), token="other") as address,
        pytest.raises(gw.LinkError, match="wrong"),
    ):
        gw.Remote(address)(1)


def test_a_saved_model_s_file_does_not_hold_its_token(tmp_path, monkeypatch):
    file, x = tmp_path / "model.pt", batch()
    with serving(nn.Tanh(), token="a long secret") as address:
        torch.save(nn.Sequential(gw.Remote(address, token="a long secret")), file)
        assert b"a long secret" not in file.read_bytes()
        monkeypatch.delenv("GRADWIRE_TOKEN", raising=False)
        with pytest.raises(gw.LinkError, match="GRADWIRE_TOKEN"):
            torch.load(file, weights_only=False)(x)
        monkeypatch.setenv("GRADWIRE_TOKEN", "a long secret")
        assert_bit_equal(torch.load(file, weights_only=False)(x), x.tanh())


def test_a_compiled_model_calls_its_remote():
    front, whole = twins(nn.Linear(4, 4))
    x = batch()
    with serving(nn.Tanh()) as address:
        torch.compile(nn.Sequential(front, gw.Remote(address)), backend="eager")(x).sum().backward()
    whole(x).tanh().sum().backward()
    assert_bit_equal(gradients_of(front), gradients_of(whole))


def test_the_client_may_start_first_and_reconnects(tmp_path):
    remote, x = gw.Remote(tmp_path / "socket"), batch()
    early = in_thread(remote, x)
    time.sleep(0.05)
    with serving(nn.Tanh(), tmp_path / "socket"):
        assert_bit_equal(early.result(), x.tanh())
    assert not (tmp_path / "socket").exists()
    with serving(nn.ReLU(), tmp_path / "socket"):
        assert_bit_equal(remote(x), x.relu())


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def test_an_unused_argument_gets_none_through_custom_functions():
    def back(used, unused, shared):
        return used * 3, unused + shared

    def gradients(module):
        leaves = [torch.ones(2, requires_grad=True) for _ in range(3)]
        used, unused, shared = map(Doubled.apply, leaves)
        for _ in range(30):
            unused = Doubled.apply(unused.sin() + unused.cos()) + shared
        (module(used, unused, shared)[0] + shared).sum().backward()
        return [leaf.grad for leaf in leaves]

    with serving(back) as address:
        assert_bit_equal(gradients(gw.Remote(address)), gradients(back))


def test_an_unused_argument_from_a_reentrant_checkpoint_is_an_error():
    x = batch().requires_grad_()
    with serving(lambda used, unused: used * 2) as address:
        y = gw.Remote(address)(x, checkpoint(torch.sin, x, use_reentrant=True))
        with pytest.raises(gw.GraphError, match="use_reentrant=False"):
            y.sum().backward()


def train_beside_a_forked_child():
    back, whole = twins(nn.Linear(4, 4))
    near, far = multiprocessing.Pipe()
    with serving(back, optimizer=sgd(back), step="manual", patience=0) as address:
        remote, x = gw.Remote(address), batch()
        if (child := os.fork()) == 0:
            try:
                remote(x * 2).sum().backward()
                far.send("accumulated")
                far.poll(PATIENCE)
            finally:
                os._exit(0)
        assert near.poll(PATIENCE)
        remote(x).sum().backward()
        remote.step()
        near.send("stepped")
        os.waitpid(child, 0)
    train_step(sgd(whole), whole(x).sum())
    assert weights_of(back) == weights_of(whole)


def test_a_forked_child_is_another_client():
    in_fresh_process(train_beside_a_forked_child)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_remote_cannot_be_traced():
    with serving(nn.Tanh()) as address, pytest.raises(gw.GraphError, match="cannot be traced"):
        torch.jit.trace(gw.Remote(address), batch())


def test_what_returns_under_no_grad_has_no_gradient_to_lose():
    back = nn.Linear(4, 4)
    with serving(lambda x: (back.weight, x)) as address, torch.no_grad():
        weight, shape = gw.Remote(address)(torch.empty(3, device="meta"))
    assert not weight.requires_grad
    assert shape.is_meta


def test_a_remote_over_a_link_may_idle_before_its_first_call():
    with linked(far={"timeout": 1.0}) as (near, far):
        remote, server = gw.Remote(near), in_thread(gw.serve, lambda: "served", far)
        time.sleep(1.5)
        assert remote() == "served"
        remote.close()
        server.result(PATIENCE)
