"""What format 1.1 has added loads for ever. As a program, this writes the file if it is missing."""

import argparse
import dataclasses
import enum
from pathlib import Path

import tensordict
import torch
import transformers

import gradwire as gw

FILE = Path(__file__).parent / "version1.1" / "objects.gw"


class Phase(enum.Enum):
    MAIN = 1


@dataclasses.dataclass
class Batch:
    step: int


class Box:
    def __init__(self, content):
        self.content = content


for cls in (Phase, Batch, Box):
    cls.__module__ = "stored"
gw.register(Box, lambda box: box.content, Box)


def make():
    weight = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
    weight.grad_dtype, weight.no_decay = torch.float32, True
    batch, cache = Batch(3), transformers.DynamicCache()
    batch.source = "train"
    cache.update(torch.ones(1, 1, 2, 1), torch.ones(1, 1, 2, 1), 0)
    return {
        "weight": weight,
        "plain": [Phase.MAIN, argparse.Namespace(lr=0.5), batch],
        "box": Box(7),
        "cache": cache,
        "encoding": transformers.BatchEncoding({"ids": [4]}),
        "table": tensordict.TensorDict({"x": torch.ones(2), "tag": "a"}, [2]),
        "jagged": torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged),
    }


def test_the_stored_objects_are_whole():
    found = gw.load(FILE, allow=[Batch])
    assert (found["weight"].grad_dtype, found["weight"].no_decay) == (torch.float32, True)
    assert found["plain"] == [Phase.MAIN, argparse.Namespace(lr=0.5), Batch(3)]
    assert (found["plain"][2].source, found["box"].content) == ("train", 7)
    assert (found["cache"].get_seq_length(), found["encoding"].ids) == (2, [4])
    assert (found["table"]["tag"], found["table"]["x"].tolist()) == ("a", [1, 1])
    assert [row.tolist() for row in found["jagged"].unbind()] == [[1], [1, 1]]


if __name__ == "__main__":
    FILE.parent.mkdir(exist_ok=True)
    with FILE.open("xb") as file:
        gw.save(make(), file)
