"""A dispatch mode changes what the ops inside a kernel do. gradwire's modes must not."""

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import gradwire as gw
from support.compare import assert_bit_equal
from support.routes import assert_crosses, both_routes, capture, case_of, each_program, leaf


@torch.library.custom_op("inside::correlate", mutates_args=())
def correlate(x: torch.Tensor) -> torch.Tensor:
    spectrum = torch.fft.fft(x)
    return torch.fft.ifft(spectrum * spectrum.conj()).real.clone()


@torch.library.custom_op("inside::gram", mutates_args=())
def gram(x: torch.Tensor) -> torch.Tensor:
    return (x @ x.t()).float()


@torch.library.custom_op("inside::exact_gram", mutates_args=())
def exact_gram(x: torch.Tensor) -> torch.Tensor:
    return x @ x.t()


torch.library.register_autocast("inside::exact_gram", "cpu", torch.float32)


def under_autocast(function):
    return torch.autocast("cpu")(lambda x: (x * function(x.detach())).sin())


def complex_inverse(x):
    return torch.linalg.pinv(torch.complex(x, x.t() + 1)).abs()


PROGRAMS = {
    "conjugate_in_aten": complex_inverse,
    "conjugate_in_a_custom_op": lambda x: x * correlate(x.detach()),
    "autocast_in_a_custom_op": under_autocast(gram),
    "custom_op_with_an_autocast_rule": under_autocast(exact_gram),
}


@each_program(PROGRAMS)
def test_recording_leaves_the_forward_as_it_is(program):
    x = leaf(4, 4)
    assert_bit_equal(capture("recorded", lambda: program(x))[0], program(x))


@both_routes
@pytest.mark.parametrize("reentrant", [False, True])
@each_program(PROGRAMS)
def test_a_checkpoint_is_recomputed_as_its_backward_would(route, reentrant, program):
    assert_crosses(route, case_of(lambda x: checkpoint(program, x, use_reentrant=reentrant)))


def test_a_replay_under_a_memory_limit_computes_the_same():
    y, options = capture("recorded", lambda: complex_inverse(leaf(4, 4)))
    limits = gw.Limits(replay_bytes=1 << 20)
    assert_bit_equal(gw.loads(gw.dumps(y, **options), limits=limits), y)


@both_routes
@pytest.mark.parametrize("reentrant", [False, True])
@each_program(
    {
        "trilinear": lambda x: functional.bilinear(x, x, x.expand(2, 4, 4)),
        "affine_grid": lambda x: functional.affine_grid(x[None, :2, :3], (1, 1, 3, 3), False),
        "pinv": torch.linalg.pinv,
    }
)
def test_a_checkpoint_that_would_lose_its_autocast_is_refused(route, reentrant, program):
    @torch.autocast("cpu")
    def forward():
        return checkpoint(lambda x: program(x).float().sin(), leaf(4, 4), use_reentrant=reentrant)

    y, options = capture(route, forward)
    with pytest.raises(gw.GraphError, match=r"as autocast would.*graph=False"):
        gw.dumps(y, **options)
