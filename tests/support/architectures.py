"""Tiny models of published architectures, with dropout off."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers
from torch import nn

VOCABULARY = 64
_SIZES = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 48}
_ENCODER = _SIZES | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_DECODER = _SIZES | {"vocab_size": VOCABULARY, "num_key_value_heads": 2, "pad_token_id": 0}


class Architecture(NamedTuple):
    build: Callable
    middle: Callable
    """Gives runs of a model's layers, each of which one `offload` takes."""
    batch: Callable
    prompt: Callable | None = None
    """The arguments of `generate`."""


def _tokens():
    ids = torch.randint(3, VOCABULARY, (2, 7))
    mask = torch.ones_like(ids)
    mask[0, :2] = 0
    return {"input_ids": ids, "attention_mask": mask}


def _text():
    tokens = _tokens()
    return tokens | {"labels": tokens["input_ids"].clone()}


def _images():
    return {"pixel_values": torch.randn(2, 3, 32, 32), "labels": torch.tensor([0, 1])}


def _sound():
    return {"input_features": torch.randn(2, 8, 20)}


def llama(**changes):
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_hidden_layers=4, **_DECODER | changes)
    )


def _gpt2():
    dropouts = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(
            vocab_size=VOCABULARY, n_layer=4, n_embd=32, n_head=4, **dropouts, **tokens
        )
    )


def _t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 3, "num_heads": 4}
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(
            vocab_size=VOCABULARY, dropout_rate=0.0, decoder_start_token_id=0, **sizes
        )
    )


def _mixtral():
    return transformers.MixtralForCausalLM(
        transformers.MixtralConfig(num_hidden_layers=4, num_local_experts=4, **_DECODER)
    )


def _bert():
    return transformers.BertForMaskedLM(
        transformers.BertConfig(vocab_size=VOCABULARY, num_hidden_layers=4, **_ENCODER)
    )


def _vit():
    return transformers.ViTForImageClassification(
        transformers.ViTConfig(num_hidden_layers=4, image_size=32, patch_size=8, **_ENCODER)
    )


def _whisper():
    sizes = {"layers": 3, "attention_heads": 4, "ffn_dim": 48}
    config = transformers.WhisperConfig(
        vocab_size=VOCABULARY,
        d_model=32,
        num_mel_bins=8,
        max_source_positions=10,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
        **{f"{side}_{name}": sizes[name] for side in ("encoder", "decoder") for name in sizes},
    )
    return transformers.WhisperForConditionalGeneration(config)


def _unet():
    import diffusers

    return diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(16, 32),
        layers_per_block=1,
        norm_num_groups=8,
        cross_attention_dim=12,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    )


def _noise():
    return {
        "sample": torch.randn(2, 4, 8, 8),
        "timestep": torch.tensor([3, 500]),
        "encoder_hidden_states": torch.randn(2, 5, 12),
    }


def _resnet18():
    return transformers.ResNetForImageClassification(
        transformers.ResNetConfig(
            layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512]
        )
    )


def _stacks(model):
    """A Transformer's lists of layers."""
    return [each for each in model.modules() if isinstance(each, nn.ModuleList) and len(each) > 2]


def _inner_layers(model):
    return [stack[1:3] for stack in _stacks(model)[:1]]


ARCHITECTURES = {
    "Llama": Architecture(llama, _inner_layers, _text, _tokens),
    "GPT-2": Architecture(_gpt2, _inner_layers, _text, _tokens),
    "T5": Architecture(
        _t5, lambda model: [model.encoder.block[:2], model.decoder.block[1:]], _text, _tokens
    ),
    "Mixtral": Architecture(_mixtral, _inner_layers, _text, _tokens),
    "BERT": Architecture(_bert, _inner_layers, _text),
    "ViT": Architecture(_vit, _inner_layers, _images),
    "Whisper": Architecture(
        _whisper,
        lambda model: [model.model.encoder.layers[1:], model.model.decoder.layers[:2]],
        lambda: _sound() | {"labels": _tokens()["input_ids"]},
        _sound,
    ),
    "UNet": Architecture(
        _unet, lambda model: [[*model.down_blocks, model.mid_block, model.up_blocks[0]]], _noise
    ),
    "ResNet-18": Architecture(_resnet18, lambda model: [model.resnet.encoder.stages[1:]], _images),
}


def loss_of(output):
    return output.loss if hasattr(output, "loss") else output.sample.square().mean()


def everything(architecture, model):
    """What a model predicts, generates and learns."""
    torch.manual_seed(1)
    with torch.no_grad():
        output = model.eval()(**architecture.batch())
    found = {"output": output.get("logits", output.get("sample"))}
    if architecture.prompt is not None:
        prompt = architecture.prompt() | {"max_new_tokens": 5}
        found["greedy"] = model.generate(**prompt)
        found["beams"] = model.generate(**prompt, num_beams=3)
        found["sampled"] = model.generate(**prompt, do_sample=True)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-3)
    for step in range(2):
        found[f"loss {step}"] = loss = loss_of(model(**architecture.batch()))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return found
