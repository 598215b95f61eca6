"""Published models, with their later layers in another process."""

import contextlib

import pytest
import safetensors
import torch
import transformers
from torch import nn

import gradwire as gw
from support.compare import assert_bit_equal
from support.links import Peer, serving, weights_of

pytestmark = [pytest.mark.pretrained, pytest.mark.timeout(1800)]

FIRST_SERVED_BLOCK = 3
TEXT = (
    "A model is cut in two, and its later blocks run on another machine. The training code does "
    "not change, and the weights end as they would have ended in one process. When the model is "
    "saved, the file holds both halves, so that anyone can load it without a server."
)


def serve_until_told(pipe, make, options):
    module = make()
    with serving(module, **options) as address:
        pipe.send(address)
        pipe.recv()


@contextlib.contextmanager
def served(make, **options):
    with Peer(serve_until_told, make, options) as server:
        yield server.hear(timeout=600)


def resnet():
    return transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")


def halves(model):
    body = model.resnet
    front = nn.Sequential(body.embedder, *body.encoder.stages[:2])
    back = nn.Sequential(*body.encoder.stages[2:], body.pooler, model.classifier)
    return front.eval(), back.eval()


def back_of_resnet():
    return halves(resnet())[1]


def test_a_resnet_predicts_as_the_whole_whatever_another_client_has_done():
    whole, images = resnet(), torch.randn(2, 3, 224, 224)
    front, back = halves(whole)
    with torch.no_grad():
        expected, features = whole(images).logits, front(images)
        in_training = back.train()(features)
        after_training = back.eval()(features)
    assert not torch.equal(after_training, expected)

    with served(back_of_resnet) as address, gw.Remote(address) as first:
        assert_bit_equal(first(features).detach(), expected)
        with gw.Remote(address) as second:
            assert_bit_equal(second.train()(features).detach(), in_training)
            assert_bit_equal(second.eval()(features).detach(), after_training)
            assert_bit_equal(first(features).detach(), expected)
        with gw.Remote(address) as third:
            assert_bit_equal(third(features).detach(), expected)


def distilgpt2():
    return transformers.AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2", attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0, use_cache=False
    )


class Blocks(nn.Sequential):
    """Several blocks, called as one."""

    def forward(self, hidden, *args, **kwargs):
        for block in self:
            hidden = block(hidden, *args, **kwargs)
        return hidden


def later_blocks():
    return Blocks(*distilgpt2().transformer.h[FIRST_SERVED_BLOCK:]).eval()


def with_later_blocks(blocks):
    model = distilgpt2()
    del model.transformer.h[FIRST_SERVED_BLOCK:]
    model.transformer.h.append(blocks)
    return model


def fine_tune(model, folder):
    tokens = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")(TEXT).input_ids
    rows = [{"input_ids": row, "labels": row} for row in torch.tensor(tokens[:48]).view(6, 8)]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=3,
        per_device_train_batch_size=2,
        weight_decay=0.1,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    loss = trainer.train().training_loss
    trainer.save_model()
    return loss


def differing(found, expected):
    """Names, since a failed comparison of the bytes would print them."""
    return sorted(name for name in {*found, *expected} if found.get(name) != expected.get(name))


def saved_weights(folder):
    with safetensors.safe_open(folder / "model.safetensors", "pt") as file:
        names = file.keys()
        return {name: file.get_tensor(name).numpy().tobytes() for name in names}


def test_trainer_fine_tunes_and_saves_a_split_gpt2_as_the_whole(tmp_path):
    whole = with_later_blocks(later_blocks())
    loss = fine_tune(whole, tmp_path / "whole")
    expected = saved_weights(tmp_path / "whole")
    untrained = weights_of(later_blocks())
    prefix = f"transformer.h.{FIRST_SERVED_BLOCK}."
    assert all(expected[prefix + name] != each for name, each in untrained.items())

    with served(later_blocks, trainable=True) as address, gw.Remote(address) as remote:
        model = with_later_blocks(remote)
        assert fine_tune(model, tmp_path / "trainer") == loss
        assert not differing(weights_of(model), weights_of(whole))
        model.save_pretrained(tmp_path / "model")
    assert not differing(saved_weights(tmp_path / "trainer"), expected)
    assert not differing(saved_weights(tmp_path / "model"), expected)
