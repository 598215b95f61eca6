"""What cannot travel is a GraphError that names it and says what would work."""

import pytest
import torch
from torch.utils import _pytree as pytree

import gradwire as gw
from support.compare import assert_bit_equal
from support.processes import in_fresh_process
from support.routes import (
    assert_crosses_or_is_refused,
    both_routes,
    both_routes_and_cut,
    capture,
    case_of,
    eager,
    leaf,
    receive,
    refusal,
    send,
)


def spent(x):
    y = x.exp().sum()
    y.backward()
    return y


def test_a_freed_graph_is_refused():
    text = refusal("saved", case_of(spent))
    assert "ExpBackward0" in text
    assert "freed" in text
    assert "graph=False" in text


def test_a_freed_graph_with_a_record_is_refused_or_recomputed():
    x = leaf(3)
    y, options = capture("recorded", lambda: spent(x))
    try:
        message = gw.dumps(y, names={"x": x}, grads=False, **options)
    except gw.GraphError:
        return
    assert_bit_equal(receive(message, torch.Tensor.backward)["gradients"], {"x": x.grad})


@both_routes
def test_a_graph_whose_backward_fails_at_home_gives_no_gradient_elsewhere(route):
    x = leaf(3)
    y, options = capture(route, lambda: x.exp().mul_(2))
    with pytest.raises((gw.GraphError, RuntimeError), match=r"in-?place|in place"):
        receive(gw.dumps(y, **options))


class Wrapper(torch.Tensor):
    """A subclass that keeps its values in another tensor and doubles every product."""

    @staticmethod
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        result = op(*pytree.tree_map_only(cls, lambda item: item.inner, args), **(kwargs or {}))
        return result * 2 if op is torch.ops.aten.mul.Tensor else cls(result)

    __torch_function__ = torch._C._disabled_torch_function_impl


class Tagged(torch.Tensor):
    pass


@both_routes_and_cut
@pytest.mark.parametrize("kind", [Wrapper, Tagged])
def test_an_unknown_subclass_in_the_object_is_refused(route, kind):
    obj = {"odd": kind(torch.ones(2))}
    text = refusal(route, lambda: (lambda: obj, {}))
    assert kind.__name__ in text
    assert "odd" in text


@both_routes
def test_an_unknown_subclass_under_the_graph_is_refused(route):
    text = refusal(route, case_of(lambda x: x * Wrapper(torch.ones(4, 4))))
    assert "Wrapper" in text
    assert "graph=False" in text


@both_routes
def test_a_tangent_is_not_dropped_in_silence(route):
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(leaf(3), torch.ones(3))
        y, options = capture(route, dual.sin)
        with pytest.raises(gw.GraphError, match=r"tangent|forward-mode"):
            gw.dumps(y, **options)


def dump_inside_vmap():
    torch.vmap(lambda row: (gw.dumps(row), row)[1])(torch.ones(2, 3))


def test_a_tensor_inside_a_transform_is_refused():
    with pytest.raises(gw.GraphError):
        in_fresh_process(dump_inside_vmap)


@both_routes
def test_a_nested_tensor_under_the_graph_is_never_silently_different(route):
    def program(x):
        return torch.nested.as_nested_tensor([x[:1], x[1:]]).relu().to_padded_tensor(0.0)

    assert_crosses_or_is_refused(route, case_of(program))


def inductor_case():
    x = leaf(8, 8)
    compiled = torch.compile(lambda value: (value.sin() * value).tanh())
    return lambda: compiled(x), {"x": x}


@pytest.mark.slow
def test_inductors_kernels_are_refused_with_the_advice_to_record():
    text = refusal("saved", inductor_case)
    assert "CompiledFunctionBackward" in text
    assert "record()" in text


@pytest.mark.slow
def test_the_advice_to_record_compiled_code_works():
    with torch.compiler.set_stance("force_eager"):
        expected = eager(inductor_case)
    torch.manual_seed(0)
    forward, leaves = inductor_case()
    forward()
    _, message = send("recorded", forward, names=leaves)
    assert_bit_equal(in_fresh_process(receive, message), expected)
