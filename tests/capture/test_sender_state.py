"""`dumps` runs the user's code again, and neither another thread nor the sender can tell."""

import copy
import gc
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy
import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import gradwire as gw
from support.compare import assert_bit_equal, backpropagate
from support.processes import in_fresh_process
from support.routes import both_routes, capture, each_program, eager, leaf, observe, receive

both_kinds = pytest.mark.parametrize("reentrant", [False, True])


@pytest.fixture
def elsewhere():
    """Calls a function on a thread that lives for the whole test."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield lambda function: pool.submit(function).result()


@pytest.fixture(params=["alone", "beside a thread"])
def any_company(request):
    if request.param != "alone":
        request.getfixturevalue("elsewhere")


def assert_sends_twice(route, case):
    expected = eager(case)
    torch.manual_seed(0)
    forward, leaves = case()
    result, options = capture(route, forward)
    state = torch.get_rng_state()
    for _ in range(2):
        message = gw.dumps(result, names=leaves, **options)
        assert torch.equal(torch.get_rng_state(), state)
        assert_bit_equal(receive(message), expected, "receiver")
    assert_bit_equal(observe(result, leaves), expected, "sender")


@torch.library.custom_op("gradwire_tests::noise", mutates_args=())
def noise(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x)


def seeded_inside(x):
    with torch.random.fork_rng([]):
        torch.manual_seed(5)
        x = x * torch.rand(4)
    return x * torch.rand(4)


OWN = torch.Generator()


def seeds_its_own_generator(x):
    for _ in range(2):
        x = x * torch.rand(4, generator=OWN.manual_seed(3)) * torch.rand(4, generator=OWN)
    return x


USED_STATE = (torch.rand(3, generator=OWN), OWN.get_state())[1]


def sets_one_state_twice(generator):
    def program(x):
        for _ in range(2):
            generator.set_state(USED_STATE)
            x = x * torch.rand(4, generator=generator)
        return x

    return program


def winds_its_own_generator_back(x):
    state = OWN.get_state()
    first = torch.rand(4, generator=OWN)
    second = torch.rand(4, generator=OWN.set_state(state))
    OWN.set_state(state)
    return x * (1 + first - second)


def seeds_the_default_generator(x):
    torch.default_generator.manual_seed(7)
    return x * torch.rand(4)


DRAWS = {
    "dropout": lambda x: torch.dropout(x, 0.5, True),
    "native_dropout": lambda x: torch.native_dropout(x, 0.5, True)[0],
    "factories": lambda x: x[torch.randperm(4)] * torch.randn(4) * torch.randint(9, (4,)),
    "like": lambda x: x * torch.randn_like(x) * torch.randint_like(x, 2, 9),
    "out": lambda x: x * torch.rand(4, out=torch.empty(4)),
    "positional_generator": lambda x: x * torch.poisson(torch.full((4,), 9.0)),
    "named_default": lambda x: x * torch.rand(4, generator=torch.default_generator),
    "custom_op": lambda x: x * noise(x.detach()),
    "seeded_inside": seeded_inside,
    "own_generator": seeds_its_own_generator,
    "own_state_twice": sets_one_state_twice(OWN),
    "default_state_twice": sets_one_state_twice(torch.default_generator),
    "wound_back": winds_its_own_generator_back,
    "default_seeded": seeds_the_default_generator,
    "new_generator": lambda x: x * torch.rand(4, generator=torch.Generator().manual_seed(2)),
    "copied_generator": lambda x: x * torch.rand(4, generator=copy.copy(OWN.manual_seed(4))),
    "nested": lambda x: checkpoint(nn.Dropout(), nn.Dropout()(x), use_reentrant=False),
    "nested_reentrant": lambda x: checkpoint(nn.Dropout(), nn.Dropout()(x), use_reentrant=True),
}


@both_kinds
@each_program(DRAWS)
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_recomputation_draws_what_the_forward_drew(any_company, reentrant, program):
    def case():
        x = leaf(4, 4)
        return lambda: checkpoint(lambda h: program(h).sin(), x, use_reentrant=reentrant), {"x": x}

    assert_sends_twice("saved", case)


def seeded_by_a_kept_method(reentrant):
    x, seed = leaf(4, 4), torch.default_generator.manual_seed

    def block(x):
        seed(7)
        return x * torch.rand(4)

    return lambda: checkpoint(block, x, use_reentrant=reentrant), {"x": x}


@both_kinds
def test_seeding_that_cannot_be_diverted_is_followed(reentrant):
    in_fresh_process(assert_sends_twice, "saved", partial(seeded_by_a_kept_method, reentrant))


@both_kinds
def test_seeding_that_cannot_be_diverted_is_refused_beside_a_thread(reentrant, elsewhere):
    with pytest.raises(gw.GraphError, match="cannot be kept from other threads"):
        gw.dumps(seeded_by_a_kept_method(reentrant)[0]())


def test_another_thread_may_seed_while_a_block_runs_again(elsewhere):
    seeds = []

    def block(x):
        x = x * torch.rand(4)
        elsewhere(lambda: [torch.manual_seed(seed) for seed in seeds])
        return x * torch.rand(4)

    x = leaf(4)
    y = checkpoint(block, x, use_reentrant=False)
    expected = observe(y, {"x": x}, partial(backpropagate, retain_graph=True))
    seeds.append(11)
    x.grad = None
    assert_bit_equal(receive(gw.dumps(y, names={"x": x})), expected)
    assert torch.initial_seed() == 11


@both_routes
@each_program({"checkpoint": False, "reentrant": True, "traced": None})
@pytest.mark.parametrize("generator", [None, torch.Generator()], ids=["default", "given"])
def test_another_thread_s_draws_go_on_as_if_nothing_ran(route, program, generator, elsewhere):
    drawn, source = [], generator or torch.default_generator

    def draw():
        drawn.append(elsewhere(lambda: torch.rand((), generator=generator).item()))

    class Traced(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: draw() or gradient)

    def block(x):
        draw()
        x = x * torch.rand(4, generator=generator)
        draw()
        return x.sin()

    x = leaf(4)
    y, options = capture(
        route,
        lambda: Traced.apply(x) if program is None else checkpoint(block, x, use_reentrant=program),
    )
    torch.rand(1, generator=generator)
    twin = torch.Generator().set_state(source.get_state())
    drawn.clear()
    gw.dumps(y, **options)
    draw()
    assert drawn == [torch.rand((), generator=twin).item() for _ in drawn]


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.look = nn.BatchNorm1d(4, affine=False), lambda: None
        self.register_buffer("replaced", torch.ones(4))
        self.register_buffer("assigned", torch.ones(4))
        self.register_buffer("sliced", torch.ones(2, 4))

    def forward(self, x):
        self.replaced = self.replaced * 2
        self.assigned.data = self.assigned * 3
        self.sliced[1] += 1
        x = self.norm(x) * self.replaced * self.assigned.clone() * self.sliced.sum(0)
        self.look()
        return x.sin()


@both_routes
@both_kinds
def test_another_thread_never_sees_a_buffer_change(route, reentrant, elsewhere):
    blocks, seen = [], []

    def case():
        blocks.append(block := Stateful())
        x = leaf(6, 4)
        return lambda: checkpoint(block, x, use_reentrant=reentrant), {"x": x}

    assert_sends_twice(route, case)
    assert_bit_equal(blocks[1].state_dict(), blocks[0].state_dict())

    def state():
        buffers = blocks[-1].buffers()
        return [(id(item), item.data_ptr(), item._version, item.tolist()) for item in buffers]

    y, options = capture(route, case()[0])
    before = state()
    blocks[-1].look = lambda: seen.append(elsewhere(state))
    gw.dumps(y, **options)
    assert seen == [before]
    assert state() == before


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.ones(4)

    def forward(self, x):
        self.scale = self.scale + 1
        self.side_loss = (x * self.scale * random.random() * numpy.random.rand()).sin()
        return self.side_loss.cos()


def send_a_block_with_python_state(reentrant):
    def gradient(sends):
        random.seed(0), numpy.random.seed(0)
        block, x = Counting(), torch.arange(4.0, requires_grad=True)
        y = checkpoint(block, x, use_reentrant=reentrant)
        side_loss = block.side_loss
        if sends:
            gw.dumps(y)
        assert block.side_loss is side_loss
        y.sum().backward()
        return x.grad

    assert_bit_equal(gradient(sends=True), gradient(sends=False))


@both_kinds
def test_the_sender_s_backward_finds_python_s_state_as_it_was(reentrant):
    in_fresh_process(send_a_block_with_python_state, reentrant)


def test_torch_is_left_as_it_was():
    def names():
        return dict(vars(torch.Tensor)), dict(vars(nn.Module)), dict(vars(torch.Generator))

    block = Stateful()
    y = checkpoint(block, leaf(6, 4), use_reentrant=False)
    before = names()
    gw.dumps(y)
    assert names() == before
    assert type(block._buffers) is dict


def shelf_hooks():
    shelf = {}

    def pack(tensor):
        shelf[key := object()] = tensor.detach().clone()
        return key

    return saved_tensors_hooks(pack, shelf.pop)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient * ctx.saved_tensors[0] ** 2


def in_place_on_a_view(x):
    y = x * 2
    y[0].mul_(x[1].detach())
    return y


@both_routes
@each_program(
    {
        "native": lambda x: (x @ x).tanh(),
        "list": lambda x: x[torch.tensor([0, 2]), torch.tensor([1, 1])],
        "function": Cube.apply,
        "in_place_on_a_view": in_place_on_a_view,
        "checkpoint": lambda x: checkpoint(torch.sin, x * 2, use_reentrant=False),
        "reentrant": lambda x: checkpoint(torch.sin, x * 2, use_reentrant=True),
    }
)
def test_a_hook_that_unpacks_once_serves_two_messages_and_the_sender(route, program):
    def case():
        x = leaf(4, 4)

        def forward():
            with shelf_hooks():
                return program(x)

        return forward, {"x": x}

    assert_sends_twice(route, case)


def test_a_kept_answer_is_freed_by_the_backward():
    answers = []

    def unpack(packed):
        answers.append(weakref.ref(answer := packed.clone()))
        return answer

    with saved_tensors_hooks(torch.Tensor.detach, unpack):
        y = leaf(4).sin()
    gw.dumps(y)
    y.sum().backward()
    gc.collect()
    assert [answer() for answer in answers] == [None]
