"""What a dispatch mode cannot see, and what happens between the forward and `dumps`."""

import ctypes
import threading
import weakref

import pytest
import torch
from torch import nn

import gradwire as gw
from support.compare import assert_bit_equal, backpropagate, gradients_of
from support.models import small_network
from support.routes import (
    assert_crosses,
    assert_crosses_or_is_refused,
    both_routes,
    capture,
    case_of,
    each_program,
    leaf,
    observe,
    receive,
)


def detach_in_place(x, w):
    h = x.exp()
    before = h + 1
    h.detach_()
    return before + h * w


def assign_data(x):
    h = x * 2
    h.data = torch.arange(16.0).view(4, 4)
    return h.sin()


def write_to_data(x):
    h = x * 2
    h.data.clamp_(-1, 1)
    return h.sin()


def write_to_data_after_it_was_saved(x):
    h = x * 2
    y = h.sin()
    h.data.add_(1)
    return y


def write_through_numpy(x):
    h = x * 2
    h.detach().numpy()[1] = 7
    return h.sin()


def write_through_a_pointer(x):
    h = x * 2
    ctypes.memset(h.data_ptr(), 0, 16)
    return h.sin()


def write_that_the_result_hides(x, w):
    # The result is zero with or without the write, so comparing results cannot find it.
    scale = torch.ones(4, 4)
    scale.numpy()[:] = 5
    return (x - x.detach()) * scale * w


def reuse_a_numpy_buffer(x):
    buffer = torch.ones(4).numpy()
    first = x + torch.from_numpy(buffer)
    buffer[:] = 3
    return first.sin() * torch.from_numpy(buffer)


def compute_in_numpy(x):
    return x * torch.from_numpy(x.detach().numpy() ** 2)


def compute_on_another_thread(x):
    results = [x.exp()]
    thread = threading.Thread(target=lambda: results.append(results[0].sin()))
    thread.start()
    thread.join()
    return results[1] * 2


def freeze_a_leaf_halfway(x, w):
    w.requires_grad_(False)
    h = x * w
    w.requires_grad_(True)
    return h * w


def swap_storage(x):
    scale = torch.ones(4)
    scale.set_(torch.arange(4.0))
    return x * scale


@both_routes
@each_program(
    [
        detach_in_place,
        assign_data,
        write_to_data,
        write_to_data_after_it_was_saved,
        compute_in_numpy,
        compute_on_another_thread,
        freeze_a_leaf_halfway,
        swap_storage,
    ]
)
def test_a_change_behind_the_dispatchers_back_crosses(route, program):
    assert_crosses(route, case_of(program))


@each_program(
    [
        write_through_numpy,
        write_through_a_pointer,
        write_that_the_result_hides,
        reuse_a_numpy_buffer,
    ]
)
def test_a_write_to_raw_memory_crosses_without_a_record_and_is_never_silent_with_one(program):
    assert_crosses("saved", case_of(program))
    assert_crosses_or_is_refused("recorded", case_of(program))


def out_into_new_memory(x):
    return x * torch.add(x.detach(), 1, out=torch.empty(4, 4))


def out_into_a_view(x):
    table = torch.zeros(2, 4)
    torch.sum(x.detach(), 0, out=table[1])
    return x * table.sum(0)


def out_over_its_own_input(x):
    scale = x.detach() + 1
    before = x + scale
    torch.mul(scale, scale, out=scale)
    return before * scale


def out_over_an_activation(x):
    h = x * 2
    with torch.no_grad():
        torch.cumsum(x, 0, out=h)
    return h.sin()


def fill_new_memory_through_a_pointer(x):
    scale = torch.empty(4, 4)
    ctypes.memmove(scale.data_ptr(), (source := x.detach() + 1).data_ptr(), source.nbytes)
    return (x - x.detach()) * scale


def fill_by_torch_itself(x):
    return x.repeat_interleave(2, 0)[:4] * x.tensor_split(torch.tensor([1, 3]))[0]


@each_program(
    [
        out_into_new_memory,
        out_into_a_view,
        out_over_its_own_input,
        out_over_an_activation,
        fill_new_memory_through_a_pointer,
        fill_by_torch_itself,
    ]
)
def test_a_record_follows_out_arguments_and_fills_of_new_memory(program, caplog):
    with caplog.at_level("INFO", "gradwire"):
        assert_crosses("recorded", case_of(program))
    assert not caplog.records


def fill_part_of_new_memory(x):
    scale = torch.empty(4, 4)
    scale[0] = 1
    ctypes.memmove(scale[1:].data_ptr(), (source := x.detach() + 1).data_ptr(), 48)
    return source * 0 + x * scale


def fill_new_memory_through_a_view(x):
    scale = torch.empty(16)
    square = scale.view(4, 4)
    ctypes.memmove(square.data_ptr(), (source := x.detach() + 1).data_ptr(), source.nbytes)
    return x * square + x * scale[:4]


@each_program([fill_part_of_new_memory, fill_new_memory_through_a_view])
def test_other_fills_of_new_memory_are_never_silent(program):
    assert_crosses_or_is_refused("recorded", case_of(program))


@both_routes
def test_a_leaf_made_during_the_forward_is_a_leaf(route):
    def case():
        leaves = {"x": leaf(3)}

        def forward():
            leaves["made"] = leaves["x"].detach().exp().requires_grad_()
            return leaves["made"].sin() * leaves["x"]

        return forward, leaves

    assert_crosses(route, case)


def test_history_from_before_the_recording_crosses():
    def case():
        x = leaf(4, 4)
        earlier = (x @ x).tanh()
        return lambda: earlier.sin() * x + earlier[0], {"x": x}

    assert_crosses("recorded", case)


def test_a_cast_that_autocast_cached_before_the_recording_crosses():
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    with torch.autocast("cpu"):
        layer(x)
        y, options = capture("recorded", lambda: layer(x))
    assert_bit_equal(receive(gw.dumps(y, model=layer, **options)), observe(y, layer))


@each_program(
    {
        "more_ops": lambda h: h.sin() * 2,
        "in_place_op": lambda h: h.mul_(3),
        "in_place_op_on_a_view": lambda h: (h[0].zero_(), h)[1],
        "write_without_grad": lambda h: (h.detach().add_(1), h)[1],
    }
)
def test_what_follows_the_recording_crosses(program):
    names = {"x": leaf(3, 3)}
    h, options = capture("recorded", lambda: names["x"].exp() + 1)
    y = program(h)
    assert_bit_equal(receive(gw.dumps(y, names=names, **options)), observe(y, names))


def test_a_record_of_something_else_does_no_harm():
    names = {"x": leaf(3)}
    _, options = capture("recorded", names["x"].cos)
    y = names["x"].sin()
    assert_bit_equal(receive(gw.dumps(y, names=names, **options)), observe(y, names))


def test_one_record_serves_several_messages():
    x = leaf(3)
    results, options = capture("recorded", lambda: [x * 2, x * 3])
    messages = [gw.dumps(y, names={"x": x}, **options) for y in results]
    for scale, message in zip([2, 3], messages, strict=True):
        loaded = gw.loads(message)
        loaded.sum().backward()
        assert gw.leaves(loaded)["x"].grad.tolist() == [scale] * 3


def test_dumps_works_inside_the_block():
    names = {"x": leaf(3)}
    with gw.record() as record:
        first = names["x"].exp()
        gw.dumps(first, record=record)
        y = first.sin()
        message = gw.dumps(y, record=record, names=names)
    assert_bit_equal(receive(message), observe(y, names))


def test_nested_records_both_work():
    names = {"x": leaf(3)}
    with gw.record() as outer:
        h = names["x"].exp()
        with gw.record() as inner:
            y = h.sin()
    messages = [gw.dumps(y, record=record, names=names) for record in (outer, inner)]
    expected = observe(y, names)
    assert_bit_equal([receive(message) for message in messages], [expected] * 2)


def test_an_error_in_the_block_ends_the_recording():
    with pytest.raises(RuntimeError, match="size"), gw.record():
        torch.ones(2) + torch.ones(3)
    assert torch._C._len_torch_dispatch_stack() == 0


def step(model):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    model.zero_grad()


@both_routes
@pytest.mark.parametrize("inside_the_block", [False, True])
def test_an_optimizer_step_before_dumps_gives_the_old_gradients_or_an_error(
    route, inside_the_block
):
    model, x = small_network().eval(), torch.randn(6, 4)
    backpropagate(model(x))
    expected = gradients_of(model)
    model.zero_grad()

    def forward():
        y = model(x)
        if inside_the_block:
            step(model)
        return y

    y, options = capture(route, forward)
    if not inside_the_block:
        step(model)
    try:
        message = gw.dumps(y, model=model, **options)
    except gw.GraphError:
        return
    assert_bit_equal(receive(message)["gradients"], expected)


@both_routes
@each_program(
    {
        "in_place": lambda tensor: tensor.add_(1),
        "data": lambda tensor: tensor.data.add_(1),
        "numpy": lambda tensor: tensor.numpy().fill(4),
    }
)
def test_refilling_an_input_that_autograd_did_not_save_gives_the_old_gradients_or_an_error(
    route, program
):
    names, batch = {"x": leaf(3)}, torch.randn(3)
    y, options = capture(route, lambda: (names["x"] + batch).sin())
    program(batch)
    try:
        message = gw.dumps(y, names=names, **options)
    except gw.GraphError:
        assert route == "recorded", "only a record needs the input"
        return
    assert_bit_equal(receive(message), observe(y, names))


@both_routes
def test_a_second_forward_before_dumps_changes_nothing(route):
    model = small_network()
    y, options = capture(route, lambda: model(torch.randn(6, 4)))
    model(torch.randn(6, 4) * 9)
    assert_bit_equal(receive(gw.dumps(y, model=model, **options)), observe(y, model))


def test_a_record_holds_no_activation_longer_than_eager_code():
    x = leaf(1000)
    with gw.record() as record:
        unsaved = x + 1
        saved = unsaved + 1
        y = saved.sin().sum()
    memory = [weakref.ref(tensor.untyped_storage()) for tensor in (unsaved, saved)]
    del unsaved, saved
    assert memory[0]() is None
    y.backward()
    assert memory[1]() is None
    del record


def test_compiled_code_crosses_with_a_record_and_otherwise_advises_one():
    def case():
        x = leaf(4, 4)
        compiled = torch.compile(lambda value: (value @ value).sin(), backend="aot_eager")
        return lambda: compiled(x), {"x": x}

    assert_crosses("recorded", case)
    error = assert_crosses_or_is_refused("saved", case)
    assert error is None or "record()" in str(error)


def test_a_hook_put_on_a_recorded_node_s_saved_tensor_is_noticed():
    x = leaf(64)
    with gw.record() as record:
        y = x.exp().sin().sin()
    y.grad_fn._raw_saved_self.register_hooks(torch.Tensor.bfloat16, torch.Tensor.float)
    loaded = gw.loads(gw.dumps(y, record=record, names={"x": x}))
    assert_bit_equal(observe(loaded, gw.leaves(loaded)), observe(y, {"x": x}))
