"""Programs of PyTorch's own ops in which a recorder or a reader of nodes could go wrong."""

import torch
from torch import nn
from torch.nn import functional

import gradwire as gw
from support.costs import peak_memory
from support.models import tiny_ops
from support.routes import assert_crosses, both_routes, case_of, each_program, leaf, send

aten = torch.ops.aten

EXPRESSIONS = {
    # Nodes whose fields Python cannot read, or reads wrongly.
    "negative_dimensions": lambda x: x.softmax(-1).sum((-1, -2), keepdim=True).squeeze(-2),
    "negative_indices": lambda x: x[-3:-1, -1].roll(-1, -1) * x.diagonal(-2),
    "cat_of_mixed_sizes": lambda x, w: torch.cat([x[:1], torch.ones(2, 4), w, x[:0]], -2),
    "cat_of_mixed_dtypes": lambda x, w: torch.cat([x.double(), w.bfloat16(), x], 1),
    "cat_with_a_legacy_empty": lambda x: torch.cat([x, torch.empty(0), x * 2], 1),
    "block_diag": lambda x, w: torch.block_diag(x[:2], w[0], torch.ones(1, 2), w[0, 0]),
    "as_strided": lambda x: (x * 2)[1:].as_strided((3, 3), (1, 2), 5),
    "as_strided_outside_its_view": lambda x: (x * 2)[2:].as_strided((8,), (1,), 2),
    "native_dropout_training": lambda x: torch.native_dropout(x, 0.3, True)[0],
    "native_dropout_evaluating": lambda x: torch.native_dropout(x, 0.3, False)[0],
    "column_major_products": lambda x, w: torch.addmm(x[0], x.t(), w.t(), beta=0.3) @ w.t(),
    "product_with_a_constant": lambda x: x.t() @ torch.randn(4, 4).t(),
    "in_place_only_node": lambda x: functional.leaky_relu_(x * 2, 0.2),
    "in_place_activations": lambda x: functional.hardtanh_(functional.elu_(x * 2) * 3) + 1,
    "in_place_threshold": lambda x: functional.threshold(x * 2, 0.1, 20.0, inplace=True),
    "in_place_polygamma": lambda x: (x.exp() + 1).polygamma_(1),
    "copy": lambda x, w: (x.double() * 2).copy_(w[0]),
    # Python numbers promote otherwise than 0-dim tensors.
    "number_with_bfloat16": lambda x: x.bfloat16() * 1.0001 / 3.3,
    "number_with_a_0_dim_tensor": lambda x: x.half().sum() * 0.1234567,
    "double_0_dim_tensor": lambda x: x.sum() * torch.tensor(0.1, dtype=torch.float64),
    "whole_and_complex_numbers": lambda x: (x**2 * 3 + True) * (1 + 2j),
    "huge_and_special_numbers": lambda x: x.clamp(-torch.inf, 2**40) * -0.0 + 2 / x,
    "mixed_dtypes": lambda x, w: x.double() * w.half() + torch.arange(4),
    # View bits and tensors with no memory.
    "conjugate_views": lambda x, w: torch.complex(x, w).conj() @ torch.complex(w, x).mH,
    "conjugate_and_plain_twin": lambda x, w: (z := torch.complex(x, w)) * z.conj(),
    "negative_views": lambda x, w: (z := torch.complex(x, w)).conj().imag * z.imag,
    "zero_tensor": lambda x: x * torch._efficientzerotensor((4, 4)) + x,
    "empty_tensors": lambda x: (x[:0] @ x).sum() + x[:, :0].exp().sum(1),
    # Several outputs, not all used or differentiable.
    "unused_outputs": lambda x: x.split([1, 2, 1])[1].unbind(1)[2] * x.sort(0).values[0, :2],
    "integer_outputs": lambda x: (x.topk(2), x.argmax(), torch.var_mean(x, 0)[1]),
    "unsafe_ops": lambda x: aten._unsafe_view(x * 2, [2, 8]).unsafe_split(3, 1)[1].exp(),
    "uninitialised_then_filled": lambda x: (
        torch.empty(4, 4).fill_(2) * torch.empty_like(x).copy_(x)
    ),
    # Shapes and branches that depend on data.
    "boolean_mask": lambda x: x[x > 0].cumsum(0) * x.nonzero().shape[0],
    "item": lambda x: x * x.max().item() if x.sum() > 0 else x / x.min().item(),
    "index_with_gaps": lambda x: x.view(2, 2, 4)[torch.tensor([1, 1]), :, torch.tensor([0, 3])],
    "constant_from_a_list": lambda x: x * torch.tensor([1.0, 2.0, 3.0, 4.0]).mul_(2),
    # Sparse values and gradients.
    "sparse_result": lambda x: x.relu().to_sparse() * 2,
    "sparse_constant": lambda x: torch.sparse.mm(torch.randn(4, 4).relu().to_sparse(), x),
    "csr_constant": lambda x: torch.randn(4, 4).relu().to_sparse_csr() @ x,
    "sparse_gather": lambda x: x.gather(1, torch.tensor([[0, 0], [3, 1]]), sparse_grad=True),
    # Random draws.
    "normal_draws": lambda x: x * torch.randn_like(x) + torch.empty(4).uniform_().mul(x),
    "integer_draws": lambda x: x[torch.randperm(4)] * torch.randint(9, (4,)),
    "draws_from_values": lambda x: (
        x[torch.multinomial(x[0].softmax(0), 3)] * torch.poisson(x[0].exp())
    ),
    "private_generator": lambda x: x * torch.rand(4, generator=torch.Generator().manual_seed(5)),
    "in_place_dropout": lambda x: functional.dropout(x * 2, inplace=True),
    "feature_dropout": lambda x: functional.alpha_dropout(functional.dropout1d(x), training=True),
    "rrelu": lambda x: functional.rrelu(x, training=True),
    "gumbel_softmax": lambda x: functional.gumbel_softmax(x, hard=True),
    "reparameterised_gamma": lambda x: torch.distributions.Gamma(x.exp(), 1.0).rsample(),
    "attention_with_dropout": lambda x: functional.scaled_dot_product_attention(
        *[x[None, None]] * 3, dropout_p=0.3
    ),
    # A dispatch mode changes these formulas.
    "prod_and_min": lambda x: x.prod() + x.min() + x.relu().prod(0),
    "masked_fill_with_a_tensor": lambda x, w: x.masked_fill(x > 0, w[0, 0]),
}


def many_uses_of_one_tensor(x):
    # The sum's bits depend on the order in which the engine runs these nodes.
    branches = [(x * 10.0**power).sin() for power in (3, -2, 0, 4, -1, 1, 2)]
    return sum(branches[index] for index in (4, 0, 6, 2, 5, 1, 3))


def outputs_in_reverse_order(x):
    return [(x * 10.0**power).sin() for power in range(-2, 4)][::-1]


def in_place_on_a_view(x, w):
    h = x * 2
    h[1:3].mul_(w[:2])
    h.t()[0].sigmoid_()
    return h


def view_after_its_base_changed(x, w):
    h = x * 2
    row = h[1]
    h.add_(w).mul_(3)
    return row


def in_place_on_a_conjugate_view(x, w):
    z = torch.complex(x, w)
    z.conj().mul_(2j)
    return z


def in_place_on_a_negative_view(x, w):
    z = torch.complex(x, w)
    z.conj().imag.mul_(3)
    return z


def slice_assignment(x, w):
    h = torch.zeros(4, 4)
    h[0] = x[1].exp()
    h[:, 1:3] = w[:, :2] * h[:, :2].clone()
    h[3, 3] = 5
    return h


def index_assignment(x, w):
    h = x.clone()
    h[h > 0.5] = 0.0
    h[torch.tensor([0, 2])] += w[:2]
    return h


def input_that_the_forward_overwrites(x):
    constant = torch.ones(4, 4)
    first = x + constant
    constant.mul_(3)
    return first * constant


def no_grad_region(x, w):
    h = x * 2
    with torch.no_grad():
        scale = (h @ w).abs()
        h.clamp_(-1, 1)
        with torch.enable_grad():
            inner = w.exp()
    return h * scale + inner


def inference_region(x):
    with torch.inference_mode():
        shift = x.exp()
    return x * shift.clone() + shift


def detached_path(x):
    h = x.exp()
    return h + (h.round() - h).detach() * h


def write_through_a_detached_twin(x):
    h = x * 2
    h.detach().add_(1)
    return h.sin()


def loop_until_converged(x):
    h = x
    while h.norm() > 0.1:
        h = h.tanh() * 0.5
    return h


def gradient_penalty(x, w):
    score = (x @ w).tanh().sum()
    (gradient,) = torch.autograd.grad(score, x, create_graph=True)
    return gradient.square().sum() + score


def backward_inside_the_forward(x, w):
    (x * w).sum().backward()
    return (x * w.grad.clone()).sin() * w


def autocast(x, w):
    with torch.autocast("cpu"):
        h = functional.linear(x, w).relu() @ w
        with torch.autocast("cpu", enabled=False):
            exact = h.float() @ w
        return functional.mse_loss(h, exact), h


def vmap(x, w):
    return torch.vmap(lambda row: (row @ w).sin())(x)


def functional_gradient(x, w):
    return torch.func.grad(lambda inner: (inner @ w).tanh().sum())(x)


def foreach(x, w):
    products = torch._foreach_mul([x, w], [w, x.exp()])
    torch._foreach_add_(products, 1.5)
    return products[1], torch._foreach_norm(products)[0]


def scatter_into_strides(x, w):
    return torch.as_strided_scatter(x, w[:2, :2], (2, 2), (1, 4), 1).sin()


def out_argument(x):
    scale = torch.empty(0)
    torch.add(x.detach(), 1, out=scale)
    return x * scale


def shape_changed_in_place(x):
    h = x * 2
    h.unsqueeze_(0).transpose_(1, 2)
    return h.sin()


STATEMENTS = [
    many_uses_of_one_tensor,
    outputs_in_reverse_order,
    in_place_on_a_view,
    view_after_its_base_changed,
    in_place_on_a_conjugate_view,
    in_place_on_a_negative_view,
    slice_assignment,
    index_assignment,
    input_that_the_forward_overwrites,
    no_grad_region,
    inference_region,
    detached_path,
    write_through_a_detached_twin,
    loop_until_converged,
    gradient_penalty,
    backward_inside_the_forward,
    autocast,
    vmap,
    functional_gradient,
    foreach,
    scatter_into_strides,
    out_argument,
    shape_changed_in_place,
]
PROGRAMS = EXPRESSIONS | {function.__name__: function for function in STATEMENTS}


@both_routes
@each_program(PROGRAMS)
def test_a_program_crosses(route, program):
    assert_crosses(route, case_of(program))


LAYERS = {
    "spectral_norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
    "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
    "batch_norm_twice": lambda: nn.Sequential(*[nn.BatchNorm1d(4)] * 2),
    "batch_norm_evaluating": lambda: nn.BatchNorm1d(4).eval(),
    "cumulative_batch_norm": lambda: nn.BatchNorm1d(4, momentum=None),
    "instance_norm": lambda: nn.InstanceNorm1d(4, affine=True, track_running_stats=True),
    "group_norm": lambda: nn.GroupNorm(2, 4),
    "gru": lambda: nn.GRU(4, 3, bidirectional=True),
    "fake_quantize": lambda: torch.ao.quantization.FusedMovingAvgObsFakeQuantize(),
}


@both_routes
@each_program(LAYERS)
def test_a_layer_with_state_crosses(route, program):
    def case():
        layer, x = program(), leaf(3, 4, 4)
        return lambda: layer(x), {"x": x, **dict(layer.named_parameters())}

    assert_crosses(route, case)


@both_routes
def test_a_lazy_layer_crosses_from_its_first_call(route):
    assert_crosses(route, case_of(lambda x: nn.LazyLinear(3)(x).detach().sum() * x))


@both_routes
def test_a_sparse_leaf_gets_a_sparse_gradient(route):
    def case():
        a, x = torch.randn(4, 4).relu().to_sparse().requires_grad_(), leaf(4, 4)
        return lambda: torch.sparse.mm(a, x), {"a": a, "x": x}

    assert_crosses(route, case)


@both_routes
def test_a_chain_deeper_than_any_stack_crosses(route):
    assert_crosses(route, case_of(lambda x: tiny_ops(x, 20_000)))


@both_routes
def test_a_graph_with_more_paths_than_can_be_walked_crosses(route):
    def doubling(x):
        for _ in range(200):
            x = (x + x.sin()) / 2
        return x

    assert_crosses(route, case_of(doubling))


@both_routes
def test_only_a_record_is_recomputed(route):
    x = leaf(1000)
    _, message = send(route, lambda: (x[:, None] + x).sum())
    made_the_square = peak_memory(lambda: gw.loads(message)) >= 1000 * x.nbytes
    assert made_the_square == (route == "recorded")
