"""Sends PyTorch's operator and module databases through four routes, and reports what happened.

    python tests/capture/operator_survey.py float32 --samples 3 --only linalg

One process makes the messages and another loads them, or one has its tensors on a worker or a
server in another. A crash of either is a finding. Importing the databases changes torch's global
settings, so tests run this file as a script.
"""

import argparse
import collections
import concurrent.futures
import functools
import inspect
import itertools
import json
import multiprocessing
import pathlib
import re
import sys
import tempfile
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils import _pytree as pytree

sys.path.insert(0, str(pathlib.Path(__file__).parent.parent))

import gradwire as gw
from support import worker_survey
from support.compare import cotangents, difference, tensors_in
from support.processes import pack, unpack
from support.routes import ROUTES, capture

Suite = collections.namedtuple(
    "Suite", "dtype variant order mode", defaults=["function", 1, torch.enable_grad]
)
SUITES = {
    "float32": Suite(torch.float32),
    "float64": Suite(torch.float64),
    "bfloat16": Suite(torch.bfloat16),
    "complex64": Suite(torch.complex64),
    "in-place": Suite(torch.float32, "in-place"),
    "on-views": Suite(torch.float32, "on-views"),
    "double-backward": Suite(torch.float64, order=2),
    "modules": Suite(torch.float32, "module"),
    # These have no gradients, and are for `--route worker`, which then gets whole functions.
    "no-grad": Suite(torch.float32, order=0, mode=torch.no_grad),
    "inference": Suite(torch.float32, order=0, mode=torch.inference_mode),
    "on-views-no-grad": Suite(torch.float32, "on-views", order=0, mode=torch.no_grad),
    "modules-inference": Suite(torch.float32, "module", order=0, mode=torch.inference_mode),
}
# How many samples of an operator to try with all inputs requiring grad, and with each alone.
SampleLimits = collections.namedtuple("SampleLimits", "together alone")
# From best to worst. An operator gets the worst verdict of its samples.
VERDICTS = ["equal", "rounding", "refused", "error", "wrong", "crashed"]
CRASH = [("crashed", "", None)]
ALL_ROUTES = [*ROUTES, *worker_survey.ROUTES]


@functools.cache
def entries_of(suite):
    if suite.variant == "module":
        return {entry.formatted_name: entry for entry in module_db}
    return {
        entry.full_name: entry
        for entry in op_db
        if entry.supports_autograd
        and suite.dtype in entry.supported_backward_dtypes("cpu")
        and (suite.variant == "function" or entry.inplace_variant)
        and (suite.order <= 1 or entry.supports_gradgrad)
    }


def samples_of(entry, suite):
    """Yields a callable and its arguments for each of the database's samples."""
    if suite.variant == "module":
        for training in (True, False) if entry.train_and_eval_differ else (True,):
            for sample in entry.module_inputs_func(entry, "cpu", suite.dtype, True, training):
                made, called = sample.constructor_input, sample.forward_input
                module = entry.module_cls(*made.args, **made.kwargs).train(training)
                yield module, called.args, called.kwargs
        return

    def in_place(first, *args, **kwargs):
        return entry.inplace_variant(pytree.tree_map(torch.clone, first), *args, **kwargs)

    def on_view(first, *args, **kwargs):
        base = torch.stack([first * 2, first], dim=-1)
        view, variant = base[..., 1], entry.inplace_variant
        # A remote view can be reshaped in place only by its own method: see reshaping.py.
        if inspect.ismethoddescriptor(variant):
            getattr(view, variant.__name__)(*args, **kwargs)
        else:
            variant(view, *args, **kwargs)
        return base

    function = {"in-place": in_place, "on-views": on_view}.get(suite.variant, entry)
    for sample in entry.sample_inputs("cpu", suite.dtype, requires_grad=True):
        yield function, (sample.input, *sample.args), sample.kwargs


def with_new_leaves(function, args, kwargs, only=None):
    """A forward over leaves with the samples' values and strides, and those leaves by name.

    With `only`, no other leaf requires grad.
    """
    leaves = {}

    def renew(tensor):
        if not tensor.requires_grad:
            return tensor
        return leaves.setdefault(f"input{len(leaves)}", tensor.detach().requires_grad_())

    args, kwargs = pytree.tree_map(
        lambda item: renew(item) if isinstance(item, torch.Tensor) else item,
        (args, kwargs),
        is_leaf=lambda item: isinstance(item, torch.Size),
    )
    if isinstance(function, torch.nn.Module):
        leaves.update(function.named_parameters())
    for name, leaf in list(leaves.items()):
        leaf.requires_grad = only in (None, name)
        if not leaf.requires_grad:
            del leaves[name]
    return lambda: tensors_in(function(*args, **kwargs)), leaves


def differentiate(outputs, leaves, order):
    """The derivatives of an order that are not None, by leaf name."""
    gradients = {}
    for remaining in reversed(range(order)):
        outputs = [output for output in outputs if output.requires_grad]
        if not outputs:
            return {}
        found = torch.autograd.grad(
            outputs,
            [leaves[name] for name in sorted(leaves)],
            cotangents(outputs),
            retain_graph=True,
            create_graph=remaining > 0,
            allow_unused=True,
        )
        named = zip(sorted(leaves), found, strict=True)
        gradients = {name: gradient for name, gradient in named if gradient is not None}
        outputs = gradients.values()
    # A clone, because torch.save refuses the zero tensors that have no memory.
    return {name: gradient.detach().clone() for name, gradient in gradients.items()}


def is_close(actual, expected):
    try:
        torch.testing.assert_close(actual, expected, equal_nan=True)
    except AssertionError:
        return False
    return True


def verdict_of(error):
    verdict = "refused" if isinstance(error, gw.GraphError) else "error"
    return verdict, f"{type(error).__name__}: {error}"


def spread(samples, limit):
    """At most `limit` of them, evenly apart."""
    if limit is None or len(samples) <= limit:
        return samples
    return [samples[(2 * step + 1) * len(samples) // (2 * limit)] for step in range(limit)]


def variants_of(samples, limits):
    """Yields a label, a sample, and the one input that requires grad, or None for all."""
    for number, sample in spread(samples, limits.together):
        yield number, sample, None
    inputs = {number: list(with_new_leaves(*sample)[1]) for number, sample in samples}
    several = [item for item in samples if len(inputs[item[0]]) > 1]
    for number, sample in spread(several, limits.alone):
        for only in inputs[number]:
            yield f"{number} with {only} alone", sample, only


def send_samples(suite_name, name, route, limits):
    """For each sample that eager PyTorch can differentiate: its message, or why there is none."""
    suite = SUITES[suite_name]
    torch.manual_seed(0)
    samples = list(enumerate(samples_of(entries_of(suite)[name], suite)))
    trials = []
    for number, sample, only in variants_of(samples, limits):

        def run(route, sample=sample, only=only):
            torch.manual_seed(1)
            forward, leaves = with_new_leaves(*sample, only)
            outputs, options = capture(route, forward)
            return outputs, leaves, options, differentiate(outputs, leaves, suite.order)

        try:
            outputs, leaves, options, expected = run("saved")
        except Exception:
            continue  # Plain PyTorch has no gradient for this sample, so there is no oracle.
        if not expected:
            continue
        try:
            if route != "saved":
                unrecorded = expected
                outputs, leaves, options, expected = run(route)
                if not is_close(expected, unrecorded):
                    trials.append((number, ("wrong", "recording changed it"), None, None))
                    continue
            message = gw.dumps(outputs, names=leaves, **options)
            trials.append((number, message, [output.detach() for output in outputs], expected))
        except Exception as error:
            trials.append((number, verdict_of(error), None, None))
    return pack(trials)


def judge(message, values, expected, order):
    outputs = gw.loads(message)
    actual = differentiate(outputs, gw.leaves(outputs), order)
    if actual.keys() != expected.keys():
        return "wrong", f"gradients for {sorted(actual)}, expected for {sorted(expected)}"
    actual |= {f"value{index}": output for index, output in enumerate(outputs)}
    expected |= {f"value{index}": value for index, value in enumerate(values)}
    for name in expected:
        if found := difference(actual[name], expected[name]):
            return "rounding" if is_close(actual, expected) else "wrong", f"{name}: {found}"
    return "equal", ""


def receive_samples(trials, order):
    results = []
    for number, message, values, expected in unpack(trials):
        try:
            result = judge(message, values, expected, order) if expected else message
        except Exception as error:
            result = verdict_of(error)
        results.append((*result, number))
    return results


def run_remotely(suite_name, name, route, address, limits):
    """Each sample with all its tensors remote. Of those tried alone, only the first is."""
    suite = SUITES[suite_name]
    torch.manual_seed(0)
    samples = list(enumerate(samples_of(entries_of(suite)[name], suite)))
    results = []
    for number, sample, only in variants_of(samples, limits):

        def run(sample, only=only):
            torch.manual_seed(1)
            forward, leaves = with_new_leaves(*sample, only)
            with suite.mode():
                values = {f"value{index}": each for index, each in enumerate(forward())}
            gradients = differentiate(values.values(), leaves, suite.order)
            return gradients | {name: value.detach() for name, value in values.items()}

        try:
            result = worker_survey.judge(route, address, run, sample, only is not None, is_close)
        except Exception as error:
            result = verdict_of(error)
        results += [(*result, number)] if result else []
    return results


class Process:
    """A process that is replaced when it dies."""

    def __init__(self):
        self.pool = None

    def call(self, function, *args):
        context = multiprocessing.get_context("fork")
        self.pool = self.pool or concurrent.futures.ProcessPoolExecutor(1, context)
        try:
            return self.pool.submit(function, *args).result()
        except concurrent.futures.BrokenExecutor:
            self.pool = None
            raise


def results_as_messages(suite_name, route, limits, names):
    sender, receiver = Process(), Process()
    for name in names:
        try:
            trials = sender.call(send_samples, suite_name, name, route, limits)
            yield name, receiver.call(receive_samples, trials, SUITES[suite_name].order)
        except concurrent.futures.BrokenExecutor:
            yield name, CRASH


def results_on_a_peer(suite_name, route, limits, names):
    names = iter(names)
    with tempfile.TemporaryDirectory() as folder:
        for attempt in itertools.count():
            address, client = f"{folder}/{attempt}", Process()
            with worker_survey.running_peer(route, address) as peer:
                for name in names:
                    try:
                        results = client.call(
                            run_remotely, suite_name, name, route, address, limits
                        )
                    except concurrent.futures.BrokenExecutor:
                        results = CRASH
                    yield name, results if peer.is_alive() else CRASH
                    if not peer.is_alive():
                        break
                else:
                    return


def survey(suite_name, route, limits, names):
    """Yields each differentiable operator, with the verdict and detail of its worst sample."""
    results_of = results_on_a_peer if route in worker_survey.ROUTES else results_as_messages
    for name, results in results_of(suite_name, route, limits, names):
        if results:
            verdict, detail, number = max(results, key=lambda result: VERDICTS.index(result[0]))
            detail = f"sample {number}: {detail}"
            yield name, {"verdict": verdict, "detail": detail, "samples": len(results)}


def report(title, findings):
    counts = collections.Counter(finding["verdict"] for finding in findings.values())
    samples = sum(finding["samples"] for finding in findings.values())
    summary = ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS)
    print(f"{title}: {len(findings)} operators, {samples} samples: {summary}", flush=True)
    for name, finding in findings.items():
        if finding["verdict"] != "equal":
            print(f"  {finding['verdict']} {name}, {' '.join(finding['detail'].split())[:300]}")


def write_whole(path, text):
    """A run that is killed leaves a file that the next one can resume from."""
    partial = path.with_suffix(".partial")
    partial.write_text(text)
    partial.replace(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--route", choices=ALL_ROUTES, help="default: all")
    parser.add_argument("--samples", type=int, help="at most this many an operator (default: all)")
    parser.add_argument(
        "--alone", type=int, help="as many, with each input alone requiring grad (default: all)"
    )
    parser.add_argument("--only", default="", help="a regular expression for operator names")
    parser.add_argument(
        "--json", type=pathlib.Path, help="keep the findings here, and skip those that are equal"
    )
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    # The database seeds before each sample. torch's own function keeps a formatted stack for each
    # accelerator that is not in use, which takes longer than all the rest.
    torch.manual_seed = torch.default_generator.manual_seed
    path, limits = arguments.json, SampleLimits(arguments.samples, arguments.alone)
    findings = json.loads(path.read_text()) if path and path.exists() else {}
    names = list(filter(re.compile(arguments.only).search, entries_of(SUITES[arguments.suite])))
    for route in [arguments.route] if arguments.route else ALL_ROUTES:
        known = findings.setdefault(route, {})
        pending = [name for name in names if known.get(name, {}).get("verdict") != "equal"]
        for name, finding in survey(arguments.suite, route, limits, pending):
            known[name] = finding
            if path:
                write_whole(path, json.dumps(findings))
        report(f"{arguments.suite}, {route}", known)


if __name__ == "__main__":
    main()
