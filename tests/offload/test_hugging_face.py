"""What people do with a Hugging Face model gives the same with its layers on a worker."""

import copy
import json

import peft
import pytest
import safetensors.torch
import torch
import torchao.quantization
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

import gradwire as gw
from support.architectures import ARCHITECTURES, VOCABULARY, llama
from support.compare import assert_bit_equal, gradients_of
from support.workers import WorkerProcess, assert_same_as_at_home, discarding, is_far

IDS = torch.arange(3, 15).view(2, 6)


def middle(model):
    return next(x for name, x in model.named_modules() if name.endswith("layers"))[1:3]


def with_lora(model, **options):
    torch.manual_seed(2)
    settings = {"target_modules": "all-linear", "init_lora_weights": False, "r": 2} | options
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings))


def gradients(model):
    model.train()(input_ids=IDS, labels=IDS, use_cache=False).loss.backward()
    return gradients_of(model)


def checkpointed(model, reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return gradients(model)


def autocast(model):
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(IDS, labels=IDS).loss
    loss.backward()
    return gradients_of(model)


def insides(model):
    model.set_attn_implementation("eager")
    output = model(IDS, output_hidden_states=True, output_attentions=True)
    sum(each.square().sum() for each in output.hidden_states).backward()
    return output.hidden_states, output.attentions, gradients_of(model)


def conversation(model):
    """A second turn goes on from the first one's cache, and from a copy of it."""
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    first = model.generate(IDS, **options)
    text, copied = torch.cat([first.sequences, IDS], 1), copy.deepcopy(first.past_key_values)
    caches = first.past_key_values, copied
    return [model.generate(text, past_key_values=cache, **options).logits for cache in caches]


def in_inference_mode(model):
    with torch.inference_mode():
        return conversation(model), model.generate(IDS, max_new_tokens=3, num_beams=2)


def hooked(model):
    seen, layer = [], middle(model)[0]
    layer.mlp.register_forward_hook(lambda module, args, output: output * 2)
    layer.self_attn.o_proj.register_forward_pre_hook(lambda _, args: seen.append(args[0].tolist()))
    layer.mlp.register_full_backward_hook(lambda _, inputs, outputs: seen.append(inputs[0].cpu()))
    layer.mlp.up_proj.weight.register_hook(lambda gradient: gradient.clamp(-1e-4, 1e-4))
    return gradients(model), seen


def gradient_penalty(model):
    model.set_attn_implementation("eager")
    embedded = model.get_input_embeddings()(IDS)
    loss = model(inputs_embeds=embedded, labels=IDS).loss
    (gradient,) = torch.autograd.grad(loss, embedded, create_graph=True)
    gradient.square().sum().backward()
    return gradients_of(model)


PROGRAMS = {
    "activation checkpoints": lambda model: checkpointed(model, False),
    "reentrant activation checkpoints": lambda model: checkpointed(model, True),
    "autocast": autocast,
    "a cast to bfloat16": lambda model: gradients(model.to(torch.bfloat16)),
    "hidden states and attentions": insides,
    "a conversation": conversation,
    "inference mode": in_inference_mode,
    "a static cache": lambda x: x.generate(IDS, max_new_tokens=3, cache_implementation="static"),
    "prompt lookup": lambda x: x.generate(
        IDS[:1] % 3, max_new_tokens=6, prompt_lookup_num_tokens=2
    ),
    "hooks": hooked,
    "a gradient penalty": gradient_penalty,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_same_as_at_home(worker, name):
    assert_same_as_at_home(worker, llama(), middle, PROGRAMS[name])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_token_costs_one_round_trip_and_no_more_bytes_later(worker, mode):
    model, costs = llama(), []
    with discarding(worker.offload(middle(model))) as far, mode():
        for length in (3, 600):
            cache = model(torch.ones(1, length, dtype=torch.int64)).past_key_values
            model(IDS[:1, :1], past_key_values=cache)
            before = far.round_trips, far.sent_bytes + far.received_bytes
            model(IDS[:1, :1], past_key_values=cache)
            assert far.round_trips == before[0] + 1
            costs.append(far.sent_bytes + far.received_bytes - before[1])
        assert [is_far(each.keys) for each in cache.layers] == [False, True, True, False]
    assert costs[1] < costs[0] + 200 < 8000


def test_gradients_stay_where_their_weights_are(worker):
    model = llama()
    with discarding(worker.offload(middle(model))) as far:
        before = far.round_trips
        gradients(model)
        assert far.round_trips - before <= 3
        assert all(is_far(each) == is_far(each.grad) for each in model.parameters())


def adapter_run(model):
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer, found = torch.optim.AdamW(trained, lr=0.01), []
    for _ in range(2):
        found.append(gradients(model))
        optimizer.step()
        optimizer.zero_grad()
    with model.disable_adapter():
        found.append(model(input_ids=IDS).logits)
    return found, model.eval().generate(input_ids=IDS, max_new_tokens=3)


@pytest.mark.parametrize(
    "options", [{}, {"use_dora": True}, {"modules_to_save": ["down_proj"]}], ids=str
)
@pytest.mark.parametrize("order", ["before", "after"])
def test_peft(worker, order, options):
    model = llama()
    twin = with_lora(copy.deepcopy(model), **options | {"target_modules": ["q_proj", "up_proj"]})
    layers = middle(model)
    add = lambda: with_lora(model, **options | {"target_modules": ["q_proj", "up_proj"]})  # noqa: E731
    adapted = add() if order == "before" else None
    with discarding(worker.offload(layers)):
        adapted = adapted or add()
        assert_bit_equal(adapter_run(adapted), adapter_run(twin))
        assert all(map(is_far, layers.parameters()))
        assert_bit_equal(
            adapted.merge_and_unload().state_dict(), twin.merge_and_unload().state_dict()
        )


def test_saving_an_adapter_does_not_fetch_the_base(worker, tmp_path):
    model = llama(hidden_size=128, intermediate_size=256)
    twin, base_bytes = (
        with_lora(copy.deepcopy(model)),
        sum(x.nbytes for x in middle(model).parameters()),
    )
    with discarding(worker.offload(middle(model))) as far:
        adapted = with_lora(model)
        adapter_run(adapted), adapter_run(twin)
        before = far.received_bytes
        adapted.save_pretrained(tmp_path / "far")
        assert far.received_bytes - before < base_bytes / 10
        twin.save_pretrained(tmp_path / "home")
        assert_same_files(tmp_path)
        adapted.load_adapter(tmp_path / "far", "again")
        adapted.set_adapter("again")
        assert_bit_equal(adapted(input_ids=IDS).logits, twin(input_ids=IDS).logits)


def assert_same_files(folder):
    names = [
        sorted(x.name for x in (folder / side).glob("*.safetensors")) for side in ("far", "home")
    ]
    assert names[0] == names[1] != []
    for name in names[0]:
        far, home = (safetensors.torch.load_file(folder / side / name) for side in ("far", "home"))
        assert_bit_equal(far, home)


@pytest.mark.parametrize(
    ("name", "layers_of"),
    [
        ("Llama", middle),
        ("Mixtral", middle),
        ("T5", lambda model: model),
        ("T5", lambda model: model.decoder),
        ("GPT-2", lambda model: model.lm_head),
        ("UNet", lambda model: model.mid_block),
    ],
)
def test_save_pretrained_writes_the_same_tensors(worker, tmp_path, name, layers_of):
    model = ARCHITECTURES[name].build()
    model.save_pretrained(tmp_path / "home")
    with discarding(worker.offload(layers_of(model))):
        model.save_pretrained(tmp_path / "far")
    assert_same_files(tmp_path)


@pytest.mark.parametrize("layers_of", [lambda x: x.lm_head, lambda x: x.model.embed_tokens])
def test_a_weight_that_is_tied_to_one_at_home(worker, layers_of):
    model = llama(tie_word_embeddings=True)
    assert_same_as_at_home(worker, model, layers_of, gradients)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_runs_of_layers_on_two_workers(worker):
    model = llama()
    twin, layers = copy.deepcopy(model), model.model.layers
    with WorkerProcess() as other, worker.offload(layers[:2]), other.offload(layers[2:]):
        for each in (model, twin):
            gradients(each)
            torch.nn.utils.clip_grad_norm_(each.parameters(), 0.01)
            torch.optim.AdamW(each.parameters(), fused=True).step()
        assert_bit_equal(conversation(model), conversation(twin))
    assert_bit_equal(model.state_dict(), twin.state_dict())


def run_trainer(model, folder, resume=None, **settings):
    texts = torch.randint(VOCABULARY, (16, 6), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": text, "labels": text} for text in texts]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=4,
        save_steps=2,
        per_device_train_batch_size=2,
        disable_tqdm=True,
        **settings,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data[:4])
    trainer.train(resume)
    history = json.dumps([each.get("grad_norm") for each in trainer.state.log_history[2:]])
    return trainer.evaluate()["eval_loss"], history


@pytest.mark.parametrize(
    ("adapt", "settings"),
    [
        (lambda model: model, {}),
        (
            with_lora,
            {"gradient_accumulation_steps": 2, "gradient_checkpointing": True, "bf16": True},
        ),
    ],
    ids=["defaults", "LoRA, accumulation, checkpointing and bfloat16"],
)
def test_trainer_and_its_resume(worker, tmp_path, adapt, settings):
    start, settings = llama(), settings | {"use_cpu": True, "logging_steps": 1}
    twin = adapt(copy.deepcopy(start))
    expected = run_trainer(twin, tmp_path / "home", **settings)
    for resume in (None, str(tmp_path / "far" / "checkpoint-2")):
        model = copy.deepcopy(start)
        with discarding(worker.offload(middle(model))):
            model = adapt(model)
            assert run_trainer(model, tmp_path / "far", resume, **settings) == expected
            assert_bit_equal(model.state_dict(), twin.state_dict())


@pytest.mark.pretrained
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_pretrained_chat_model(dtype):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = AutoTokenizer.from_pretrained(name).apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt"
    )

    def run(model):
        tokens = model.generate(**prompt, max_new_tokens=12, do_sample=False)
        adapted = with_lora(model).train()
        adapted(input_ids=tokens, labels=tokens).loss.backward()
        return tokens, gradients_of(adapted)

    model, twin = (AutoModelForCausalLM.from_pretrained(name, dtype=dtype) for _ in range(2))
    with gw.offload(model.model.layers[2:28]):
        assert_bit_equal(run(model), run(twin))


def test_adapters_that_are_made_of_the_weights(worker):
    """PEFT assigns what it has computed on the worker to the `.data` of parameters at home."""

    def program(model):
        adapted = with_lora(model, init_lora_weights="pissa")
        adapted.add_weighted_adapter(["default"], [0.5], "weaker", combination_type="svd")
        return adapter_run(adapted)

    assert_same_as_at_home(worker, llama(), middle, program)


def int8(model):
    torchao.quantization.quantize_(model, torchao.quantization.Int8WeightOnlyConfig())


def nf4(model):
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            quantized = torchao.quantization.to_nf4(layer.weight.detach(), 16, 8)
            layer.weight = torch.nn.Parameter(quantized, requires_grad=False)


def qlora(model):
    """PEFT's own adapters for torchao are only for models that transformers has quantized."""
    model.requires_grad_(False)
    torch.manual_seed(2)
    for layer in middle(model):
        layer.mlp.adapter = adapter = torch.nn.Linear(32, 32)
        layer.mlp.register_forward_hook(lambda _, x, output, add=adapter: output + add(x[0]))
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=0.01)
    for _ in range(2):
        gradients(model)
        optimizer.step()
    return model.generate(IDS, max_new_tokens=2), [x.mlp.adapter.weight for x in middle(model)]


@pytest.mark.parametrize("quantize", [int8, nf4])
def test_quantized_weights_move_by_their_inner_tensors(worker, quantize):
    model = llama(intermediate_size=512)
    twin = copy.deepcopy(model)
    quantize(model), quantize(twin)
    weight = middle(model)[0].mlp.up_proj.weight
    inner = [getattr(weight, name) for name in weight.__tensor_flatten__()[0]]
    with worker.offload(middle(model)) as far:
        assert all(map(is_far, inner))
        found = qlora(model)
        assert far.round_trips < 25
        assert far.received_bytes < weight.numel() * 2
    assert not any(map(is_far, inner))
    assert_bit_equal(found, qlora(twin))
