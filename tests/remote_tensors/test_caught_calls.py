"""Functions that are caught above autograd, and run whole on the worker."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import gradwire as gw
from gradwire._remote_tensors import whole_calls
from support.compare import assert_bit_equal, gradients_of
from support.workers import discarding


@pytest.fixture
def upload(worker):
    layer = nn.Linear(2, 2)
    with discarding(worker.offload(layer)):
        yield layer.weight._handle.proxy.upload


def ops_queued_by(function, tensor):
    queue = tensor._handle.proxy.queue
    function(tensor)
    before = queue.total_op_count
    function(tensor)
    return queue.total_op_count - before


CALLS = {
    "linear": lambda x: functional.linear(x, x[0], x[0, 0, :3]),
    "linear of a transpose": lambda x: functional.linear(x.transpose(0, 1), x[0]),
    "slices": lambda x: x[1, ..., None, 1::2],
    "chunks": lambda x: x.chunk(2, dim=-1),
    "a copying reshape": lambda x: x.transpose(0, 2).reshape(-1),
    "a local operand": lambda x: torch.arange(4.0) * x - torch.tensor(2),
    "a cast": lambda x: x.to(torch.bfloat16).type_as(x).to("cpu", torch.float64),
    "cat": lambda x: torch.cat([x, x[:, :1], torch.ones(2, 2, 4)], dim=-2),
    "cat with promotion": lambda x: torch.cat([x, x.double(), torch.empty(0)]),
    "attention": lambda x: functional.scaled_dot_product_attention(*[x[None]] * 3, is_causal=True),
    "layer norm": lambda x: functional.layer_norm(x, (4,), x[0, 0]),
    "an activation in place": lambda x: functional.silu(x.clone(), inplace=True),
    "dropout that keeps all": lambda x: functional.dropout(x, 0.0) + functional.dropout(x, 1.0),
    "an update": lambda x: x.clone().lerp_(x * 2, 0.3).addcdiv_(x, x + 9, value=-0.1),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_results_have_the_values_and_strides_of_one_process(upload, mode):
    x = torch.randn(2, 3, 4)
    remote = upload(x)
    for name, call in CALLS.items():
        with mode():
            expected, found = call(x), call(remote)
        pairs = zip(expected, found, strict=True) if name == "chunks" else [(expected, found)]
        for local, each in pairs:
            assert each.stride() == local.stride(), name
            assert each.is_inference() == local.is_inference(), name
            assert_bit_equal(each.cpu(), local)


@torch.no_grad()
def test_a_composite_function_is_one_op(upload):
    weight = upload(torch.randn(4, 4))
    assert ops_queued_by(lambda x: functional.linear(x, weight), upload(torch.randn(2, 3, 4))) == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_through_a_view_is_noticed_by_autograd(upload, mode):
    saved = upload(torch.randn(4)).requires_grad_() * 2
    loss = saved.sin().sum()
    with mode():
        view = saved.view(2, 2)[0]
        view.mul_(2.0)
    assert view._base is saved
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("view", [lambda x: x.chunk(2)[0], lambda x: x.mT.narrow(0, 0, 1)])
def test_a_composite_view_of_an_output_is_tracked_under_inference_mode(worker, view):
    layer = nn.Linear(2, 2)
    with discarding(worker.offload(layer)):
        output = layer(torch.ones(2, 2))
        with torch.inference_mode():
            assert view(output)._base is output


@torch.no_grad()
def test_a_slice_follows_a_bound_that_is_a_tensor(upload):
    x = upload(torch.arange(5))
    for place in (upload, torch.clone):
        assert [x[: place(torch.tensor(n))].tolist() for n in (1, 3)] == [[0], [0, 1, 2]]


def test_a_strided_view_sees_a_write_through_numpy(worker):
    layer = nn.Linear(2, 3)
    with discarding(worker.offload(layer)), torch.no_grad():
        output = layer(torch.ones(2, 2))
        output.numpy()[:] = 7
        assert output.as_strided((6,), (1,)).tolist() == [7] * 6


@torch.no_grad()
def test_a_small_local_operand_is_read_anew_after_a_write(upload):
    remote, local = upload(torch.ones(32)), torch.ones(32)
    first = remote * local
    local.numpy()[:] = 2
    assert_bit_equal([first.cpu(), (remote * local).cpu()], [torch.ones(32), local])


@torch.no_grad()
def test_the_client_s_choice_of_attention_holds_inside_its_block(upload):
    def attend(x):
        with sdpa_kernel(SDPBackend.MATH):
            plain = functional.scaled_dot_product_attention(x, x, x)
        return plain.cpu(), functional.scaled_dot_product_attention(x, x, x).cpu()

    expected = attend(x := torch.randn(1, 2, 64, 16))
    assert not torch.equal(*expected)
    assert_bit_equal(attend(upload(x)), expected)


def test_the_client_s_determinism_holds_for_its_session_alone(worker, upload):
    def put(x):
        return x.clone().put_(torch.tensor([0]), torch.ones(1)).cpu()

    strict, other = upload(torch.zeros(2)), nn.Linear(2, 2)
    with discarding(worker.offload(other, timeout=77)):
        torch.use_deterministic_algorithms(True)
        try:
            with pytest.raises(gw.GraphError, match="does not have a deterministic"):
                put(strict)
        finally:
            torch.use_deterministic_algorithms(False)
        assert put(other.bias.detach())[0] == put(strict)[0] == 1


def test_a_python_function_of_each_element_is_refused(upload):
    with pytest.raises(gw.GraphError, match="apply_"):
        upload(torch.ones(2)).apply_(abs)


def test_a_parameter_s_own_methods_are_kept(worker):
    class Scaled(nn.Parameter):
        def sum(self):
            return "its own"

    layer = nn.Linear(2, 2)
    layer.weight = Scaled(layer.weight)
    with worker.offload(layer):
        assert layer.weight.sum() == "its own"


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("frozen", [(), (0,), (1,), (0, 1), (2,)])
def test_linear_has_torch_s_gradients_of_the_first_and_second_order(upload, has_bias, frozen):
    tensors = [torch.randn(3, 5, 7), torch.randn(7, 7), torch.randn(7)][: 2 + has_bias]

    def gradients(place):
        leaves = [place(x).requires_grad_(at not in frozen) for at, x in enumerate(tensors)]
        x, *weights = leaves
        y = functional.linear(x, *weights).tanh() + functional.linear(x, *weights).relu_() * x
        scale = place(torch.ones(())).requires_grad_()
        loss = (functional.linear(y, *weights).mT * scale).square().sum()
        leaves = [each for each in (*leaves, scale) if each.requires_grad]
        plain = torch.autograd.grad(loss, leaves, retain_graph=True)
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        second = torch.autograd.grad(loss + sum(each.square().sum() for each in first), leaves)
        return [each.detach().cpu() for each in (*plain, *first, *second)]

    assert_bit_equal(gradients(upload), gradients(torch.clone))


@pytest.mark.parametrize("is_leaf", [False, True])
@pytest.mark.parametrize("rows", [1, 300])
def test_linear_of_a_local_input_has_torch_s_gradients(upload, is_leaf, rows):
    tensors = [torch.randn(3, rows, 7), torch.randn(7, 7), torch.randn(7)]

    def gradients(place):
        leaves = [each.requires_grad_() for each in (tensors[0].clone(), *map(place, tensors[1:]))]
        x, *weights = leaves
        x = x if is_leaf else x.sin()
        y = functional.linear(x, *weights).tanh() + functional.linear(x, weights[0]) * x
        loss = y.square().sum()
        plain = torch.autograd.grad(loss, leaves, retain_graph=True)
        assert type(plain[0]) is torch.Tensor
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        second = torch.autograd.grad(loss + sum(each.square().sum() for each in first), leaves)
        return [each.detach().cpu() for each in (*plain, *first, *second)]

    assert_bit_equal(gradients(upload), gradients(torch.clone))


def test_layers_that_read_one_local_input_wait_once_for_its_gradient(worker):
    layers, encoder = nn.ModuleList(nn.Linear(8, 8) for _ in range(6)), nn.Linear(8, 8)
    with discarding(worker.offload(layers)) as session:
        memory = encoder(torch.randn(2, 3, 8))
        outputs = [layer(memory) for layer in layers]
        before = session.round_trips
        torch.autograd.backward(outputs, [torch.ones(2, 3, 8)] * 6)
        assert session.round_trips - before == 1
    assert type(encoder.weight.grad) is torch.Tensor


def test_a_batched_backward_passes_through_linear(worker):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(2, 3, 4)
    expected = torch.autograd.functional.jacobian(model, x, vectorize=True)
    with discarding(worker.offload(model)):
        assert_bit_equal(torch.autograd.functional.jacobian(model, x, vectorize=True), expected)


def test_linear_is_one_op_forward_and_one_backward(upload):
    x, weight = (upload(torch.randn(size)).requires_grad_() for size in [(2, 3, 4), (4, 4)])

    def step(gradient):
        torch.autograd.grad(functional.linear(x, weight), [x, weight], gradient)

    assert ops_queued_by(step, upload(torch.randn(2, 3, 4))) == 2


def test_linear_notices_a_write_only_to_what_it_saved(upload):
    x, weight = upload(torch.randn(2, 3, 4)).requires_grad_() * 2, upload(torch.randn(4, 4))
    frozen, trained = (functional.linear(x, w) for w in (weight, weight.clone().requires_grad_()))
    x.add_(1)
    frozen.sum().backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        trained.sum().backward()


# With gradients, only an accelerator is sent other calls whole. These tests ask that of a CPU.


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.norm, self.project = nn.LayerNorm(8), nn.Linear(8, 8)
        self.batch_norm, self.gru = nn.BatchNorm1d(5), nn.GRU(8, 8, batch_first=True)
        self.dropout = dropout

    def forward(self, x):
        y = self.project(self.norm(x))[:, None]
        y = functional.scaled_dot_product_attention(y, y * 2, y + 1, dropout_p=self.dropout)
        return self.gru(self.batch_norm(x + y[:, 0]))[0]


def sent_whole(worker, model):
    session = worker.offload(model)
    next(model.parameters())._handle.proxy.queue.sends_calls_whole = True
    return session


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_whole_calls_give_the_same_gradients_and_leave_no_graph(worker, is_checkpointed):
    model, x = Block(), torch.randn(3, 5, 8)
    twin = copy.deepcopy(model)

    def step(each):
        output = checkpoint(each, x, use_reentrant=False) if is_checkpointed else each(x)
        output.square().sum().backward()

    with sent_whole(worker, model):
        queue, sizes = model.norm.weight._handle.proxy.queue, []
        for _ in range(3):
            step(model), step(twin)
            sizes.append(queue.used_bytes)
        assert sizes[1] == sizes[2]
        assert "RemoteCall" in model(x).grad_fn.name()
        twin(x)
    # A gradient is laid out like its input, and a kernel's rounding may depend on that.
    torch.testing.assert_close(gradients_of(model), gradients_of(twin))
    assert_bit_equal(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing_draws_a_whole_call_s_dropout_again(worker, use_reentrant):
    model, x = Block(dropout=0.5), torch.randn(3, 5, 8, requires_grad=True)
    found = []
    with sent_whole(worker, model):
        for run in (model, lambda x: checkpoint(model, x, use_reentrant=use_reentrant)):
            torch.manual_seed(0)
            x.grad = None
            run(x).square().sum().backward()
            found.append(x.grad)
    torch.testing.assert_close(*found)


def test_a_write_to_a_whole_call_s_input_is_noticed(worker):
    norm = nn.LayerNorm(4)
    with sent_whole(worker, norm):
        x = norm.weight * torch.randn(2, 4)
        output = functional.layer_norm(x, (4,))
        x.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            output.sum().backward()


def test_two_gradients_of_a_whole_call_share_no_memory():
    options = {"seed": None, "autocast": None, "wanted": [0, 1], "dtypes": [torch.float32]}
    a, b, cpu = torch.ones(2), torch.ones(2), torch.device("cpu")
    _, graph = whole_calls.run_call(lambda a, b: (a + b) ** 2, cpu, a, b, options=options)
    options |= {"dtypes": [torch.float32, torch.float32, torch.bool], "allow_unused": False}
    first, second, _, graph = whole_calls.run_backward(graph, [a], options=options)
    assert first.data_ptr() != second.data_ptr()
    twice = whole_calls.run_backward(graph, [a, b, None], options=options | {"wanted": []})
    assert [each.tolist() for each in twice] == [[4, 4], [4, 4], [True, True]]


def loss_of_attention_weights(model, x):
    return model["attention"](x, x, x)[1].square().sum()


def gradient_penalty(model, x):
    (slope,) = torch.autograd.grad(model["norm"](x)[..., 0].sum(), x, create_graph=True)
    return slope.square().sum()


@pytest.mark.parametrize("loss_of", [loss_of_attention_weights, gradient_penalty])
def test_a_weight_that_the_loss_does_not_depend_on_gets_no_gradient(worker, loss_of):
    model = nn.ModuleDict({"attention": nn.MultiheadAttention(4, 2), "norm": nn.LayerNorm(4)})
    twin, x = copy.deepcopy(model), torch.randn(3, 2, 4, requires_grad=True)
    with sent_whole(worker, model):
        loss_of(model, x).backward()
    loss_of(twin, x).backward()
    found, expected = ([each.grad for each in one.parameters()] for one in (model, twin))
    assert any(each is None for each in expected)
    torch.testing.assert_close(found, expected)


def test_autocast_around_a_backward_reaches_a_whole_call(worker):
    model, x = nn.MultiheadAttention(8, 2), torch.randn(3, 2, 8)
    twin, plain = copy.deepcopy(model), copy.deepcopy(model)

    def step(each, autocasts):
        loss = each(x, x, x)[0].square().sum()
        with torch.autocast("cpu", enabled=autocasts):
            loss.backward()
        return each.out_proj.weight.grad.cpu()

    with sent_whole(worker, model):
        assert_bit_equal(step(model, True), expected := step(twin, True))
    assert not torch.equal(expected, step(plain, False))
