"""The kinds of objects that format 1.1 has added load for ever."""

import argparse
import collections
import dataclasses
import enum
import types

import tensordict
import tokenizers
import torch
import transformers

import gradwire as gw
from support.stored import FOLDER, write_missing


class Phase(enum.Enum):
    MAIN = 1


@dataclasses.dataclass
class Batch:
    step: int


class Box:
    def __init__(self, content):
        self.content = content


class Tally(collections.defaultdict):
    pass


@tensordict.tensorclass
class Step:
    reward: torch.Tensor
    label: str


for cls in (Phase, Batch, Box, Tally, Step):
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
    found = gw.load(FOLDER / "objects.gw", allow=[Batch])
    assert (found["weight"].grad_dtype, found["weight"].no_decay) == (torch.float32, True)
    assert found["plain"] == [Phase.MAIN, argparse.Namespace(lr=0.5), Batch(3)]
    assert (found["plain"][2].source, found["box"].content) == ("train", 7)
    assert (found["cache"].get_seq_length(), found["encoding"].ids) == (2, [4])
    assert (found["table"]["tag"], found["table"]["x"].tolist()) == ("a", [1, 1])
    assert [row.tolist() for row in found["jagged"].unbind()] == [[1], [1, 1]]


def make_containers():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, unk_token="a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    rows = [tensordict.TensorDict(x=torch.ones(size)) for size in (1, 2)]
    return {
        "namespace": types.SimpleNamespace(lr=0.5),
        "counters": collections.defaultdict(collections.Counter, a=collections.Counter("xx")),
        "tally": Tally(int, a=2),
        "encoding": words.encode("b a"),
        "stack": tensordict.lazy_stack(rows),
        "step": Step(torch.ones(2), "b", batch_size=[2]),
    }


def test_the_stored_containers_are_whole():
    found, expected = gw.load(FOLDER / "containers.gw", allow=[Tally, Step]), make_containers()
    assert [*map(type, found.values())] == [*map(type, expected.values())]
    for name in "namespace", "counters", "tally":
        assert found[name] == expected[name]
    assert (found["counters"]["new"], found["tally"]["new"]) == (collections.Counter(), 0)
    assert (found["encoding"].ids, found["encoding"].tokens) == ([1, 0], ["b", "a"])
    assert [row["x"].tolist() for row in found["stack"]] == [[1], [1, 1]]
    step = found["step"]
    assert (step.reward.tolist(), step.label, step.batch_size) == ([1, 1], "b", (2,))


if __name__ == "__main__":
    write_missing(
        {
            "objects.gw": lambda path: gw.save(make(), path),
            "containers.gw": lambda path: gw.save(make_containers(), path),
        }
    )
