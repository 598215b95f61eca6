"""Graphs that are well formed and wrong. Each loads in its own process, in case of a crash."""

from importlib.resources import files

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import gradwire as gw
from gradwire._replay import checks, ops
from support.compare import assert_bit_equal
from support.processes import in_fresh_process
from support.specification import REQUIRES_GRAD, Op, Writer, value

aten = torch.ops.aten


def leaf(*shape):
    return torch.randn(shape).requires_grad_()


def one_op(name, arguments, keywords, given, like):
    """A graph of this op, whose first result is the message's tensor."""
    writer = Writer()

    def place(item):
        if not isinstance(item, torch.Tensor):
            return item
        return writer.tensor(item, REQUIRES_GRAD if item.requires_grad and item.is_leaf else 0)

    count = len(ops.find_overload(name)._schema.returns)
    return writer.graph(
        [Op(name, *tree_map(place, (arguments, keywords, given)), count)], like=like
    )


def load_and_differentiate(message):
    result = gw.loads(message)
    result.to_dense().square().sum().backward()
    return type(result.grad_fn).__name__, [item.grad for item in gw.leaves(result).values()]


@pytest.mark.parametrize(
    "name",
    [
        *("aten::save", "aten::from_file", "aten::_print", "aten::manual_seed", "aten::_backward"),
        *("aten::set_.source_Tensor", "aten::set_data", "aten::resize_", "aten::add.out"),
        *("aten::add", "aten::add.default", "aten::__class__", "prim::Print", "c10d::barrier"),
        *("gw::__init__", "os::system", "", "aten::relu\0"),
    ],
)
def test_an_op_off_the_list_is_refused(name):
    with pytest.raises(gw.GraphError, match="not allowed"):
        gw.loads(Writer().graph([Op(name, ())]))


def test_a_file_op_touches_no_file(tmp_path):
    path = tmp_path / "made"
    message = Writer().graph([Op("aten::from_file", (str(path), True, 4))])
    with pytest.raises(gw.GraphError, match=r"aten::from_file.*allow="):
        gw.loads(message)
    assert gw.loads(message, graph=False).shape == ()
    assert not path.exists()


def test_no_op_runs_before_all_are_resolved_and_all_refusals_are_named():
    state = torch.get_rng_state()
    steps = [Op("aten::randn", ([3],)), Op("aten::_print", ("x",)), Op("aten::save", ())]
    with pytest.raises(gw.GraphError, match=r"_print.*save"):
        gw.loads(Writer().graph(steps))
    assert torch.equal(torch.get_rng_state(), state)


def test_the_list_holds_no_op_that_writes_to_out_or_takes_a_storage_or_a_path():
    lines = files("gradwire._replay").joinpath("allowed_ops.txt").read_text().splitlines()[1:]
    found = [overload for line in lines if (overload := ops.find_overload(f"aten::{line}"))]
    assert len(found) > 1500
    for overload in found:
        for argument in overload._schema.arguments:
            assert not argument.is_out, overload
            assert "Storage" not in str(argument.type), overload
            assert "file" not in argument.name, overload


def test_every_check_is_for_an_op_on_the_list():
    assert all(map(ops.is_allowed, checks.COMPUTED | checks.GIVEN))


@pytest.mark.parametrize("referred", [0, 1], ids=["itself", "a later op"])
def test_a_cycle_is_refused(referred):
    steps = [Op("aten::sin", (value(referred),)), Op("aten::cos", (value(0),))]
    with pytest.raises(gw.FormatError, match="refers to value"):
        gw.loads(Writer().graph(steps), graph=False)


@pytest.mark.parametrize(
    ("step", "problem"),
    [
        (Op("aten::ones", ()), "aten::ones, failed"),
        (Op("aten::ones", ("text",)), "aten::ones, failed"),
        (Op("aten::ones", ([2],), {1: 2}), "aten::ones, failed"),
        (Op("aten::ones", ([2],), results=3), "gave 1 results"),
        (Op("aten::ones", ([],)), "history"),
        (Op("gw::traced", ([], [], [])), "gw::traced, failed"),
    ],
)
def test_an_op_that_fails_is_named(step, problem):
    with pytest.raises(gw.GraphError, match=problem):
        gw.loads(Writer().graph([step]))


@pytest.mark.parametrize("name", ["aten::empty_like", "aten::new_empty", "aten::new_empty_strided"])
def test_no_uninitialised_memory_gets_out(name):
    writer = Writer()
    x = writer.tensor(torch.zeros(999), REQUIRES_GRAD)
    shape = {"aten::empty_like": (), "aten::new_empty": ([999],)}.get(name, ([999], [1]))
    dirty = Op("aten::full", ([999], 7.0), results=0)
    steps = [*[dirty] * 4, Op(name, (x, *shape)), Op("aten::add.Tensor", (x, value(0)))]
    assert not gw.loads(writer.graph(steps, output=1, like=torch.zeros(999))).any()


def far(tensor):
    return tensor + 2**40


def below(tensor):
    return tensor - 2**40


def short(tensor):
    return tensor.flatten()[:1].detach()


def absent(_):
    return None


def image():
    return leaf(2, 3, 6, 6)


def volume():
    return leaf(1, 2, 4, 4, 4)


def indices(*values):
    return torch.tensor(values)


def batch_norm(training):
    return image(), leaf(3), leaf(3), torch.zeros(3), torch.ones(3), training, 0.1, 1e-5


def pooled(*window):
    x = image()
    output, places = aten.max_pool2d_with_indices(x.detach(), [2, 2])
    return output.requires_grad_(), x, *window, places


def bags(mode):
    return leaf(5, 2), indices(0, 4, 2, 1), indices(0, 1, 3), False, mode


def coo():
    return 1, 0, [4], indices([0, 2]), leaf(2)


def csr():
    return indices(0, 1, 2), indices(0, 1), leaf(2), [2, 2]


COO = {"dtype": torch.float32, "layout": torch.sparse_coo}
CSR = {"dtype": torch.float32, "layout": torch.sparse_csr}
WINDOW = [2, 2], [2, 2], [0, 0], [1, 1], False

# A valid call, and ways to spoil it: (position of an argument, change).
COMPUTED_CASES = [
    ("as_strided", lambda: (leaf(6), [2, 2], [2, 1], 1), [(3, far), (3, below), (0, short)]),
    ("as_strided_copy", lambda: (leaf(6), [2], [1], 4), [(3, lambda _: 2**63 - 1)]),
    ("as_strided_scatter", lambda: (leaf(6), leaf(2), [2], [1], 4), [(4, far)]),
    ("_reshape_alias", lambda: (leaf(6), [2, 3], [3, 1]), [(2, lambda _: [2**40, 1])]),
    ("_reshape_alias_copy", lambda: (leaf(6), [2, 3], [3, 1]), [(2, lambda _: [-3, 1])]),
    ("_unsafe_view", lambda: (leaf(6), [2, 3]), [(1, lambda _: [2**20, 3])]),
    ("_unsafe_index.Tensor", lambda: (leaf(4), [indices(3, -4)]), [(1, lambda _: [indices(4)])]),
    ("max_pool2d_with_indices_backward", lambda: pooled(*WINDOW), [(7, far), (7, below)]),
    ("adaptive_max_pool2d_backward", pooled, [(2, far), (2, short)]),
    ("fractional_max_pool2d", lambda: (image(), [2, 2], [3, 3], torch.rand(2, 3, 2)), [(3, far)]),
    ("embedding_dense_backward", lambda: (leaf(2, 3), indices(0, 4), 5, -1, True), [(1, far)]),
    ("_embedding_bag", lambda: bags(0), [(2, lambda _: indices(0, 2**30, 3)), (1, far)]),
    ("embedding_bag", lambda: bags(2), [(2, lambda _: indices(0, 3, 1)), (1, below)]),
    ("native_batch_norm", lambda: batch_norm(True), [(1, short), (3, short), (4, short)]),
    ("native_batch_norm", lambda: batch_norm(False), [(2, short), (3, absent)]),
    ("_weight_norm_interface", lambda: (leaf(4, 3), leaf(4, 1)), [(1, short)]),
    ("_sparse_coo_tensor_with_dims_and_tensors", coo, [(3, far), (3, below)], COO),
    ("sparse_compressed_tensor.comp_plain_value_size", csr, [(0, far), (1, far)], CSR),
]

# Here, a position counts through the arguments and then the results.
GIVEN_CASES = [
    ("max_pool2d_with_indices", lambda: (image(), [2, 2]), [(-1, far), (-1, below), (-1, short)]),
    ("max_pool3d_with_indices", lambda: (volume(), [2, 2, 2]), [(-1, far)]),
    ("adaptive_max_pool2d", lambda: (image(), [2, 2]), [(-1, far), (-2, short)]),
    ("adaptive_max_pool3d", lambda: (volume(), [2, 2, 2]), [(-1, below)]),
    ("fractional_max_pool2d", lambda: (image(), [2, 2], [3, 3], torch.rand(2, 3, 2)), [(-1, far)]),
    ("embedding", lambda: (leaf(5, 2), indices(0, 4), -1, True), [(1, far), (1, below)]),
    ("_embedding_bag", lambda: bags(0), [(1, far), (2, far)]),
    ("_embedding_bag", lambda: bags(1), [(-3, far), (-3, short), (-2, short)]),
    ("_embedding_bag", lambda: bags(2), [(-1, far), (-1, short)]),
    ("native_batch_norm", lambda: batch_norm(True), [(1, short), (-1, short), (-2, short)]),
    ("native_batch_norm", lambda: batch_norm(False), [(3, short), (4, absent), (-3, short)]),
    ("native_layer_norm", lambda: (image(), [6], leaf(6), None, 1e-5), [(-1, short), (-2, short)]),
    ("_weight_norm_interface", lambda: (leaf(4, 3), leaf(4, 1)), [(-1, short)]),
    (
        "_scaled_dot_product_flash_attention_for_cpu",
        lambda: (image(), image(), image()),
        [(-1, short), (1, lambda key: key[:1].detach())],
    ),
    (
        "nll_loss2d_forward",
        lambda: (image(), torch.ones(2, 6, 6, dtype=torch.int64), None, 0, -100),
        [(1, far)],
    ),
]


def assert_checked(name, make, spoilers, keywords, is_given):
    name, arguments = f"aten::{name}", make()
    results = ops.find_overload(name)(*arguments, **keywords or {})
    first = tree_leaves(results)[0]
    items = [*arguments, *(item.detach() for item in tree_leaves(results) if is_given)]

    def message(items):
        given = items[len(arguments) :]
        given = (tuple(given) if isinstance(results, tuple) else given[0]) if is_given else None
        return one_op(name, tuple(items[: len(arguments)]), keywords, given, first)

    inputs = [item for item in tree_leaves(arguments) if getattr(item, "requires_grad", False)]
    first.to_dense().square().sum().backward()
    node, gradients = load_and_differentiate(message(items))
    assert node == type(first.grad_fn).__name__
    assert_bit_equal(gradients, [item.grad for item in inputs])

    wrong = []
    for position, change in spoilers:
        spoiled = list(items)
        spoiled[position] = change(items[position])
        wrong.append(message(spoiled))
    in_fresh_process(assert_all_refused, wrong, name)


def assert_all_refused(messages, name):
    for message in messages:
        with pytest.raises(gw.GraphError, match=f"op 0 of the graph, {name}, failed"):
            gw.loads(message)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("case", COMPUTED_CASES, ids=lambda case: case[0])
def test_a_computed_op_takes_right_arguments_and_refuses_wrong_ones(case):
    assert_checked(*case[:3], keywords=case[3] if case[3:] else None, is_given=False)


@pytest.mark.parametrize("case", GIVEN_CASES, ids=lambda case: case[0])
def test_a_given_op_is_refused_if_its_backward_would_read_out_of_bounds(case):
    assert_checked(*case, keywords=None, is_given=True)


@pytest.mark.parametrize("name", ["aten::as_strided", "gw::as_strided"])
def test_a_view_cannot_reach_the_rest_of_its_inputs_storage(name):
    writer = Writer()
    storage = writer.storage(40, bytes(range(40)))
    part = writer.view(storage, [4], [1], 2, flags=REQUIRES_GRAD)
    with pytest.raises(gw.GraphError, match="outside of its input"):
        gw.loads(writer.graph([Op(name, (part, [4], [1], 3))]))
