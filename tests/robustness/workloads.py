"""Small whole uses of the extension. Each makes a function to repeat, which checks its results."""

import io
import tempfile

import pytest
import torch
from torch import nn

import gradwire as gw
from support import specification as spec
from support.compare import assert_bit_equal

VALUES = {"a": [1.5, 2**80, "text", b"bytes", {3j}], (1, 2): (torch.float16, range(4))}


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


def plain_values():
    return lambda: assert_bit_equal(gw.loads(gw.dumps(VALUES, key="key"), key="key"), VALUES)


def tensors():
    block = torch.randn(6, 50).relu()
    sent = [block[::2, 1:4], block[3], torch.eye(2).to_sparse(), block.clone()]

    def run():
        file = io.BytesIO()
        gw.save(sent, file, codec="sparse")
        gw.save(sent, file, codec="zstd")
        file.seek(0)
        assert_bit_equal([gw.load(file), gw.load(file)], [sent, sent])

    return run


def graph(route):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(True), nn.Dropout())
    x = torch.randn(5, 3, requires_grad=True)

    def run():
        with gw.record(model) as record:
            h = Square.apply(model(x))
            y = torch.cat([h, h[:2]])
        options = {"record": record} if route == "recorded" else {}
        loaded, _ = gw.loads(gw.dumps([y, h], model=model, names={"x": x}, **options))
        found = torch.autograd.grad(loaded.sum(), gw.leaves(loaded)["x"])
        assert_bit_equal(found, torch.autograd.grad(y.sum(), x))

    return run


def lifted_graph():
    return graph("saved")


def recorded_graph():
    return graph("recorded")


def cut_and_reply():
    def run():
        x = torch.ones(200, requires_grad=True)
        h = x * 2
        received = gw.loads(gw.dumps(h, graph=False, codec="int8"))
        received.sum().backward()
        gw.backward(h, gw.dumps_grads(received))
        assert x.grad.eq(2).all()

    return run


def stage():
    layer, x = nn.Linear(3, 2), torch.randn(4, 3)
    made = gw.stage(layer, (x,))
    return lambda: assert_bit_equal(gw.loads(gw.dumps(made))(x), layer(x))


def store():
    folder = tempfile.TemporaryDirectory()
    sent = {"a": torch.randn(6, 9, 50).relu()[:, 1:], "b": torch.ones(50, 6).t()}
    with open(f"{folder.name}/a.gw", "wb") as file:
        for codec in None, "sparse", "zstd":
            gw.save(sent, file, codec=codec)

    def run():
        with gw.open(f"{folder.name}/a.gw") as opened:
            assert_bit_equal(opened[:], {name: torch.cat([sent[name]] * 3) for name in sent})

    return run


def replayed_step():
    model, x = nn.Sequential(nn.Linear(3, 2), nn.Dropout()), torch.randn(4, 3)

    def run():
        model.zero_grad()
        with gw.record(model) as record:
            y = model(x)
            y[0] = 1
            y.sum().backward()
        found = gw.describe(gw.replay(gw.dumps(record))).values
        (weight,) = (value for value in found if value.name == "0.weight")
        assert_bit_equal(weight.gradient.flatten(), model[0].weight.grad.flatten())

    return run


def refusals():
    x = torch.randn(3, requires_grad=True)
    message = gw.dumps(x.exp())
    failing = spec.Writer().graph([spec.Op("aten::ones", ([2],)), spec.Op("aten::sin", ("x",))])

    def run():
        for wrong in message[:-1], message[:-1] + bytes([message[-1] ^ 1]), failing:
            with pytest.raises(gw.Error):
                gw.loads(wrong)
        with pytest.raises(gw.GraphError):
            gw.dumps({"a": [x, object()]})
        hooked = x.sin()
        hooked.register_hook(print)
        with pytest.raises(gw.GraphError):
            gw.dumps(hooked.cos())

    return run


WORKLOADS = [
    plain_values,
    tensors,
    lifted_graph,
    recorded_graph,
    cut_and_reply,
    stage,
    store,
    replayed_step,
    refusals,
]
each_workload = pytest.mark.parametrize("workload", WORKLOADS)
