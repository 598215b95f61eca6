"""Every ordinary tensor arrives as it left."""

import pytest
import torch
from torch import nn

import gradwire as gw
from support.compare import assert_bit_equal, backpropagate
from support.processes import in_fresh_process
from support.routes import both_routes, both_routes_and_cut, leaf, round_trip, send

DTYPES = [
    "bool",
    "uint8",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint16",
    "uint32",
    "uint64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex32",
    "complex64",
    "complex128",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
]

LAYOUTS = {
    "contiguous": lambda: torch.randn(3, 4),
    "transposed": lambda: torch.randn(3, 4).t(),
    "permuted": lambda: torch.randn(2, 3, 4).permute(2, 0, 1),
    "channels_last": lambda: torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "offset": lambda: torch.randn(5, 4)[2:],
    "gapped": lambda: torch.randn(6, 8)[::2, 1::3],
    "expanded": lambda: torch.randn(3, 1).expand(2, 3, 5),
    "self_overlapping": lambda: torch.randn(9).unfold(0, 4, 2),
    "odd_stride_of_size_one": lambda: torch.randn(4).as_strided((1, 4, 1), (77, 1, 13)),
    "zero_dimensional": lambda: torch.tensor(2.5),
    "element_of_a_matrix": lambda: torch.randn(3, 3)[1, 2],
    "empty": lambda: torch.randn(0),
    "empty_with_shape": lambda: torch.randn(3, 0, 2),
    "empty_slice": lambda: torch.randn(4, 4)[4:],
    "rank_20": lambda: torch.randn([2, 1] * 10),
    "conjugate": lambda: torch.randn(2, 3, dtype=torch.complex64).conj(),
    "adjoint": lambda: torch.randn(2, 3, dtype=torch.complex128).mH,
    "negative": lambda: torch.randn(2, 3, dtype=torch.complex64).conj().imag,
    "special_values": lambda: torch.tensor([torch.nan, torch.inf, -torch.inf, -0.0, 1e-45]),
}

SPARSE = {
    "coo": lambda: torch.randn(4, 5).relu().to_sparse(),
    "uncoalesced": lambda: torch.sparse_coo_tensor([[2, 0, 2]], [1.0, 2.0, 3.0], (4,)),
    "hybrid": lambda: torch.randn(4, 3).relu().to_sparse(1),
    "no_entries": lambda: torch.zeros(3, 3).to_sparse(),
    "csr": lambda: torch.randn(4, 5).relu().to_sparse_csr(),
    "csr_int32": lambda: torch.sparse_csr_tensor(
        torch.tensor([0, 1, 2]).int(), torch.tensor([1, 0]).int(), torch.randn(2), (2, 2)
    ),
}


def summarize(tensor):
    return tensor.detach(), tensor.stride(), tensor.is_conj(), tensor.is_neg(), tensor.requires_grad


def load_and_summarize(message):
    return {name: summarize(tensor) for name, tensor in gw.loads(message).items()}


@pytest.mark.parametrize("name", DTYPES)
def test_every_bit_pattern_of_a_dtype_arrives(name):
    dtype = getattr(torch, name)
    raw = torch.randint(2 if dtype == torch.bool else 256, (6, 64), dtype=torch.uint8)
    loaded = round_trip({"dense": raw.view(dtype), "transposed": raw.view(dtype).t()})
    assert loaded["dense"].dtype == loaded["transposed"].dtype == dtype
    assert torch.equal(loaded["dense"].view(torch.uint8), raw)
    assert torch.equal(loaded["transposed"].t().view(torch.uint8), raw)


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("name", LAYOUTS)
def test_values_strides_and_view_bits_hold(name, requires_grad):
    tensor = LAYOUTS[name]().detach().requires_grad_(requires_grad)
    assert_bit_equal(summarize(round_trip(tensor)), summarize(tensor))


def test_all_layouts_reach_another_process_in_one_message():
    tensors = {name: make() for name, make in LAYOUTS.items()}
    expected = {name: summarize(tensor) for name, tensor in tensors.items()}
    assert_bit_equal(in_fresh_process(load_and_summarize, gw.dumps(tensors)), expected)


@both_routes_and_cut
@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts_hold_for_a_tensor_with_history(name, route):
    x = LAYOUTS[name]().detach().requires_grad_()
    y, message = send(route, lambda: x.view_as(x))
    assert_bit_equal(summarize(gw.loads(message)), summarize(y))


@pytest.mark.parametrize("name", SPARSE)
def test_sparse_values_hold(name):
    tensor = SPARSE[name]()
    loaded = round_trip(tensor)
    assert_bit_equal(loaded, tensor)
    if tensor.is_sparse:
        assert loaded.is_coalesced() == tensor.is_coalesced()


@pytest.mark.parametrize("name", SPARSE)
def test_a_sparse_leaf_keeps_its_sparse_gradient(name):
    tensor = SPARSE[name]().requires_grad_()
    tensor.grad = SPARSE[name]()
    loaded = round_trip(tensor)
    assert loaded.requires_grad
    assert loaded.is_leaf
    assert_bit_equal(loaded.grad, tensor.grad)


def test_a_dense_leaf_keeps_its_sparse_gradient():
    table = nn.Embedding(10, 3, sparse=True)
    table(torch.tensor([7, 1, 7])).sum().backward()
    assert_bit_equal(round_trip(table.weight).grad, table.weight.grad)


def test_zero_tensors_with_no_memory_arrive_as_zeros():
    assert_bit_equal(round_trip(torch._efficientzerotensor((2, 3))), torch.zeros(2, 3))


def test_an_inference_tensor_travels():
    with torch.inference_mode():
        tensor = torch.randn(3)
    assert_bit_equal(round_trip(tensor), tensor)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_parameter_stays_one(requires_grad):
    parameter, plain = round_trip([nn.Parameter(torch.ones(2), requires_grad), leaf(2)])
    assert type(parameter) is nn.Parameter
    assert parameter.requires_grad == requires_grad
    assert type(plain) is torch.Tensor


@both_routes
def test_a_parameter_under_the_graph_stays_one(route):
    layer = nn.Linear(2, 2)
    _, message = send(route, lambda: layer(torch.ones(1, 2)), model=layer)
    assert {type(found) for found in gw.leaves(gw.loads(message)).values()} == {nn.Parameter}


def test_the_gradient_of_a_leaf_travels_with_its_strides():
    with_gradient, without = torch.randn(3, 4).t().requires_grad_(), leaf(2)
    backpropagate(with_gradient.exp())
    loaded = round_trip([with_gradient, without])
    assert_bit_equal(summarize(loaded[0].grad), summarize(with_gradient.grad))
    assert loaded[1].grad is None


@both_routes
def test_grads_false_leaves_gradients_out(route):
    x = leaf(1000)
    x.grad = torch.ones(1000)
    _, full = send(route, lambda: (x, x.sin()))
    _, bare = send(route, lambda: (x, x.sin()), grads=False)
    assert gw.loads(bare)[0].grad is None
    assert len(full) - len(bare) >= x.grad.nbytes


@both_routes
@pytest.mark.parametrize("earlier_passes", [0, 1])
def test_a_retained_intermediate_keeps_and_goes_on_collecting_its_gradient(route, earlier_passes):
    x = leaf(3)

    def forward():
        middle = x.exp()
        middle.retain_grad()
        end = middle.sin()
        for _ in range(earlier_passes):
            backpropagate(end, retain_graph=True)
        return middle, end

    (middle, end), message = send(route, forward)
    loaded_middle, loaded_end = gw.loads(message)
    assert loaded_middle.retains_grad
    assert not loaded_end.retains_grad
    assert (middle.grad is None) == (earlier_passes == 0)
    assert_bit_equal(loaded_middle.grad, middle.grad)
    backpropagate(end)
    backpropagate(loaded_end)
    assert_bit_equal(loaded_middle.grad, middle.grad)


@pytest.mark.parametrize("size", [2**20 - 1, 2**20, 2**20 + 1, 9 * 2**20 + 13])
@pytest.mark.parametrize("threads", [1, 3])
def test_large_buffers_arrive_whatever_the_thread_count(size, threads):
    tensor = torch.randint(256, (size,), dtype=torch.uint8)
    message = in_fresh_process(dump_with_threads, tensor, threads)
    assert torch.equal(gw.loads(message), tensor)


def dump_with_threads(tensor, threads):
    torch.set_num_threads(threads)
    assert torch.equal(round_trip(tensor), tensor)
    return gw.dumps(tensor)


@pytest.mark.slow
def test_more_than_4_gib(tmp_path):
    size = 2**32 + 2**20 + 3
    tensor = torch.zeros(size, dtype=torch.uint8)
    tensor[::4093] = torch.arange(len(tensor[::4093])).to(torch.uint8)
    obj = {"large": tensor, "end": tensor[-5000:], "after": torch.arange(5)}

    def check(loaded):
        assert all(torch.equal(loaded[name], obj[name]) for name in obj)

    check(round_trip(obj))
    path = tmp_path / "large.gw"
    try:
        gw.save(obj, path)
        check(gw.load(path))
        check(gw.load(path, mmap=True))
    finally:
        path.unlink(missing_ok=True)
