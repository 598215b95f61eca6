"""Published weights from the model hub cross with bit-equal gradients."""

import pytest
import safetensors.torch
import torch

import gradwire as gw
from support.compare import assert_bit_equal, backpropagate, gradients_of
from support.models import Logits, resnet18
from support.processes import in_fresh_process
from support.routes import assert_crosses, both_routes, send

pytestmark = [pytest.mark.pretrained, pytest.mark.timeout(1800)]


def resnet():
    from huggingface_hub import hf_hub_download

    model = resnet18()
    weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    model.load_state_dict(safetensors.torch.load_file(weights))
    return model, torch.randn(2, 3, 224, 224)


def distilgpt2():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    text = ["A tensor crosses to another process, and its backward graph goes with it."]
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    return Logits(AutoModelForCausalLM.from_pretrained(name)), tokens


def resnet50():
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return Logits(model), torch.randn(1, 3, 64, 64)


def vit():
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return Logits(model), torch.randn(1, 3, 224, 224)


@both_routes
@pytest.mark.parametrize("load", [resnet, resnet50, distilgpt2, vit])
def test_a_pretrained_model_crosses_in_training_mode(load, route):
    def case():
        model, x = load()
        return lambda: model.train()(x), dict(model.named_parameters())

    assert_crosses(route, case)


def bound_gradients(load, message):
    model, _ = load()
    backpropagate(gw.loads(message, model=model))
    return gradients_of(dict(model.named_parameters()))


@both_routes
@pytest.mark.parametrize("load", [distilgpt2, resnet50])
def test_weights_that_are_mapped_from_their_file_stay_at_home(load, route):
    model, x = load()
    weights = dict(model.named_parameters())
    assert any(each.data_ptr() % each.element_size() for each in weights.values())
    y, message = send(route, lambda: model(x), model=model, weights="ref")
    assert len(message) < sum(each.nbytes for each in weights.values()) / 5
    backpropagate(y)
    assert_bit_equal(in_fresh_process(bound_gradients, load, message), gradients_of(weights))


def test_a_mapped_state_dict_keeps_its_tied_embedding():
    state = distilgpt2()[0].state_dict()
    names = [name for name in state if name.endswith(("wte.weight", "lm_head.weight"))]
    embedding, head = gw.loads(gw.dumps([state[name] for name in names]))
    assert embedding.data_ptr() == head.data_ptr()
    assert_bit_equal(head, state[names[1]])
