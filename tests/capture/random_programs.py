"""Random programs of views, in-place ops, detaches, reuse and custom Functions, as source text.

The text is what a failing test prints, so it can be run by hand.
"""

import random

import torch


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


class Fork(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + 1, x * 2

    @staticmethod
    def backward(ctx, first, second):
        return first * 3 - second.flip(0)


class HalveInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(0.5)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


# Each step makes a value from the earlier values {a} and {b}, or changes {a}.
VIEWS = [
    "{a}.t()",
    "{a}[1:]",
    "{a}[:-1]",
    "{a}[..., ::2]",
    "{a}[1]",
    "{a}[None]",
    "{a}.view(-1)",
    "{a}.reshape(2, -1)",
    "{a}.view_as({a})",
    "{a}.diagonal()",
    "{a}.expand(2, *{a}.shape)",
    "{a}.chunk(2)[-1]",
    "{a}.unbind(-1)[0]",
    "{a}.unfold(0, 2, 1)",
    "{a}.detach()",
]
RESULTS = [
    "{a} + {b}",
    "{a} * {b}",
    "{a} * 1.7",
    "{a} @ {b}",
    "{a}.sin()",
    "{a}.tanh()",
    "{a}.clone()",
    "{a}.contiguous()",
    "{a}.double()",
    "{a}.sum(0)",
    "{a}.softmax(-1)",
    "{a}.max(-1).values",
    "{a}[torch.tensor([0, 0, 1])]",
    "torch.cat([{a}, {b}])",
    "torch.where({a} > 0, {a}, {b})",
    "torch.zeros_like({a})",
    "torch.dropout({a}, 0.4, True)",
    "StraightThrough.apply({a})",
    "Fork.apply({a})[1]",
    "torch.mul(*Fork.apply({a}))",
]
CHANGES = [
    "{a}.add_({b}.sum())",
    "{a}.add_({b}.clone())",
    "{a}.mul_(0.7)",
    "{a}.mul_({b}.clone())",
    "{a}.copy_({b}.clone())",
    "{a}.relu_()",
    "{a}.sin_()",
    "{a}.zero_()",
    "{a}.masked_fill_({a} > 0.5, 2.0)",
    "{a}[0] = {b}.mean()",
    "{a}[1:] *= 3",
    "{a}.detach_()",
    "with torch.no_grad(): {a}.add_(0.25)",
    "HalveInPlace.apply({a})",
    "{a}.grad_fn",  # A view whose base has changed makes its new node when it is asked.
]


def make_leaves():
    torch.manual_seed(0)
    return {name: torch.randn(4, 4, requires_grad=True) for name in ("x", "w")}


def execute(lines, variables):
    """Runs lines of a program on a mapping of variables, which gains the new ones."""
    exec("\n".join(lines), globals(), variables)


def generate(seed, length=14):
    """The lines of a program that eager PyTorch can differentiate. The last one sets `outputs`."""
    choose = random.Random(seed)
    lines, names = ["v0 = x * 1.5", "v1 = w + x"], ["x", "w", "v0", "v1"]
    while len(lines) < length:
        steps = choose.choice([VIEWS, RESULTS, CHANGES])
        # Favour recent values, for depth, and keep changes away from the leaves.
        a = choose.choice(names[2:][-5:] if steps is CHANGES else names[-6:])
        line = choose.choice(steps).format(a=a, b=choose.choice(names))
        new = [] if steps is CHANGES else [f"v{len(names) - 2}"]
        line = " = ".join([*new, line])
        if _is_valid([*lines, line], names + new):
            lines.append(line)
            names += new
    # Some values travel themselves. The total keeps half of the others alive in the graph, and is
    # differentiable whatever was detached.
    sent = ", ".join(choose.sample(names, choose.randint(1, 4)))
    total = " + ".join(f"{name}.sin().sum()" for name in choose.sample(names, len(names) // 2))
    return [*lines, f"outputs = [{sent}, {total} + x]"]


def _is_valid(lines, names):
    leaves = make_leaves()
    variables = dict(leaves)
    try:
        execute(lines, variables)
        sum(variables[name].sum() for name in names).backward()
    except (RuntimeError, IndexError):
        return False
    # Writes that reach a leaf through a detached twin would change the test's own inputs.
    return all(leaf._version == 0 for leaf in leaves.values())
