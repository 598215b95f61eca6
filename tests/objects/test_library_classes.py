"""The classes of everyday libraries travel with no set-up, and `register` teaches any other."""

import argparse
import threading
import types

import pytest
import tensordict
import tokenizers
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

import gradwire as gw
from support.compare import assert_bit_equal, gradients_of
from support.links import serving
from support.processes import another_process, run_python


@pytest.fixture(scope="module")
def elsewhere():
    with another_process() as call:
        yield call


def cross(obj, **options):
    return gw.loads(gw.dumps(obj, **options))


def hidden(*shape):
    return torch.randn(shape, requires_grad=True) * 2


@pytest.mark.parametrize("cls", [argparse.Namespace, types.SimpleNamespace])
def test_namespaces(cls):
    received = cross(cls(lr=0.1, inner=cls(h=hidden(2))))
    assert (type(received), type(received.inner), received.lr) == (cls, cls, 0.1)
    assert received.inner.h.grad_fn is not None


def test_a_packed_sequence_feeds_an_lstm():
    packed = nn.utils.rnn.pack_sequence([hidden(2, 3), hidden(4, 3)], enforce_sorted=False)
    lstm = nn.LSTM(3, 2)
    assert_bit_equal(lstm(cross(packed))[1], lstm(packed)[1])


TOKENS = torch.tensor([[1, 5, 2, 7]])
SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
MODELS = {
    "GPT-2": lambda: (
        transformers.GPT2LMHeadModel(
            transformers.GPT2Config(vocab_size=9, n_layer=1, n_embd=8, n_head=2)
        ),
        {"input_ids": TOKENS},
    ),
    "Llama": lambda: (
        transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=9, **SMALL)),
        {"input_ids": TOKENS},
    ),
    "Mistral": lambda: (
        transformers.MistralForCausalLM(
            transformers.MistralConfig(vocab_size=9, num_key_value_heads=1, **SMALL)
        ),
        {"input_ids": TOKENS},
    ),
    "T5": lambda: (
        transformers.T5ForConditionalGeneration(
            transformers.T5Config(vocab_size=9, d_model=8, d_kv=4, d_ff=8, num_layers=1)
        ),
        {"input_ids": TOKENS, "decoder_input_ids": TOKENS},
    ),
    "ViT": lambda: (
        transformers.ViTForImageClassification(
            transformers.ViTConfig(image_size=8, patch_size=4, **SMALL)
        ),
        {"pixel_values": torch.randn(1, 3, 8, 8)},
    ),
    "Whisper": lambda: (
        transformers.WhisperForConditionalGeneration(
            transformers.WhisperConfig(
                d_model=12, encoder_layers=1, decoder_layers=1, max_source_positions=4
            )
        ),
        {"input_features": torch.randn(1, 80, 8), "decoder_input_ids": TOKENS},
    ),
}


def answer(message):
    output = gw.loads(message)
    output.logits.square().sum().backward()
    return type(output).__name__, list(output), gw.dumps_grads(output)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_s_default_output_crosses_with_its_gradients(name, elsewhere):
    model, inputs = MODELS[name]()
    output = model(**inputs)
    class_name, keys, reply = elsewhere(answer, gw.dumps(output))
    assert (class_name, keys) == (type(output).__name__, list(output))
    gw.backward(output, reply)
    found = gradients_of(model)
    model.zero_grad()
    output.logits.square().sum().backward()
    assert_bit_equal(found, gradients_of(model))


def next_logits(message):
    torch.manual_seed(1)
    model = MODELS["Llama"]()[0]
    return model(TOKENS[:, :1], past_key_values=gw.loads(message).past_key_values).logits.detach()


def test_a_cache_goes_on_generating_in_another_process(elsewhere):
    torch.manual_seed(1)
    model, inputs = MODELS["Llama"]()
    message = gw.dumps(output := model(**inputs))
    expected = model(TOKENS[:, :1], past_key_values=output.past_key_values).logits
    assert_bit_equal(elsewhere(next_logits, message), expected.detach())


@torch.no_grad()
def test_a_cache_that_a_server_fills_comes_home():
    model = MODELS["Llama"]()[0].eval()
    with serving(lambda ids, cache: model(ids, past_key_values=cache).logits) as address:
        remote, far, near = (
            gw.Remote(address),
            transformers.DynamicCache(),
            transformers.DynamicCache(),
        )
        for ids in (TOKENS, TOKENS[:, :1], TOKENS[:, 1:2]):
            assert_bit_equal(remote(ids, far), model(ids, past_key_values=near).logits)
    assert far.get_seq_length() == 6


def test_a_tokenizer_s_and_a_processor_s_output():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, unk_token="a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    batch = transformers.PreTrainedTokenizerFast(tokenizer_object=words)("b a", return_tensors="pt")
    received, features = cross([batch, transformers.BatchFeature({"pixel_values": hidden(2)})])
    assert (received.input_ids.tolist(), received.tokens()) == ([[1, 0]], ["b", "a"])
    assert type(features) is transformers.BatchFeature
    assert features.to(torch.float64).pixel_values.grad_fn is not None


def test_a_reader_without_the_libraries_gets_plain_values_and_imports_none(tmp_path):
    model, inputs = MODELS["Llama"]()
    sent = [model(**inputs), transformers.BatchEncoding(inputs), tensordict.TensorDict(inputs, [1])]
    gw.save(sent, tmp_path / "file")
    script = """
import sys, gradwire
print([list(each) for each in gradwire.load(sys.argv[1])])
assert not {"transformers", "tensordict"} & sys.modules.keys()
"""
    done = run_python("-c", script, tmp_path / "file")
    assert done.stdout.strip() == str([list(each.keys()) for each in sent])


@tensordict.tensorclass
class Step:
    reward: torch.Tensor
    label: str


def test_tensor_dicts():
    inner = tensordict.TensorDict({"h": hidden(3, 2)}, [3, 2])
    plain = tensordict.TensorDict({"in": inner, "tag": "a"}, [3], device="cpu", names=["time"])
    stack = tensordict.lazy_stack([tensordict.TensorDict(x=hidden(n), s=str(n)) for n in (1, 2)])
    found = cross([plain.lock_(), stack, Step(hidden(3), "b", batch_size=[3])])
    assert list(map(type, found)) == [type(plain), type(stack), Step]
    assert (found[0].names, found[0].device, found[0].is_locked) == (["time"], plain.device, True)
    assert (found[0]["tag"], found[0]["in"].batch_size, found[1]["s"]) == ("a", (3, 2), ["1", "2"])
    assert (found[2].label, found[2].batch_size) == ("b", (3,))
    assert_bit_equal(found[0]["in", "h"], inner["h"])
    assert found[1][1]["x"].grad_fn is not None


def test_a_tensor_dict_that_a_server_writes_to_comes_home():
    data = tensordict.TensorDict({"x": hidden(3)}, [3])
    with serving(lambda data: data.set("y", data["x"] * 2) is None) as address:
        gw.Remote(address)(data)
    assert_bit_equal(data["y"].detach(), data["x"].detach() * 2)


class Graph:
    def __init__(self, features):
        self.features, self.lock = features, threading.Lock()


def register_graph():
    gw.register(Graph, lambda graph: {"features": graph.features}, lambda state: Graph(**state))


def gradient_through(message, registers):
    if registers:
        register_graph()
    graph = gw.loads(message)["graph"]
    graph.features.sum().backward()
    return gw.dumps_grads(graph)


def test_register_teaches_both_ends_a_class(elsewhere):
    x = torch.ones(2, requires_grad=True)
    sent = {"graph": Graph(x * 3)}
    with pytest.raises(gw.GraphError, match=r"obj\['graph'\]: .*Graph cannot travel.*register"):
        gw.dumps(sent)
    register_graph()
    with pytest.raises(
        gw.GraphError, match=r"Graph, which is unknown here: call gradwire\.register"
    ):
        elsewhere(gradient_through, gw.dumps(sent), False)
    gw.backward(sent, elsewhere(gradient_through, gw.dumps(sent), True))
    assert x.grad.tolist() == [3, 3]


def test_an_error_names_the_class_that_holds_the_culprit():
    with pytest.raises(
        gw.GraphError, match=r"obj\[0\]\['f'\]: .*function.*inside a argparse\.Name"
    ):
        gw.dumps([argparse.Namespace(f=lambda: 1)])


@pytest.mark.parametrize("arguments", [(Graph(1), str, str), (Graph, None, str), (dict, str, str)])
def test_register_refuses_what_it_cannot_use(arguments):
    with pytest.raises((TypeError, ValueError), match="register"):
        gw.register(*arguments)


class Activations(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        weight = torch.ones(2, requires_grad=True)
        return {"h": gw.Parcel(weight * index, names={"w": weight}), "index": index}


@pytest.mark.parametrize("workers", [0, 1])
def test_parcel_open_gives_the_same_with_and_without_workers(workers):
    for item in DataLoader(Activations(), batch_size=None, num_workers=workers):
        item = gw.Parcel.open(item)
        item["h"].sum().backward()
        assert gw.leaves(item)["w"].grad.tolist() == [item["index"]] * 2


def test_a_reply_says_why_it_cannot_find_a_state_that_is_made_anew():
    class Rows:
        def __init__(self, rows):
            self.rows = list(rows)

    gw.register(Rows, lambda value: torch.stack(value.rows), Rows)
    sent = Rows([hidden(2), hidden(2)])
    received = cross(sent, graph=False)
    received.rows[0].sum().backward()
    with pytest.raises(gw.GraphError, match="to_state makes new ones"):
        gw.backward(sent, gw.dumps_grads(received))
