"""A Remote has the served module's names, classes and state, and refuses what cannot reach it."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradwire as gw
from support.compare import assert_bit_equal
from support.links import (
    Calling,
    Peer,
    join_group,
    serving,
    sgd,
    synchronize,
    train_step,
    weights_of,
)
from support.processes import in_fresh_process
from support.split_runs import serving_for


class Scaled(nn.LayerNorm):
    pass


def make_back():
    torch.manual_seed(1)
    back = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), Scaled(4), nn.Linear(4, 4))
    back[3].weight = back[0].weight
    return back


@pytest.fixture
def open_pair():
    back = make_back()
    with serving(back, trainable=True) as address, gw.Remote(address) as remote:
        yield remote, back


def test_names_classes_and_ties_are_the_served_module_s(open_pair):
    remote, back = open_pair
    for listing in ("named_parameters", "named_buffers", "named_modules"):
        assert [*dict(getattr(remote, listing)())] == [*dict(getattr(back, listing)())]
    assert isinstance(remote[2], nn.LayerNorm)
    assert isinstance(remote[1], nn.BatchNorm1d)
    assert remote[0].in_features == 4
    assert remote[3].weight is remote[0].weight
    assert all(isinstance(each, nn.Parameter) for each in remote.parameters())


def test_a_saved_state_dict_is_plain_and_loads_into_the_whole_model(open_pair):
    remote, back = open_pair
    remote(torch.randn(3, 4))
    file, whole = io.BytesIO(), nn.Sequential(make_back())
    torch.save(nn.Sequential(remote).state_dict(), file)
    whole.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert weights_of(whole[0]) == weights_of(back)
    assert whole[0][1].num_batches_tracked == 1


def test_loading_and_initializing_write_to_the_server(open_pair):
    remote, back = open_pair
    other = make_back()
    other(torch.randn(3, 4))
    remote.load_state_dict(other.state_dict())
    assert weights_of(back) == weights_of(other)
    for model in (remote, other):
        torch.manual_seed(2)
        nn.init.xavier_normal_(model[0].weight)
        model[0].bias.data[1:3] -= 1
    synchronize(remote)
    assert weights_of(back) == weights_of(other)


def test_a_state_dict_that_does_not_fit_is_torch_s_own_error(open_pair):
    remote, back = open_pair
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.bias"):
        remote.load_state_dict(back.state_dict() | {"0.bias": torch.ones(5)})


def test_hooks_on_a_parameter_run_as_in_one_process(open_pair):
    remote, x = open_pair[0], torch.randn(3, 4)
    whole = make_back()
    for model in (remote, whole):
        model[0].bias.register_hook(lambda gradient: gradient * 3)
        model(x).square().sum().backward()
    assert_bit_equal(remote[0].bias.grad.cpu(), whole[0].bias.grad)


@pytest.mark.parametrize("owner", ["client", "server"])
def test_hooks_on_a_parameter_that_a_call_did_not_use_do_not_run(owner):
    def make():
        layers = {name: nn.Linear(2, 1) for name in "ab"}
        return Calling(lambda self, name: getattr(self, name)(torch.ones(2)), **layers)

    def calls_of_hooks(model):
        calls, _optimizer = [], sgd(model)
        for name, parameter in model.named_parameters():
            parameter.register_hook(lambda gradient, name=name: calls.append(name))
            parameter.register_post_accumulate_grad_hook(lambda _, name=name: calls.append([name]))
        for names in ("a", "b", "ab", "b"):
            sum(map(model, names)).backward()
            yield sorted(map(str, calls))

    with serving_for(owner, make()) as address, gw.Remote(address) as remote:
        assert [*calls_of_hooks(remote)] == [*calls_of_hooks(make())]


def test_a_hooked_parameter_may_be_frozen_after_the_call(open_pair):
    (remote, _), x = open_pair, torch.randn(3, 4)

    def gradient_of(model):
        first, *_, last = model.parameters()
        loss = model(x).square().sum()
        last.register_post_accumulate_grad_hook(lambda _: None)
        last.requires_grad_(False)
        return torch.autograd.grad(loss, [first])[0].cpu()

    torch.testing.assert_close(gradient_of(remote), gradient_of(make_back()))


def test_a_penalty_on_the_weights_joins_the_gradient(open_pair):
    (remote, back), x = open_pair, torch.randn(3, 4)
    whole = make_back()
    for model in (remote, whole):
        penalty = sum(each.square().sum() for each in model.parameters())
        train_step(sgd(model), model(x).square().sum() + 0.1 * penalty)
    synchronize(remote)
    torch.testing.assert_close(back.state_dict(), whole.state_dict())


REFUSED = {
    "deepcopy": copy.deepcopy,
    "pickle": pickle.dumps,
    "an averaged model": torch.optim.swa_utils.AveragedModel,
    "a cast": lambda remote: nn.Sequential(remote).to(torch.bfloat16),
    "double": lambda remote: remote.double(),
    "calling a layer": lambda remote: remote[0](torch.ones(4)),
    "hooking a layer": lambda remote: remote[0].register_forward_hook(print),
    "replacing a layer": lambda remote: setattr(remote, "0", nn.Linear(4, 4)),
    "replacing a weight": lambda remote: setattr(remote[0], "bias", nn.Parameter(torch.ones(4))),
    "a setting": lambda remote: setattr(remote[1], "momentum", 0.5),
    "appending": lambda remote: remote.append(nn.Softmax(1)),
    "inserting": lambda remote: remote.insert(0, nn.Tanh()),
    "deleting": lambda remote: remote.pop(1),
    "a layer's new child": lambda remote: setattr(remote[0], "head", nn.Tanh()),
    "a layer's new buffer": lambda remote: remote[0].register_buffer("scale", torch.ones(1)),
    "add_module": lambda remote: remote.add_module("head", nn.Tanh()),
    "functional_call": lambda remote: torch.func.functional_call(
        remote, {"0.bias": torch.ones(4)}, torch.randn(3, 4)
    ),
    "becoming data": lambda remote: setattr(nn.Linear(4, 4).bias, "data", remote[0].bias.data),
    "a slice": lambda remote: remote[1:],
    "assigning data": lambda remote: setattr(remote[0].bias, "data", torch.ones(4)),
    "a pointer": lambda remote: remote[0].bias.data_ptr(),
    "weight_norm": lambda remote: nn.utils.parametrizations.weight_norm(remote[0]),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_would_not_reach_the_server_raises(open_pair, name):
    remote, back = open_pair
    assert list(remote.parameters())
    with pytest.raises(gw.GraphError):
        REFUSED[name](remote)
    x = torch.randn(3, 4)
    assert_bit_equal(remote(x).detach(), back(x).detach())


def test_a_layer_that_was_replaced_before_connecting_raises_at_the_first_use(open_pair):
    remote = open_pair[0]
    setattr(remote, "3", nn.Linear(4, 2))
    with pytest.raises(gw.GraphError, match="replacing 3"):
        remote(torch.randn(3, 4))


def test_what_reaches_for_the_memory_of_a_weight_raises(open_pair):
    weight = open_pair[0][0].bias.data
    with pytest.raises(gw.GraphError, match="apply_"):
        weight.apply_(abs)
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.utils.dlpack.to_dlpack(weight)


@pytest.mark.parametrize("first", [None, torch.zeros(0)])
def test_a_buffer_that_a_call_has_made_or_resized_is_never_saved_wrongly(first):
    back = Calling(lambda self, x: setattr(self, "seen", x), layer=nn.Linear(1, 1))
    back.register_buffer("seen", first)
    with serving(back, trainable=True) as address:
        remote = gw.Remote(address)
        assert remote.state_dict().keys() == back.state_dict().keys()
        remote(torch.ones(3))
        with pytest.raises(gw.GraphError, match=r"first served with \(seen\)"):
            remote.state_dict()


@pytest.mark.parametrize("owner", ["client", "server"])
def test_two_parameters_never_share_a_gradient(owner):
    def make():
        weights = {name: nn.Parameter(torch.ones(3)) for name in "ab"}
        return Calling(lambda self, x: (self.a + self.b) * x, **weights)

    back, whole = make(), make()
    with serving_for(owner, back) as address, gw.Remote(address) as remote:
        for model in (remote, whole):
            optimizer = sgd(model)
            model(torch.arange(3.0)).sum().backward(inputs=list(model.parameters()))
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
    assert weights_of(back) == weights_of(whole)


def test_a_move_and_a_cast_to_its_own_dtype_change_nothing(open_pair):
    remote = open_pair[0]
    before = list(map(id, remote.parameters()))
    assert list(map(id, remote.to("cpu").float().parameters())) == before


def test_ops_that_conjugate_work_on_a_complex_weight():
    back = nn.Linear(3, 3, dtype=torch.complex64)
    with serving(back, trainable=True) as address, gw.Remote(address) as remote, torch.no_grad():
        for function in (torch.linalg.pinv, lambda w: w.mH @ w, lambda w: w.conj().imag + 1):
            assert_bit_equal(function(remote.weight).cpu(), function(back.weight))


def test_running_out_of_memory_raises_at_the_op_and_training_goes_on():
    back, whole, x = make_back(), make_back(), torch.randn(3, 4)
    limits = gw.Limits(tensor_bytes=1 << 20)
    with serving(back, trainable=True, limits=limits) as address, gw.Remote(address) as remote:
        for _ in range(3):
            fits = remote[0].bias.detach().new_zeros(200_000)
            with pytest.raises(torch.OutOfMemoryError, match="out of memory") as caught:
                fits + 1
            assert isinstance(caught.value, gw.LimitError)
            del fits, caught
        for model in (remote, whole):
            train_step(sgd(model), model(x).square().sum())
    assert weights_of(back) == weights_of(whole)


@pytest.mark.parametrize("has_noticed", [False, True])
def test_the_first_checkpoint_loads_into_a_restarted_server(has_noticed, tmp_path):
    address, file, x = tmp_path / "socket", tmp_path / "run.gw", torch.randn(3, 4)
    remote, whole = gw.Remote(address, timeout=1.0 if has_noticed else 30), make_back()
    with serving(make_back(), address, trainable=True):
        optimizers = {model: sgd(model) for model in (remote, whole)}
        for model, optimizer in optimizers.items():
            train_step(optimizer, model(x).square().sum())
        gw.save_checkpoint(file, remote, optimizers[remote])
    if has_noticed:
        with pytest.raises(gw.LinkError):
            remote(x)
    with serving(back := make_back(), address, trainable=True), remote:
        gw.load_checkpoint(file, remote, optimizers[remote])
        for model, optimizer in optimizers.items():
            train_step(optimizer, model(x).square().sum())
    assert weights_of(back) == weights_of(whole)


def test_one_client_at_a_time_may_write():
    back = make_back()
    with serving(back, trainable=True) as address:
        first, second = gw.Remote(address), gw.Remote(address)
        first.load_state_dict(make_back().state_dict())
        zeros = {name: torch.zeros_like(each) for name, each in back.state_dict().items()}
        with pytest.raises(gw.GraphError, match="another client is training"):
            second.load_state_dict(zeros)
        assert weights_of(back) == weights_of(make_back())
        first.close()
        second.load_state_dict(zeros)
        assert not back[0].weight.any()


def test_a_state_dict_with_more_than_tensors_is_refused():
    class Extra(nn.Linear):
        def get_extra_state(self):
            return 1

    with serving(Extra(2, 2), trainable=True) as address:
        remote = gw.Remote(address)
        with pytest.raises(gw.GraphError, match="_extra_state"):
            remote.state_dict()


def wrap_in_data_parallel(folder):
    from torch.distributed.fsdp import fully_shard

    join_group(0, 1, folder / "store")
    with serving(make_back(), trainable=True) as address:
        model = nn.Sequential(nn.Linear(4, 4), gw.Remote(address))
        for wrap in (nn.parallel.DistributedDataParallel, fully_shard):
            with pytest.raises(gw.GraphError, match="wrap only the front"):
                wrap(model)
        with pytest.raises(gw.GraphError, match="wrap only the front"):
            dist.all_reduce(model[1][0].bias.detach())
    back = make_back()
    for options in ({}, {"optimizer": sgd(back)}, {"optimizer": sgd(back), "step": "manual"}):
        with serving(back, **options) as address:
            model = nn.Sequential(nn.Linear(4, 4), gw.Remote(address))
            with pytest.raises(gw.GraphError, match="wrap only the front"):
                nn.parallel.DistributedDataParallel(model)
    with serving(back.requires_grad_(False)) as address:
        model, x = nn.Sequential(nn.Linear(4, 4), gw.Remote(address)), torch.randn(3, 4)
        nn.parallel.DistributedDataParallel(model)(x).square().sum().backward()
        expected = torch.autograd.grad(back(model[0](x)).square().sum(), model[0].bias)
        assert_bit_equal(model[0].bias.grad, expected[0])


def test_data_parallel_over_remote_parameters_raises(tmp_path):
    in_fresh_process(wrap_in_data_parallel, tmp_path)


def serve_replica(pipe, rank, owner, folder):
    join_group(rank, 2, folder / "store")
    torch.manual_seed(1)
    layer = nn.Linear(4, 4)
    with serving_for(owner, nn.parallel.DistributedDataParallel(layer)) as address:
        pipe.send(address)
        pipe.recv()
    pipe.send(weights_of(layer))


def shard(rank, step):
    return torch.full((1, 4), rank - 2.0 * step)


def train_on_shard(pipe, rank, address):
    with gw.Remote(address) as remote:
        optimizer = sgd(remote)
        for step in range(3):
            train_step(optimizer, remote(shard(rank, step)).sum())


@pytest.mark.parametrize("owner", ["client", "server"])
def test_a_served_data_parallel_module_still_reduces(owner, tmp_path):
    torch.manual_seed(1)
    whole = nn.Linear(4, 4)
    optimizer = sgd(whole)
    for step in range(3):
        train_step(optimizer, whole(torch.cat([shard(0, step), shard(1, step)])).sum() / 2)
    with (
        Peer(serve_replica, 0, owner, tmp_path) as first,
        Peer(serve_replica, 1, owner, tmp_path) as second,
        Peer(train_on_shard, 0, first.hear()) as one,
        Peer(train_on_shard, 1, second.hear()) as other,
    ):
        assert (one.exit_status(), other.exit_status()) == (0, 0)
        for server in (first, second):
            server.tell()
            assert server.hear() == weights_of(whole)


def test_an_augmented_assignment_to_a_buffer_writes_once():
    back = nn.BatchNorm1d(2)
    with serving(back, trainable=True) as address, gw.Remote(address) as remote:
        remote.running_var += 2
    assert back.running_var.tolist() == [3, 3]


def test_emptying_a_served_container_is_an_error():
    back = nn.Sequential(nn.ModuleDict({"head": nn.Linear(2, 2)}))
    with serving(back, trainable=True) as address, gw.Remote(address) as remote:
        with pytest.raises(gw.GraphError, match="would not reach"):
            remote[0].clear()
        assert [*remote[0]] == ["head"]
