"""A random program on remote tensors gives plain PyTorch's results, or raises a gradwire error.

`program_lines` writes the programs, and `program_runs` runs them. A program that fails is shown
with only the lines that it needs to fail.
"""

import collections
import functools
from typing import NamedTuple

import pytest
import torch
from program_lines import Writer, lines
from program_runs import UNSEEN_INDEX, BodyServer, OffloadedRun, Run, ServedRun
from torch.utils import _pytree as pytree

import gradwire as gw

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MOST_SHOWN = 8
OTHER_REFUSALS = (
    # `load_state_dict` puts the text of an error into one of its own.
    "While copying the parameter",
    # NumPy guards the copy of a weight.
    "assignment destination is read-only",
    # After a write, torch replays the views of any tensor subclass. That fails in inference mode,
    # and if the base no longer requires grad.
    "new_fn INTERNAL ASSERT",
    # torch cannot move a retained gradient off the second output of any node, as a write must.
    "out != nullptr INTERNAL ASSERT",
)


class Verdict(NamedTuple):
    kind: str
    detail: str = ""

    @property
    def is_fault(self):
        return self.kind not in ("equal", "rounding", "refused", "reported")


def carry_out(run, program):
    """Returns the error that ended the program, or None."""
    with run:
        try:
            for line in program:
                run.execute(line)
            run.line_number += 1
            run.see_everything()
        except Exception as error:
            return error
    return None


def compare(actual, expected):
    """What a run has seen. One that was refused has seen only the beginning."""
    kind = "equal"
    wanted = dict(pytree.tree_flatten_with_path(expected)[0])
    for path, found in pytree.tree_flatten_with_path(actual)[0]:
        if path not in wanted:
            return Verdict("different", f"{pytree.keystr(path)} is {found}, and should not exist")
        pair = found, wanted[path]
        if isinstance(found, float) and isinstance(pair[1], float):
            pair = [torch.tensor(each) for each in pair]
        if all(map(torch.is_tensor, pair)):
            is_alike = pair[0].shape == pair[1].shape and pair[0].dtype == pair[1].dtype
            if is_alike and torch.equal(*pair):
                continue
            if is_alike and torch.allclose(*pair, 0, 0, equal_nan=True):
                continue
            if is_alike and torch.allclose(*pair, 1e-3, 1e-4, equal_nan=True):
                kind = "rounding"
                continue
        elif type(found) is type(pair[1]) and found == pair[1]:
            continue
        return Verdict("different", f"{pytree.keystr(path)} is\n{found}\nand not\n{wanted[path]}")
    return Verdict(kind)


def judge(program, start_run):
    rejection = carry_out(oracle := Run(), program)
    error = carry_out(run := start_run(), program)
    # A served or a whole call is one node, which saves other tensors than its parts would. So
    # autograd may object to other writes.
    has_whole_calls = isinstance(run, ServedRun) or "as_accelerator" in "".join(program)
    if rejection is not None:
        if error is not None and run.line_number >= oracle.line_number:
            return Verdict("equal")
        if error is None:
            # It does no harm if a remote tensor is not taken for an inference tensor.
            is_harmless = has_whole_calls or "nference" in str(rejection)
            return Verdict("equal" if is_harmless else "accepted", f"torch raises {rejection!r}")
    if (verdict := compare(run.seen, oracle.seen)).is_fault:
        return verdict
    if error is not None:
        detail = f"line {run.line_number} raised {error!r}"
        refusals = OTHER_REFUSALS + ("modified by an inplace operation",) * has_whole_calls
        if not (isinstance(error, gw.Error) or any(each in detail for each in refusals)):
            return Verdict("stray error", detail)
        is_injected = run.hidden_failures and str(UNSEEN_INDEX) in detail
        return Verdict("reported" if is_injected else "refused", detail)
    if run.hidden_failures:
        return Verdict("lost failure")
    return max(verdict, compare(oracle.seen, run.seen), key=lambda each: each.is_fault)


def shrink(program, start_run, kind):
    """Drops each line without which the program still has this kind of fault."""
    for index in reversed(range(len(program))):
        shorter = program[:index] + program[index + 1 :]
        error = carry_out(Run(), shorter[:-1] if kind == "accepted" else shorter)
        is_valid = error is None and not isinstance(carry_out(Run(), shorter), NameError)
        if is_valid and judge(shorter, start_run).kind == kind:
            program = shorter
    return program


@pytest.fixture(scope="module", params=["offloaded", "served"])
def product(request, worker):
    """Whether it offloads, and a function that starts a run. One process serves all runs."""
    if request.param == "offloaded":
        yield True, functools.partial(OffloadedRun, worker.address)
    else:
        with BodyServer() as server:
            yield False, functools.partial(ServedRun, server.address)


def check(product, seeds):
    is_offloaded, start_run = product
    counts, faults = collections.Counter(), []
    for seed in seeds:
        program = Writer(seed, is_offloaded).write()
        verdict = judge(program, start_run)
        counts[verdict.kind] += 1
        if verdict.is_fault and len(faults) < MOST_SHOWN:
            program = shrink(program, start_run, verdict.kind)
            detail = judge(program, start_run).detail or verdict.detail
            faults.append("\n".join([f"seed {seed}, {verdict.kind}:", *program, detail]))
    print(dict(counts))
    assert not faults, "\n\n".join(faults)
    assert counts["equal"] >= 0.8 * len(seeds), counts


def test_some_programs(product):
    check(product, range(80))


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_many_programs(product):
    check(product, range(1000, 3500))


# Each of these has given a wrong result or a stray error. Few random programs are like them.
RARE_PROGRAMS = {
    "an output's array": """
        v1 = body(noise(1, WIDTH, WIDTH)); array = v1.detach().numpy()
        see(array.tolist()); array[0] = 0.5
        v1.data.add_(body.linear.bias.data); see(array.tolist()); array[1] = 2
        recall()
    """,
    "stale views at a recall": """
        with torch.no_grad(): row = body.linear.weight[0]
        rows = body.linear.weight.unbind()
        with torch.no_grad(): body.linear.weight.add_(1)
        recall()
        see(row.data, rows[1].data)
    """,
    "a view with history after a recall": """
        v1 = body.linear.weight.t()
        recall()
        v1.data.mul_(2)
    """,
    "two state dicts": """
        v1, v2 = (body.state_dict()['linear.weight'] for _ in range(2))
        v1.requires_grad_()
    """,
    "a shallow copy": "copy.copy(body.linear.weight.detach()).zero_()",
    "views in inference mode": """
        v1, v2 = body.linear.weight * 2, body(noise(1, WIDTH, WIDTH))
        with torch.inference_mode(): v3, v4, v5 = v1.flatten(), v1.chunk(2)[1], v2.chunk(2)[1]
    """,
    "autocast in inference mode": """
        v1 = body.table.weight[None]
        with torch.inference_mode(), torch.autocast('cpu'): v2 = torch.einsum('bij,bkj', v1, v1)
        with torch.inference_mode(), torch.autocast('cpu'): v3 = body(v1[0], 'gru')
    """,
    "an op that autocast has cast already": """
        v1, attention = body.table.weight[None], F.scaled_dot_product_attention
        with torch.inference_mode(), torch.autocast('cpu'): v2 = attention(v1, v1, v1)
    """,
    "a view with no history as an argument": """
        with torch.no_grad(): v1 = front.weight.t()
        weighed(body(v1)).backward()
    """,
    "the hook of an unused parameter": """
        body.table.weight.register_post_accumulate_grad_hook(see)
        weighed(body(noise(1, WIDTH, WIDTH))).backward()
    """,
    "autocast without its cache": """
        with torch.autocast('cpu', cache_enabled=False): v1 = body(noise(1, WIDTH, WIDTH), 'gru')
        weighed(v1).backward()
    """,
}
WRITES_TO_A_SAVED_TENSOR = {
    "a foreach op": "with torch.no_grad(): torch._foreach_mul_([v1], 2.0)",
    "a view in inference mode": "with torch.inference_mode(): v1.flatten().zero_()",
}


@pytest.mark.parametrize("name", RARE_PROGRAMS)
def test_a_rare_program(product, name):
    program = ["offload()", *lines(RARE_PROGRAMS[name])]
    assert carry_out(Run(), program) is None
    assert judge(program, product[1]) == Verdict("equal")


@pytest.mark.parametrize("name", WRITES_TO_A_SAVED_TENSOR)
def test_autograd_notices_a_write_to_a_saved_tensor(product, name):
    program = [
        "offload()",
        "v1 = body.linear.weight * 2; v2 = v1.sin()",
        WRITES_TO_A_SAVED_TENSOR[name],
    ]
    for run in (Run(), product[1]()):
        error = carry_out(run, [*program, "weighed(v2).backward()"])
        assert "modified by an inplace operation" in str(error)


def test_a_weight_that_is_assigned_in_inference_mode_still_trains(worker):
    program = [
        "offload(); v1 = noise(1, WIDTH, WIDTH)",
        "with torch.inference_mode(): body.linear.weight.data = v1",
        "weighed(body(v1)).backward()",
    ]
    assert judge(program, functools.partial(OffloadedRun, worker.address)) == Verdict("equal")


def test_a_failure_is_raised_by_a_call_that_has_a_remote_argument(product):
    program = ["offload()", "fail_unseen(body.linear.bias)", "body(body.linear.weight)"]
    assert judge(program, product[1]).kind == "reported"
