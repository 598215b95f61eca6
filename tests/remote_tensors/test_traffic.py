"""Ordinary code moves no large tensor unseen, and a token takes one round trip."""

import copy

import pytest
import safetensors.torch
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from gradwire._remote_tensors import batches
from support.compare import assert_bit_equal, gradients_of
from support.workers import discarding

PROMPT = torch.tensor([[3, 1, 4, 1, 5]])


def language_model(kind="llama", **options):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "vocab_size": 50}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes | heads | options))


def generate(model, count, **options):
    options |= {"min_new_tokens": count, "max_new_tokens": count, "output_logits": True}
    output = model.eval().generate(PROMPT, return_dict_in_generate=True, **options)
    return [each.cpu() for each in output.logits]


@pytest.mark.parametrize(
    ("kind", "cache"), [("llama", "dynamic"), ("mixtral", "dynamic"), ("llama", "static")]
)
def test_a_token_takes_one_round_trip(worker, kind, cache):
    model = language_model(kind)
    expected = generate(model, 6, cache_implementation=cache)
    with discarding(worker.offload((model := copy.deepcopy(model)).model.layers)) as session:
        before = session.round_trips
        assert_bit_equal(generate(model, 6, cache_implementation=cache), expected)
        assert session.round_trips - before == 6


@pytest.mark.parametrize("most_kept", [batches._MOST_KEPT_BYTES, 5000])
def test_a_token_s_ops_are_sent_once(worker, monkeypatch, most_kept):
    monkeypatch.setattr(batches, "_MOST_KEPT_BYTES", most_kept)
    model = language_model(num_hidden_layers=32)
    expected = generate(model, 12)
    with discarding(worker.offload(model.model.layers)) as session:
        sent = [session.sent_bytes]
        for count in (2, 2, 12):
            assert_bit_equal(generate(model, count), expected[:count])
            sent.append(session.sent_bytes)
    per_token = (sent[3] - 2 * sent[2] + sent[1]) / 10
    assert (per_token < 4000) == (most_kept > 5000)


def test_a_padding_mask_is_uploaded_once_as_booleans(worker):
    model = language_model(hidden_size=8, num_attention_heads=2)
    twin, tokens = copy.deepcopy(model), torch.randint(1, 50, (2, 384))
    mask = torch.arange(384) < torch.tensor([[380], [384]])
    with worker.offload(model.model.layers) as session:
        before = session.sent_bytes
        for each in (model, twin):
            each(tokens, attention_mask=mask, labels=tokens, use_cache=False).loss.backward()
        assert session.sent_bytes - before < 1.6 * 2 * 384 * 384
    assert_bit_equal(gradients_of(model), gradients_of(twin))


@pytest.mark.parametrize("foreach", [None, False])
def test_clipping_leaves_each_gradient_where_it_is(worker, foreach):
    model = nn.Sequential(nn.Embedding(4000, 64), nn.Linear(64, 1000))
    with discarding(worker.offload(model[1])) as session:
        model(PROMPT).sum().backward()
        before = session.sent_bytes + session.received_bytes
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=foreach).item()
        assert session.sent_bytes + session.received_bytes - before < 20_000


@torch.no_grad()
def test_a_product_into_a_local_buffer_does_not_fetch_the_weight(worker):
    head, x, buffer = nn.Linear(64, 8000), torch.randn(2, 64), torch.empty(2, 8000)
    expected = x @ head.weight.t()
    with discarding(worker.offload(head)) as session:
        assert_bit_equal(torch.mm(x, head.weight.t(), out=buffer), expected)
        assert session.received_bytes < 2 * buffer.nbytes


def test_logits_that_nobody_reads_are_not_fetched(worker):
    model, tokens = language_model(vocab_size=8000), torch.randint(50, (1, 64))
    expected = model(tokens, labels=tokens).loss.item()
    with discarding(worker.offload(model)) as session:
        assert model(tokens, labels=tokens).loss.item() == expected
        assert session.received_bytes < 20_000


@torch.no_grad()
def test_a_buffer_that_has_a_view_stays_local(worker):
    layer, buffer = nn.Linear(2, 2), torch.zeros(4, 2)
    view, expected = buffer[1:3], layer.weight.clone()
    with discarding(worker.offload(layer)):
        buffer.index_copy_(0, torch.tensor([1, 2]), layer.weight * 1)
    assert_bit_equal([view, buffer[1:3]], [expected, expected])


@torch.no_grad()
def test_a_buffer_that_has_values_stays_local(worker):
    layer, buffer = nn.Linear(2, 2), torch.ones(4, 2)
    expected = buffer.index_copy(0, torch.tensor([1, 2]), layer.weight)
    with discarding(worker.offload(layer)):
        buffer.index_copy_(0, torch.tensor([1, 2]), layer.weight * 1)
    assert_bit_equal(buffer, expected)


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_a_state_dict_s_small_entries_are_fetched_together(worker, tmp_path, save):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(20)))
    expected = copy.deepcopy(model.state_dict())
    with discarding(worker.offload(model)) as session:
        before = session.round_trips
        save(model.state_dict(), tmp_path / "weights")
        assert session.round_trips - before == 1
    load = torch.load if save is torch.save else safetensors.torch.load_file
    assert_bit_equal(
        dict(sorted(load(tmp_path / "weights").items())), dict(sorted(expected.items()))
    )
