"""Runs a program's lines in one process, with offloaded layers, or with a served module.

A line is Python source. It sees the names that `Run` defines, such as `front`, `body` and `see`.
"""

import contextlib
import copy
import functools
import logging
import pickle
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

import gradwire as gw
from support.links import PATIENCE, Peer, in_thread
from support.workers import is_far, offload_to

# A matrix of this width is uploaded, while a vector is small enough to travel inside its op.
WIDTH = 6
# With this many copies of a matrix, an output is too large to be fetched before it is read.
MANY = 2000
# It tells the error of `fail_unseen` from those that a program expects.
UNSEEN_INDEX = 1 << 30


class Body(nn.Module):
    """The remote part of the model. Each call names the way that it takes.

    A served call's tensors travel by value. So the backward reads no argument and no output, which
    a program may have changed through `.data` by then.
    """

    def __init__(self):
        super().__init__()
        self.linear, self.table = nn.Linear(WIDTH, WIDTH), nn.Embedding(WIDTH, WIDTH)
        self.norm, self.batch_norm = nn.LayerNorm(WIDTH), nn.BatchNorm1d(WIDTH)
        self.lstm, self.gru = nn.LSTM(WIDTH, WIDTH), nn.GRU(WIDTH, WIDTH, bias=False)
        self.register_buffer("average", torch.zeros(WIDTH))

    def forward(self, x, way="plain", ids=None):
        x = x.clone()
        hidden = self.linear(x)
        match way:
            case "plain":
                return hidden.sin()
            case "residual":
                return x + self.norm(hidden).relu_()
            case "batch_norm":
                return self.batch_norm(hidden.t().sin())
            case "attention":
                heads = hidden.view(1, WIDTH, 2, -1).transpose(1, 2)
                mixed = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
                return mixed.transpose(1, 2).reshape(WIDTH, WIDTH) * 2
            case "lstm":
                return self.lstm(hidden.view(3, 2, WIDTH))[0].flatten(0, 1) * 2
            case "gru":
                return self.gru(hidden)[0] * 2
            case "lookup":
                return self.batch_norm(self.table(ids) * hidden)
            case "average":
                self.average = 0.5 * self.average + hidden.detach().mean(0)
                return hidden * self.average.cos()
            case "chained":
                return self.norm(hidden * 2), hidden
            case "separate":
                return hidden.sin(), self.norm(x)
            case "large":
                return hidden.repeat(MANY, 1)


@functools.cache
def _first_modules():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return pickle.dumps((nn.Linear(WIDTH, WIDTH), Body()))


def _serve(pipe):
    logging.disable()  # Programs make calls fail on purpose.
    body = pickle.loads(_first_modules())[1]
    gw.serve(body, 0, trainable=True, ready=pipe.send, timeout=PATIENCE)


class BodyServer(Peer):
    def __init__(self):
        super().__init__(_serve)
        self.address = self.hear()


def snapshot(value):
    """Plain copies of the tensors in it, each with what else a program could tell about it."""

    def describe(tensor):
        with torch.no_grad():
            values = tensor.detach().cpu().clone()
        return {"values": values, "requires_grad": tensor.requires_grad}

    return pytree.tree_map_only(torch.Tensor, describe, value)


def noise(seed, *shape, dtype=None):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def weighed(tensor):
    """A loss with an uneven gradient."""
    return (tensor * noise(1, *tensor.shape)).sum()


def attend(x, weight, bias):
    projections = weight.repeat(3, 1), bias.repeat(3), None, None, False, 0.0, weight, bias
    return F.multi_head_attention_forward(x, x, x, WIDTH, 2, *projections, need_weights=False)[0]


def is_sound_dropout(function, tensor):
    """A worker's masks are not the CPU's, so this checks what holds for every mask.

    `function` is linear in its argument. So its backward is its transpose, if that uses the same
    mask. And the same seed gives the same mask again.
    """
    x = (tensor.detach().float().nan_to_num().sin() + 2).requires_grad_()
    with torch.random.fork_rng():
        torch.manual_seed(5)
        first = function(x)
        torch.manual_seed(5)
        again, other = function(x), function(x)
    total = first.square().sum()
    (gradient,) = torch.autograd.grad(total, x)
    is_transpose = torch.allclose((gradient * x).sum().cpu(), 2 * total.cpu(), rtol=1e-3)
    return is_transpose, torch.equal(first, again), torch.equal(first, other)


@functools.lru_cache(4096)
def _compiled(line):
    return compile(line, "<program>", "exec")


class Run:
    """In one process, which is the oracle. `seen` has all that the program has looked at."""

    def __init__(self):
        torch.manual_seed(0)
        self.front, self.body = pickle.loads(_first_modules())
        self.seen = {}
        self.line_number = 0
        self.hidden_failures = 0
        """How many ops have failed without this run being told so far."""
        self.names = {
            "torch": torch,
            "nn": nn,
            "F": F,
            "copy": copy,
            "checkpoint": checkpoint,
            "noise": noise,
            "weighed": weighed,
            "attend": attend,
            "is_sound_dropout": is_sound_dropout,
            "WIDTH": WIDTH,
            "MANY": MANY,
            "ids": torch.tensor([3, 0, 5, 3, 1, 2]),
            "bad_ids": torch.tensor([3, 0, 99, 3, 1, 2]),
        }
        calls = "see watch in_thread together skipping fail_unseen offload recall forget parameters"
        self.names |= {name: getattr(self, name) for name in calls.split()}

    def __enter__(self):
        self.names |= {"front": self.front, "body": self.body}
        return self

    def __exit__(self, *exception):
        self.names.clear()

    def execute(self, line):
        self.line_number += 1
        exec(_compiled(line), self.names)

    def variables(self):
        return {name: x for name, x in self.names.items() if name[0] == "v" and name[1:].isdigit()}

    def see_everything(self):
        tensors = self.variables() | dict(self.body.named_buffers())
        tensors |= dict(self.body.named_parameters()) | dict(self.front.named_parameters("front"))
        holders = {name: x for name, x in tensors.items() if x.is_leaf or x.retains_grad}
        tensors |= {f"{name}.grad": each.grad for name, each in holders.items()}
        if "optimizer" in self.names:
            tensors["state"] = self.names["optimizer"].state_dict()["state"]
        self.seen["at the end"] = snapshot(tensors)

    # What a program may call.

    def see(self, *values):
        self.seen.setdefault(f"line {self.line_number}", []).append(snapshot(values))

    def watch(self, tensor, change):
        """Adds a hook that notes each gradient. A Remote's unused argument gets None."""
        key = f"the hook of line {self.line_number}"

        def hook(gradient):
            if gradient is None:
                return None
            self.seen.setdefault(key, []).append(snapshot(gradient))
            return change(gradient)

        # torch crashes if a view's node is brought up to date inside `register_hook`.
        _ = tensor.grad_fn
        tensor.register_hook(hook)

    def parameters(self):
        return [*self.front.parameters(), *self.body.parameters()]

    def in_thread(self, line):
        in_thread(exec, _compiled(line), self.names).result(PATIENCE)

    def together(self, *lines):
        with ThreadPoolExecutor(len(lines)) as pool:
            list(pool.map(lambda line: exec(_compiled(line), self.names), lines))

    def skipping(self, line):
        """The line has an index that is out of range, and the program goes on without it."""
        try:
            exec(_compiled(line), self.names)
        except (IndexError, gw.Error) as error:
            if "out of" not in str(error) or str(UNSEEN_INDEX) in str(error):
                raise
        else:
            raise AssertionError(f"nothing was raised by: {line}")

    def fail_unseen(self, tensor):
        """A remote op fails later than it is issued. Its error must then reach some later line."""
        with contextlib.suppress(IndexError):
            tensor.detach().flatten()[torch.tensor([UNSEEN_INDEX])]
            self.hidden_failures += 1

    def forget(self):
        """Leaves no graph and no view, as before a move to another device."""
        self.names |= {name: x.detach().clone() for name, x in self.variables().items()}

    def offload(self, name="body", **options):
        pass

    def recall(self, name="body"):
        pass


class OffloadedRun(Run):
    def __init__(self, address):
        super().__init__()
        self._address, self._offloads = address, {}

    def offload(self, name="body", as_accelerator=False, **options):
        """An accelerator gets attention, norms and recurrent layers whole, with their gradients."""
        if name not in self._offloads:
            self._offloads[name] = offload_to(self._address, self.names[name], **options)
            weight = next(self.names[name].parameters())
            weight._handle.proxy.queue.sends_calls_whole = as_accelerator

    def recall(self, name="body"):
        if name in self._offloads:
            self._offloads[name].recall()
            del self._offloads[name]
            assert not any(map(is_far, self.names[name].parameters()))

    def __exit__(self, *exception):
        super().__exit__()
        for far in self._offloads.values():
            far.close(discard=True)


class ServedRun(Run):
    def __init__(self, address):
        super().__init__()
        state, self.body = self.body.state_dict(), gw.Remote(address, timeout=PATIENCE)
        self.body.load_state_dict(state)

    def __exit__(self, *exception):
        super().__exit__()
        # A program that was refused may have left a failure behind.
        with contextlib.suppress(gw.GraphError):
            self.body.close()
