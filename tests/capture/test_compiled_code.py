"""gradwire and `torch.compile` leave each other alone."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import gradwire as gw
from support.compare import assert_bit_equal
from support.models import small_network
from support.processes import in_fresh_process
from support.routes import both_routes, capture, leaf, observe, receive


class Backend:
    """Counts the graphs that it is given, and their runs."""

    def __init__(self):
        self.graphs = self.runs = 0

    def __call__(self, graph, _):
        def run(*args):
            self.runs += 1
            return graph(*args)

        self.graphs += 1
        return run


@pytest.fixture
def backend():
    torch.compiler.reset()
    yield Backend()
    torch.compiler.reset()


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_function_runs_eagerly_under_a_record_and_compiled_after_it(backend, fullgraph):
    model, x = small_network(), torch.randn(6, 4)
    compiled = torch.compile(model, backend=backend, fullgraph=fullgraph)
    y, options = capture("recorded", lambda: compiled(x))
    assert backend.graphs == 0
    assert_bit_equal(receive(gw.dumps(y, model=model, **options)), observe(y, model))
    compiled(x)
    assert backend.runs == 1


def test_the_last_of_nested_records_restores_the_compiler(backend):
    compiled = torch.compile(lambda x: x.sin(), backend=backend)
    with gw.record():
        with gw.record():
            compiled(leaf(3))
        compiled(leaf(3))
    assert backend.runs == 0
    compiled(leaf(3))
    assert backend.runs == 1


def record_inside_a_compiled_function():
    backend = Backend()
    model, x = small_network(), torch.randn(6, 4)

    @torch.compile(backend=backend)
    def step():
        with gw.record() as record:
            y = model(x)
        return y, gw.loads(gw.dumps(y, record=record, model=model))

    y, loaded = step()
    assert backend.graphs == 0
    assert_bit_equal(observe(loaded, gw.leaves(loaded)), observe(y, model))


def test_gradwire_is_not_compiled_inside_a_compiled_function():
    """In a new process, since the first record does more than later ones."""
    in_fresh_process(record_inside_a_compiled_function)


@both_routes
def test_a_checkpoint_is_recomputed_as_compiled_as_it_would_be(backend, route):
    x = leaf(4, 4)
    compiled = torch.compile(lambda value: (value @ value).sin(), backend=backend)
    y, options = capture(route, lambda: checkpoint(compiled, x, use_reentrant=True))
    runs = backend.runs
    message = gw.dumps(y, names={"x": x}, **options)
    assert backend.runs == runs + 1
    assert_bit_equal(receive(message), observe(y, {"x": x}))


def test_a_higher_order_op_runs_under_a_record_and_is_refused_by_name(backend):
    x = torch.ones(3, requires_grad=True)
    y, options = capture("recorded", lambda: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
    assert_bit_equal(y, x.sin())
    with pytest.raises(gw.GraphError, match=r"Cond.*graph=False"):
        gw.dumps(y, **options)
