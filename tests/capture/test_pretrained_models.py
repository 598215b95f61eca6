"""Published weights from the model hub cross with bit-equal gradients."""

import pytest
import safetensors.torch
import torch

from support.models import Logits, resnet18
from support.routes import assert_crosses, both_routes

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


def vit():
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return Logits(model), torch.randn(1, 3, 224, 224)


@both_routes
@pytest.mark.parametrize("load", [resnet, distilgpt2, vit])
def test_a_pretrained_model_crosses_in_training_mode(load, route):
    def case():
        model, x = load()
        return lambda: model.train()(x), dict(model.named_parameters())

    assert_crosses(route, case)
