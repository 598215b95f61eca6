"""Bit-for-bit comparisons, and a backward pass that every process runs alike."""

import torch
from torch.utils import _pytree as pytree


def tensors_in(obj):
    return [leaf for leaf in pytree.tree_leaves(obj) if isinstance(leaf, torch.Tensor)]


def bits(tensor):
    """The tensor's elements as bytes, so that -0.0 differs from 0.0 and a NaN equals itself."""
    values = tensor.detach().resolve_conj().resolve_neg()
    dense = torch.empty(values.shape, dtype=values.dtype).copy_(values)
    return dense.view(-1).view(torch.uint8)


def _parts(tensor):
    """The dense tensors that hold a tensor's content."""
    tensor = tensor.detach()
    if tensor.layout == torch.strided:
        return [tensor]
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def difference(actual, expected):
    """Says how two tensors, or Nones, differ. Returns None if they are bit-equal."""
    if actual is None or expected is None:
        return None if actual is expected else f"got {actual}, expected {expected}"
    for attribute in ("dtype", "shape", "layout", "device"):
        got, wanted = getattr(actual, attribute), getattr(expected, attribute)
        if got != wanted:
            return f"{attribute} is {got}, expected {wanted}"
    for got, wanted in zip(_parts(actual), _parts(expected), strict=True):
        if not torch.equal(bits(got), bits(wanted)):
            return f"got\n{got}\nexpected\n{wanted}"
    return None


def assert_bit_equal(actual, expected, path="value"):
    """Compares tensors and plain values, in dicts, lists and tuples to any depth."""
    __tracebackhide__ = True
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), f"{path} has other keys"
        for key in expected:
            assert_bit_equal(actual[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), f"{path} has another length"
        for index, item in enumerate(expected):
            assert_bit_equal(actual[index], item, f"{path}[{index}]")
    elif isinstance(expected, torch.Tensor) or isinstance(actual, torch.Tensor):
        found = difference(actual, expected)
        assert found is None, f"{path}: {found}"
    else:
        assert actual == expected, path


def cotangents(outputs):
    """An uneven gradient for each output, the same in every process.

    The gradient of `sum()` is all ones, which hides permutations and vanishes under a softmax.
    """
    generator = torch.Generator().manual_seed(99)
    gradients = []
    for output in outputs:
        dtype = torch.complex128 if output.is_complex() else torch.float64
        gradient = torch.randn(output.shape, dtype=dtype, generator=generator).to(output.dtype)
        if output.layout != torch.strided:
            pattern = output.detach()
            gradient = gradient.sparse_mask(pattern.coalesce() if pattern.is_sparse else pattern)
        gradients.append(gradient)
    return gradients


def backpropagate(obj, **options):
    """Runs one backward pass from every tensor in `obj` that requires grad."""
    outputs = [tensor for tensor in tensors_in(obj) if tensor.requires_grad]
    assert outputs, "nothing requires grad"
    torch.autograd.backward(outputs, cotangents(outputs), **options)


def gradients_of(leaves):
    """A copy of each `.grad` of a module's parameters, or of a mapping of names to tensors."""
    named = leaves.named_parameters() if isinstance(leaves, torch.nn.Module) else leaves.items()
    return {name: None if leaf.grad is None else leaf.grad.detach().clone() for name, leaf in named}
