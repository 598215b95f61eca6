"""What the golden files hold. As a program, it writes those that are missing from version1/.

A case is a pair of functions. `write()` returns a message, and what plain PyTorch says that a
reader must see; `read(message)` returns what a reader sees. A file is never written twice: once a
version is released, its files and their expected.json only grow.
"""

import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import io
import json
import pathlib
import sys
import uuid

import numpy as np
import torch
from torch import nn

sys.path.insert(0, str(pathlib.Path(__file__).parent.parent))

import gradwire as gw
from support.compare import backpropagate

FOLDER = pathlib.Path(__file__).parent / "version1"
KEY = b"the golden key"
DTYPES = """uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool
    bfloat16 uint16 uint32 uint64 float8_e5m2 float8_e4m3fn float8_e5m2fnuz float8_e4m3fnuz
    float8_e8m0fnu float4_e2m1fn_x2 bits1x8 bits2x4 bits4x2 bits8 bits16 uint1 uint2 uint3 uint4
    uint5 uint6 uint7 int1 int2 int3 int4 int5 int6 int7"""

Point = collections.namedtuple("Point", "x y")
Colour = enum.Enum("Colour", "RED")
Span = dataclasses.make_dataclass("Span", ["start"])


class Path(list):
    pass


for _class in Point, Colour, Span, Path:
    _class.__module__ = "golden"


def exact(tensor):
    values = tensor.detach().resolve_conj().resolve_neg().contiguous()
    data = values.as_strided([values.numel()], [1]).view(torch.uint8)
    return f"{tensor.dtype} {list(tensor.shape)} {data.numpy().tobytes().hex()}"


def rounded(tensors):
    """For computed values, which differ in their last bits between processors."""
    return {name: tensor.detach().double().flatten().tolist() for name, tensor in tensors.items()}


def gradients(leaves):
    return rounded({name: leaf.grad for name, leaf in leaves.items()})


def ramp(*shape):
    return (torch.arange(float(np.prod(shape))) * 7 % 11 / 8 - 0.6).view(shape)


def value_case(make, see, **options):
    return lambda: (gw.dumps(make()), see(make())), lambda blob: see(gw.loads(blob, **options))


def python_values():
    return [
        *(None, False, True, -3, 2**63 - 1, -(2**70), 1.5, 1 - 2j, "é\udc80", b"\0\xff"),
        *({1}, frozenset("a"), {(1, 2): [3]}, torch.bfloat16, torch.sparse_csr),
        *(torch.channels_last, torch.device("cuda:1"), torch.Size([2, 3]), bytearray(b"ab")),
        *(collections.OrderedDict(a=1), collections.defaultdict(list), collections.Counter("aab")),
        *(collections.deque([1], 4), range(1, 9, 2), slice(None, 3), ..., pathlib.Path("a/b")),
        *(decimal.Decimal("1.10"), uuid.UUID(int=5), fractions.Fraction(-1, 3)),
        *(datetime.date(2020, 1, 2), datetime.datetime(2020, 1, 2, 3), datetime.timedelta(1, 2)),
        *(np.arange(6, dtype=">i2").reshape(2, 3).T, np.float32(2), Point(1, 2), Colour.RED),
        *(Span(4), Path([5]), torch.return_types.max((6, 7))),
    ]


def see_python_values(values):
    """NumPy's reprs change between its versions."""
    arrays = np.ndarray | np.generic
    return [
        ascii((type(item).__name__, item.dtype.str, item.tolist()))
        if isinstance(item, arrays)
        else ascii((type(item).__name__, tuple(item) if isinstance(item, tuple) else item))
        for item in values
    ]


def every_dtype():
    bits = torch.tensor([1, 0, 0, 1] * 8, dtype=torch.uint8)
    return [bits.clone().view(getattr(torch, name)) for name in DTYPES.split()]


def every_layout():
    block, spectrum, diagonal = ramp(3, 4, 5), torch.tensor([1 + 2j]), ramp(4).diag()
    weight = nn.Parameter(ramp(2))
    weight.grad = ramp(2) * 2
    return [
        *(block[1:, ::2, 1:3], block[0].T, ramp(2).expand(3, 2), torch.empty(0, 3), ramp(1)[0]),
        *(spectrum.conj(), spectrum.conj().imag, weight, torch.empty(2, device="meta")),
        *(diagonal.to_sparse(), diagonal.to_sparse_csr(), diagonal.to_sparse_csc()),
        *(diagonal.to_sparse_bsr(2), diagonal.to_sparse_bsc(2)),
    ]


def see_layouts(tensors):
    return [
        [
            f"{type(item).__name__} {item.layout} {item.device} {item.requires_grad}",
            str(item.stride()) if item.layout == torch.strided else None,
            None if item.is_meta else exact(item.to_dense()),
            None if item.grad is None else exact(item.grad),
        ]
        for item in tensors
    ]


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


class Network(nn.Module):
    """Its weights do not come from a random generator, so they are the same under every torch."""

    def __init__(self, dropout=0.25):
        super().__init__()
        layers = nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.ReLU(inplace=True), nn.MaxPool2d(2)
        self.features = nn.Sequential(*layers, nn.Dropout(dropout))
        self.head = nn.Linear(8, 3)
        for parameter in self.parameters():
            parameter.data = ramp(*parameter.shape) + 0.5

    def forward(self, x):
        return Cube.apply(self.head(self.features(x).reshape(x.shape[0], -1)).div(8).tanh())


def forward_of_every_builtin(model, x):
    y = model(x)
    drawn = torch.native_dropout(y, 0.5, True)[0] * torch.bernoulli(torch.full((2, 3), 0.5))
    h = y * 2 + torch.randn(3)
    h.retain_grad()
    views = [h[0], *h.unbind(), torch.view_as_complex(h.view(3, 2))]
    return [drawn, h, *views, (y * 3).as_strided((2, 2), (1, 2), 1).sin()]


def graph_case(recorded, **options):
    def write():
        model, x = Network(), ramp(2, 1, 5, 5).requires_grad_()
        with gw.record(model) as record:
            outputs = forward_of_every_builtin(model, x)
        chosen = record if recorded else None
        message = gw.dumps(outputs, record=chosen, model=model, names={"x": x}, **options)
        backpropagate(outputs)
        leaves = {"x": x, **dict(model.named_parameters()), "retained": outputs[1]}
        return message, gradients(leaves)

    def read(message):
        model = Network() if "weights" in options else None
        outputs = gw.loads(message, model=model, key=options.get("key"))
        backpropagate(outputs)
        return gradients({**gw.leaves(outputs), "retained": outputs[1]})

    return write, read


def write_cut():
    h = ramp(2, 3).requires_grad_() * 2
    return gw.dumps([h, h[0]], graph=False), {"values": exact(h), "rows": [0, 1], "shared": True}


def read_cut(message):
    h, row = gw.loads(message)
    (h.sum() + row.sum()).backward()
    reply = gw.loads(gw.dumps_grads([h, row]))
    assert reply["reply_to"] == message[32:48]
    return {"values": exact(h), "rows": sorted(reply["gradients"]), "shared": row._base is h}


def write_reply():
    message = gw.dumps(ramp(3).requires_grad_().exp(), graph=False)
    received = gw.loads(message)
    received.backward(ramp(3))
    return gw.dumps_grads(received), [message[32:48].hex(), exact(ramp(3))]


def read_reply(message):
    reply = gw.loads(message)
    return [reply["reply_to"].hex(), exact(reply["gradients"][0])]


def quantized(values):
    groups = values.split(128)
    steps = [group.abs().max() / 126 for group in groups]
    pairs = zip(groups, steps, strict=True)
    return torch.cat([(group * (1 / step)).round() * step for group, step in pairs])


def codec_case(codec, rounding):
    def write():
        h = ramp(150).requires_grad_().relu()
        message = gw.dumps(h, graph=False, codec=codec)
        assert len(message) < len(gw.dumps(h, graph=False))
        return message, exact(rounding(h.detach()))

    return write, lambda message: exact(gw.loads(message))


def see_module(module):
    """At another batch size than it was made with, in both modes."""
    backpropagate(module(ramp(3, 1, 5, 5)))
    seen = gradients(dict(module.named_parameters())) | rounded(dict(module.named_buffers()))
    return seen | rounded({"eval": module.eval()(ramp(1, 1, 5, 5))})


def write_stage():
    model = Network(dropout=0)
    return gw.dumps(gw.stage(model, (ramp(2, 1, 5, 5),))), see_module(model)


def training_run():
    model = Network(dropout=0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def train_one_step(model, optimizer, scheduler):
    """It never zeroes the gradients, so the next step needs those of the checkpoint."""
    backpropagate(model(ramp(2, 1, 5, 5)))
    optimizer.step()
    scheduler.step()
    return rounded({**model.state_dict(), "draw": torch.rand(2)})


def write_checkpoint():
    model, optimizer, scheduler = run = training_run()
    train_one_step(*run)
    file = io.BytesIO()
    gw.save_checkpoint(file, model, optimizer, state={"rate": scheduler}, extra={"step": 1})
    return file.getvalue(), [{"step": 1}, train_one_step(*run)]


def read_checkpoint(message):
    model, optimizer, scheduler = run = training_run()
    extra = gw.load_checkpoint(io.BytesIO(message), model, optimizer, state={"rate": scheduler})
    return [extra, train_one_step(*run)]


CASES = {
    "values": value_case(python_values, see_python_values, allow=[Point, Colour, Span, Path]),
    "dtypes": value_case(every_dtype, lambda tensors: [*map(exact, tensors)]),
    "layouts": value_case(every_layout, see_layouts),
    "lifted": graph_case(recorded=False),
    "lifted-by-reference": graph_case(recorded=False, weights="ref"),
    "recorded": graph_case(recorded=True),
    "recorded-by-reference": graph_case(recorded=True, weights="ref"),
    "signed": graph_case(recorded=True, key=KEY),
    "cut": (write_cut, read_cut),
    "reply": (write_reply, read_reply),
    "sparse": codec_case("sparse", torch.clone),
    "zstd": codec_case("zstd", torch.clone),
    "fp16": codec_case("fp16", lambda values: values.half().float()),
    "bf16": codec_case("bf16", lambda values: values.bfloat16().float()),
    "int8": codec_case("int8", quantized),
    "stage": (write_stage, lambda message: see_module(gw.loads(message))),
    "checkpoint": (write_checkpoint, read_checkpoint),
}


@functools.cache
def golden(name):
    return (FOLDER / f"{name}.gw").read_bytes()


def main():
    FOLDER.mkdir(exist_ok=True)
    index = FOLDER / "expected.json"
    expected = json.loads(index.read_text()) if index.exists() else {}
    for name in CASES.keys() - expected.keys():
        torch.manual_seed(0)
        message, expected[name] = CASES[name][0]()
        (FOLDER / f"{name}.gw").write_bytes(message)
    lines = [f"{json.dumps(name)}: {json.dumps(expected[name])}" for name in sorted(expected)]
    index.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
