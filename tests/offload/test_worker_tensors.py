"""A tensor on a worker works as a tensor, also beside those at home, or raises."""

import copy
import io
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.functional import jacobian
from torch.utils.checkpoint import checkpoint

import gradwire as gw
from support.compare import assert_bit_equal, gradients_of
from support.links import PATIENCE, Calling, in_thread, serving
from support.workers import assert_same_as_at_home, discarding, is_far, middle, small_network, train


@pytest.fixture
def layer(worker):
    layer = nn.Linear(4, 4)
    with discarding(worker.offload(layer)) as layer.far:
        yield layer


def test_reading(layer):
    weight = layer.weight.detach()
    home = weight.cpu()
    assert (is_far(weight), type(home)) == (True, torch.Tensor)
    assert weight.tolist() == weight.numpy().tolist() == home.tolist()
    assert (weight[1, 2].item(), f"{weight[1, 2]:.3f}") == (home[1, 2].item(), f"{home[1, 2]:.3f}")
    assert repr(home) in repr(weight)
    assert torch.equal(weight, home)
    torch.testing.assert_close(weight, home)
    assert_bit_equal(gw.loads(gw.dumps(weight)), home)


@pytest.mark.parametrize(
    ("use", "call"),
    [
        (lambda weight: weight.data_ptr(), "data_ptr"),
        (lambda weight: weight.data.untyped_storage(), "untyped_storage"),
        (lambda weight: (weight * 2).detach().resize_(100), "resize_"),
        (lambda weight: torch.empty(0).set_(weight.detach()), "set_"),
        (lambda weight: setattr(torch.ones(4, 4), "data", weight), ".data"),
        (lambda weight: setattr(weight, "data", weight.to("meta")), ".to"),
    ],
)
def test_what_needs_its_memory_here_raises(layer, use, call):
    with pytest.raises((gw.GraphError, RuntimeError), match=call):
        use(layer.weight)


def writes_to_its_argument(self, x):
    return x.mul_(self.inner.bias).relu_()


def writes_to_a_slice_at_home(self, x):
    result = torch.zeros(3, 8)
    result[:, 2:6] = self.inner(x)
    return result.index_add_(0, torch.tensor([2, 0, 2]), self.inner(x).repeat(1, 2))


def writes_through_views(self, x):
    y = self.inner(x)
    y[1:, ::2].mul_(x[:2, :2])
    return y.t_().unsqueeze_(0).transpose_(0, 2) * self.inner.weight.matmul(x[0]).sum()


def depends_on_data(self, x):
    y = self.inner(x)
    rows = torch.where(y[:, 0] > y[:, 0].min())[0]
    return y[rows].sum() * y[y > 0].exp() * (2 if y.sum() > 0 else 3) + y.argmax(1).unique().sum()


def writes_with_out(self, x):
    y = self.inner(x)
    with torch.no_grad():
        torch.maximum(self.inner.bias, x[0], out=self.inner.bias)
        parts = torch.add(y, 1, out=y.new_empty(0)), torch.mul(y, 2, out=torch.empty(3, 4))
        values, _ = torch.max(y, 0, out=(y.new_empty(4), y.new_empty(4, dtype=torch.int64)))
    return y * parts[0] * parts[1] * values


def is_complex(self, x):
    z = torch.view_as_complex(self.inner(x).view(3, 2, 2)) * 1j
    resolved = z.conj().resolve_conj()
    resolved += 1
    z.conj().imag.mul_(2)
    return (z.conj() @ resolved.mH).abs()


def rewrites_a_table(self, x):
    """NumPy moves no version counter."""
    table, total = torch.ones(64), 0
    for _ in range(3):
        total = total + self.inner.bias.detach().repeat(16) * table
        table.numpy()[5] += 1
    return total[5] * self.inner(x)


def promotes_integers(self, x):
    torch.set_default_dtype(torch.float64)
    try:
        return self.inner(x).argsort() / 3 * self.inner(x)
    finally:
        torch.set_default_dtype(torch.float32)


@torch.library.custom_op("tests::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy() / 2)


halve.register_autograd(lambda _, gradient: gradient / 2)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        return -gradient * ctx.saved_tensors[0], gradient.sum(0)


FORWARDS = [
    writes_to_its_argument,
    writes_to_a_slice_at_home,
    writes_through_views,
    depends_on_data,
    writes_with_out,
    is_complex,
    rewrites_a_table,
    promotes_integers,
    lambda self, x: halve(self.inner(x)),
    lambda self, x: Reversal.apply(x, self.inner.bias),
    lambda self, x: torch.eye(3).to_sparse() @ self.inner(x),
    lambda self, x: (
        nn.functional.embedding(torch.tensor([1, 1]), self.inner.weight, sparse=True) * x[0]
    ),
    lambda self, x: self.norm[0](self.inner(x)) * self.norm[0].running_mean,
]


@pytest.mark.parametrize("forward", FORWARDS)
def test_a_forward_that_mixes_places(worker, forward):
    def program(model):
        x = model[0](torch.randn(3, 4))
        y = model[1](x)
        y.square().sum().backward()
        found = gradients_of(model)
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        return x, y, found, model[1].norm[0].state_dict()

    # The BatchNorm is in a plain list, so it stays at home.
    block = Calling(forward, inner=nn.Linear(4, 4), norm=[nn.BatchNorm1d(4)])
    assert_same_as_at_home(worker, nn.Sequential(nn.Linear(4, 4), block), lambda x: x[1], program)


@pytest.mark.parametrize("cls", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("is_packed", [False, True])
def test_recurrent_layers(worker, cls, is_packed):
    def program(network):
        x = torch.randn(5, 2, 3)
        output, _ = network(nn.utils.rnn.pack_padded_sequence(x, [5, 2]) if is_packed else x)
        (output.data if is_packed else output).sum().backward()
        return gradients_of(network)

    assert_same_as_at_home(worker, cls(3, 4, 2, bidirectional=True), lambda x: x, program)


@pytest.mark.parametrize("batch", [1, 3])
def test_convolutions_of_a_channels_last_input(worker, batch):
    def program(network):
        x = torch.randn(batch, 9, 9, 8).permute(0, 3, 1, 2).requires_grad_()
        (y := network(x)).square().sum().backward()
        return y, y.stride(), x.grad, gradients_of(network)

    layers = nn.Conv2d(8, 8, 3, groups=8), nn.BatchNorm2d(8), nn.ConvTranspose2d(8, 4, 1)
    assert_same_as_at_home(worker, nn.Sequential(*layers), lambda x: x, program)


OPTIMIZERS = [
    (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "fused": True}),
    (torch.optim.Adam, {"amsgrad": True}),
    (torch.optim.AdamW, {"foreach": True}),
    (torch.optim.AdamW, {"fused": True}),
    (torch.optim.Adafactor, {}),
    (torch.optim.Adagrad, {}),
    (torch.optim.NAdam, {"foreach": True}),
    (torch.optim.Rprop, {}),
    (torch.optim.LBFGS, {"max_iter": 2}),
]


@pytest.mark.parametrize(("cls", "options"), OPTIMIZERS)
def test_optimizers_with_loss_scaling(worker, cls, options):
    def program(model):
        optimizer, scaler = cls(model.parameters(), **options), torch.amp.GradScaler("cpu")

        def closure(scale=lambda loss: loss):
            optimizer.zero_grad()
            scale(loss := model(torch.randn(6, 4)).square().mean()).backward()
            return loss

        for step in range(3):
            if cls is torch.optim.LBFGS:
                optimizer.step(closure)
                continue
            closure(scaler.scale)
            model[2].bias.grad[0] *= torch.inf if step == 1 else 1
            scaler.step(optimizer)
            scaler.update()
        return optimizer.state_dict()["state"], scaler.get_scale()

    assert_same_as_at_home(worker, small_network(), middle, program)


def test_a_step_moves_no_weights(worker):
    model = nn.Sequential(nn.Linear(4, 256), nn.Linear(256, 256), nn.Linear(256, 2))
    optimizer = torch.optim.Adam(model.parameters(), amsgrad=True)
    train(model, optimizer, 1)
    with discarding(worker.offload(model[1])) as far:
        train(model, optimizer, 1)
        before = far.round_trips, far.sent_bytes + far.received_bytes
        train(model, optimizer, 1)
        assert far.round_trips - before[0] == 2
        assert far.sent_bytes + far.received_bytes - before[1] < model[1].weight.nbytes / 5


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_follows_the_seed_and_repeats_under_checkpointing(worker, reentrant):
    model = nn.Sequential(nn.Linear(4, 4000), nn.Dropout(0.25))

    def run(seed, call=lambda x: model(x)):
        torch.manual_seed(seed)
        model.zero_grad()
        x = torch.ones(1, 4, requires_grad=True)
        outputs = call(x), call(x)
        sum(outputs).square().sum().backward()
        return outputs, x.grad, gradients_of(model)

    with discarding(worker.offload(model)):
        (first, second), *_ = expected = run(1)
        assert 0.2 < (first == 0).float().mean() < 0.3
        assert not first.equal(second)
        assert not first.equal(run(2)[0][0])
        assert_bit_equal(run(1, lambda x: checkpoint(model, x, use_reentrant=reentrant)), expected)


def test_a_generator_of_one_s_own(layer):
    def draws(seed):
        generator, weight = torch.Generator().manual_seed(seed), layer.weight.detach()
        uniform = torch.empty_like(weight).uniform_(generator=generator)
        return uniform.tolist(), torch.poisson(weight.abs() * 99, generator).tolist()

    state = torch.get_rng_state()
    assert draws(1) == draws(1) != draws(2)
    assert state.equal(torch.get_rng_state())
    assert torch.randn_like(layer.weight).tolist() != torch.randn_like(layer.weight).tolist()


def test_a_tensor_from_home_is_sent_once_and_dropped_with_it(layer):
    table, bias = torch.randn(4, 10_000), layer.bias.detach()[:, None]
    before = layer.far.sent_bytes
    for _ in range(5):
        (bias * table.unsqueeze(0)).sum().item()
    assert table.nbytes < layer.far.sent_bytes - before < 1.1 * table.nbytes


def test_assigning_to_data(layer):
    weight, values = layer.weight, torch.randn(4, 4)
    layer.weight.data = values
    layer.bias.data = layer.bias.data * 0
    assert layer.weight is weight
    assert is_far(weight)
    assert_bit_equal(layer(torch.eye(4)), values.t())


def test_a_write_to_what_was_assigned_to_data_is_not_missed(layer):
    flat = torch.randn(20)
    nn.utils.vector_to_parameters(flat, layer.parameters())
    assert_bit_equal(layer(torch.zeros(4)), flat[16:])
    flat[-1] += 1
    with pytest.raises(gw.GraphError, match="has changed since it was assigned"):
        layer(torch.zeros(4))
    nn.utils.vector_to_parameters(flat, layer.parameters())
    expected, memory = flat[16:].clone(), weakref.ref(flat.untyped_storage())
    del flat
    assert memory() is None
    assert_bit_equal(layer(torch.zeros(4)), expected)


def test_copies_of_a_module_are_at_home(worker):
    model, x = small_network().eval(), torch.randn(3, 4)
    with discarding(worker.offload(middle(model))):
        expected, copied, file = model(x), copy.deepcopy(model), io.BytesIO()
        torch.save(model, file)
    for each in copied, torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert not any(map(is_far, each.state_dict().values()))
        assert_bit_equal(each(x), expected)


def test_a_state_dict_follows_the_weights_and_loads(worker):
    model, other = small_network(), small_network(1)
    with discarding(worker.offload(middle(model))):
        state = model.state_dict()
        assert state["2.weight"].data_ptr()
        model.load_state_dict(other.state_dict())
        assert_bit_equal(state, other.state_dict())
        model.load_state_dict(small_network(2).state_dict(), assign=True)
        assert_bit_equal(model(torch.ones(2, 4)), small_network(2)(torch.ones(2, 4)))
        assert is_far(model[2].weight)


def clip(optimizer, *_):
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)


def test_beside_a_served_module(worker):
    model, twin = small_network(), small_network()
    with serving(model[7], trainable=True) as address, gw.Remote(address) as remote:
        whole = nn.Sequential(*model[:7], remote)
        with worker.offload(middle(model)):
            for each in (whole, twin):
                optimizer = torch.optim.AdamW(each.parameters(), foreach=True)
                optimizer.register_step_pre_hook(clip)
                train(each, optimizer, 3)
        assert_bit_equal(whole.state_dict(), twin.state_dict())


def test_a_cut_after_offloaded_layers_gets_its_gradient_back(layer):
    sent = layer(torch.ones(2, 4))
    received = gw.loads(gw.dumps(sent, graph=False))
    received.sum().backward()
    gw.backward(sent, gw.dumps_grads(received))
    assert layer.bias.grad.tolist() == [2.0] * 4


@pytest.mark.parametrize("is_recorded", [False, True])
def test_a_graph_through_a_worker_does_not_travel(layer, is_recorded):
    with gw.record() as record:
        y = layer(torch.ones(2, 4)).tanh()
    with pytest.raises(gw.GraphError, match="graph=False"):
        gw.dumps(y, record=record if is_recorded else None)


def test_a_result_can_become_the_data_of_a_tensor_at_home(layer):
    target, result = nn.Parameter(torch.ones(1)), layer.weight.data.t() * 2
    target.data = result
    assert type(target.data) is torch.Tensor
    assert target.detach().numpy().tolist() == (layer.weight.t() * 2).tolist()
    assert_bit_equal(result + 1, target.data + 1)
    with pytest.raises(gw.GraphError, match=r"\.cpu\(\)"):
        target.data = layer.weight.data[0]


def shares_new_weights(model):
    values = torch.randn(8, 8)
    model[2].weight, model[5].weight = nn.Parameter(values), nn.Parameter(values)
    return train(model, torch.optim.SGD(model.parameters(), lr=0.1), 2)


def with_dual_numbers(model):
    x = torch.randn(3, 4)
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(model.eval()(forward_ad.make_dual(x, x))))


@pytest.mark.parametrize(
    "program",
    [
        shares_new_weights,
        with_dual_numbers,
        lambda model: with_dual_numbers(model.requires_grad_(False)),
        lambda model: torch.func.jvp(model.eval(), (torch.randn(3, 4),), (torch.ones(3, 4),)),
        lambda model: torch.func.jacrev(model.eval())(torch.randn(3, 4)),
        lambda model: jacobian(model.eval(), torch.randn(3, 4), vectorize=True),
    ],
)
def test_other_ways_to_differentiate(worker, program):
    assert_same_as_at_home(worker, small_network(), middle, program)


def test_an_encoder_that_nests_its_padded_input(worker):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False] * 3])
    with torch.no_grad():
        expected = encoder(x, src_key_padding_mask=padding)
        with discarding(worker.offload(encoder.layers)):
            torch.testing.assert_close(encoder(x, src_key_padding_mask=padding), expected)


def test_tracing_is_refused(layer):
    with pytest.raises(gw.GraphError, match=r"jit\.trace"):
        torch.jit.trace(layer, torch.ones(4))


@pytest.mark.parametrize("layers_of", [middle, lambda model: model[2]])
def test_a_compiled_model_trains_its_offloaded_layers(worker, layers_of):
    def program(model):
        torch.compiler.reset()
        compiled = torch.compile(model, backend="eager")
        return train(compiled, torch.optim.SGD(model.parameters(), lr=0.1), 2)

    assert_same_as_at_home(worker, small_network(), layers_of, program)


class Flip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def flips(self, x):
    y = self.inner(x)
    x = x.sin()
    return Flip.apply(y), x


def test_a_compiled_function_keeps_its_backward(worker):
    def program(block):
        torch.compiler.reset()
        torch.compile(block, backend="eager")(torch.randn(3, 4))[0].sum().backward()
        return gradients_of(block)

    assert_same_as_at_home(worker, Calling(flips, inner=nn.Linear(4, 4)), lambda x: x, program)


def test_channels_last_with_one_sample(worker):
    """The meta kernel and the CPU's give the first dimension different strides."""
    block = Calling(
        lambda self, x: self.norm((x * self.norm.weight).mT.view(1, 8, 4, 4) / 2),
        norm=nn.GroupNorm(2, 8),
    )
    x = torch.randn(1, 16, 8)
    expected = block(x)
    with discarding(worker.offload(block)):
        torch.testing.assert_close(block(x), expected)


def test_a_graph_through_a_worker_can_be_described(layer):
    assert "addmm" in str(gw.describe(layer(torch.ones(2, 4)))).lower()


def test_a_worker_in_a_thread_leaves_the_client_s_draws_alone(tmp_path):
    def draws(weight):
        torch.manual_seed(0)
        pairs = [(torch.randn_like(weight), torch.rand(2000)) for _ in range(100)]
        return [(far.sum().item(), home.sum().item()) for far, home in pairs]

    layer, ready, stop = nn.Linear(100, 100), threading.Event(), threading.Event()
    address = f"unix:{tmp_path / 'w'}"
    running = in_thread(gw.worker, address, ready=lambda _: ready.set(), stop=stop)
    try:
        assert ready.wait(PATIENCE)
        with discarding(gw.offload(layer, address)):
            assert draws(layer.weight) == draws(layer.weight)
    finally:
        stop.set()
        running.result(PATIENCE)
