"""Records samples of PyTorch's operator database with their backward, and compares the records.

    python tests/diff/step_survey.py --samples 3 --only linalg

None of these may raise an alarm: a float32 or bfloat16 run alone, a run against its replay, and the
two runs against each other. It prints the operators of each outcome as JSON. Importing the database
changes torch's global settings, so the test runs this file as a script.
"""

import argparse
import collections
import itertools
import json
import traceback
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import gradwire as gw


def recorded(entry, sample, dtype):
    def leaf(tensor):
        return tensor.detach().to(dtype).requires_grad_() if tensor.requires_grad else cast(tensor)

    def cast(tensor):
        return tensor.to(dtype, copy=True) if tensor.is_floating_point() else tensor

    given = (sample.input, *sample.args), sample.kwargs
    args, kwargs = pytree.tree_map_only(torch.Tensor, leaf, given, lambda x: type(x) is torch.Size)
    torch.manual_seed(0)
    with gw.record(values=True) as record:
        results = pytree.tree_leaves(entry(*args, **kwargs))
        losses = [each.to_dense().abs().sum() for each in results if getattr(each, "grad_fn", None)]
        if losses:
            sum(losses).backward()
    return gw.loads(gw.dumps(record))


def outcomes(entry, sample):
    runs = []
    for dtype in torch.float32, torch.bfloat16:
        try:
            runs.append(recorded(entry, sample, dtype))
        except gw.GraphError as error:
            yield "refused", str(error)
        except (AssertionError, NotImplementedError, RuntimeError, TypeError):
            break  # torch has no such kernel.
    try:
        pairs = [*((run,) for run in runs), *((run, gw.replay(run)) for run in runs[:1]), runs]
        for pair in pairs if runs else ():
            found = gw.diff(*pair)
            is_harmless = found.kind in ("equal", "rounding")
            outcome = "harmless" if is_harmless else "undecided" if found.undecided else found.kind
            yield outcome, str(found).partition("\n\n")[0]
    except gw.GraphError as error:
        yield "refused", str(error)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--samples", type=int, default=3)
    parser.add_argument("--only", default="", help="a part of the operators' names")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    found = collections.defaultdict(dict)
    for entry in op_db:
        if arguments.only in entry.full_name and torch.float32 in entry.supported_dtypes("cpu"):
            trains = entry.supports_autograd
            samples = entry.sample_inputs("cpu", torch.float32, requires_grad=trains)
            for sample in itertools.islice(samples, arguments.samples):
                try:
                    for outcome, text in outcomes(entry, sample):
                        found[outcome].setdefault(entry.full_name, text)
                except Exception:
                    found["error"].setdefault(entry.full_name, traceback.format_exc())
    print(json.dumps(found, indent=1))


if __name__ == "__main__":
    main()
