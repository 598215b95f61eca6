"""`weights=` and `offload_pretrained`: the worker reads the weights, and only where it may."""

import functools
import hashlib
import http.server
import json
import os
import threading
import time

import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig
from transformers import AutoModelForCausalLM

import gradwire as gw
from gradwire._offload import weights
from gradwire._offload.stored_weights import StoredWeight
from support.architectures import ARCHITECTURES, everything, llama
from support.compare import assert_bit_equal
from support.workers import (
    HUB_TOKEN,
    TOKEN,
    WorkerProcess,
    discarding,
    is_far,
    log_in_to_hub,
    small_network,
    train,
)

IDS = torch.arange(3, 15).view(2, 6)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("weights")


@pytest.fixture(scope="module")
def worker(folder):
    with WorkerProcess(weights=folder) as process:
        yield process


def pretrained(worker, cls, name, **options):
    return gw.offload_pretrained(cls, name, worker.address, token=TOKEN, **options)


def on_meta(build):
    with torch.device("meta"):
        return build()


def save_shards(state, path):
    path.mkdir()
    for index, name in enumerate(state):
        safetensors.torch.save_file({name: state[name]}, path / f"{index}.safetensors")


@pytest.mark.parametrize(
    ("name", "save"),
    [("a.safetensors", safetensors.torch.save_file), ("a.gw", gw.save), ("shards", save_shards)],
)
def test_modules_on_the_meta_device_train_from_a_source(worker, folder, name, save):
    save(small_network().state_dict(), folder / name)
    for _ in range(2):  # The first client's training changes neither the file nor the second's.
        model, twin = on_meta(small_network), small_network()
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        with worker.offload(model, weights=name):
            assert train(model, optimizer, 2) == pytest.approx(
                train(twin, torch.optim.Adam(twin.parameters(), lr=0.1), 2), rel=1e-4
            )
        torch.testing.assert_close(model[7].state_dict(), twin[7].state_dict())


@pytest.mark.parametrize("save", [gw.save, safetensors.torch.save_file])
@pytest.mark.parametrize("kept_share", [0, 1])
def test_overwriting_the_file_changes_no_weight(worker, folder, save, kept_share):
    source, layer = nn.Linear(64, 64), nn.Linear(64, 64, device="meta")
    source.empty, layer.empty = nn.Parameter(torch.empty(0, 2)), nn.Parameter(torch.empty(0, 2))
    save(source.state_dict(), path := folder / f"overwritten-{save.__name__}-{kept_share}")
    with worker.offload(layer, weights=path):
        path.write_bytes(bytes(path.stat().st_size * kept_share))
    assert_bit_equal(layer.state_dict(), source.state_dict())


@pytest.mark.parametrize("save", [gw.save, safetensors.torch.save_file])
def test_a_file_that_changes_while_it_is_read_is_named(worker, folder, save, monkeypatch):
    def truncate_and_read(weight):
        path.write_bytes(b"")
        return read(weight)

    layer, read = nn.Linear(64, 64), StoredWeight.read
    save(nn.Linear(64, 64).state_dict(), path := folder / f"truncated-{save.__name__}")
    monkeypatch.setattr(StoredWeight, "read", truncate_and_read)
    with pytest.raises(gw.GraphError, match=f"{path.name} has changed"):
        worker.offload(layer, weights=path)
    assert not is_far(layer.weight)


def test_a_module_keeps_its_dtypes_layouts_and_ties(worker, folder):
    def build():
        return nn.Sequential(nn.Conv2d(3, 3, 2), nn.Conv2d(3, 3, 2), nn.Conv2d(3, 3, 2))

    source, model = build(), build().to(torch.float64, memory_format=torch.channels_last)
    source[1].bias, model[2].weight = source[0].bias, model[0].weight
    state = {name: x for name, x in source.state_dict().items() if name != "2.weight"}
    gw.save(state, folder / "tied.gw")
    with worker.offload(model, weights=folder / "tied.gw"), torch.no_grad():
        model[1].bias.zero_()
    assert model[2].weight is model[0].weight
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)
    assert_bit_equal(model[0].state_dict(), source[0].double().state_dict())


def test_what_does_not_fit_is_named_and_nothing_changes(worker, folder):
    gw.save(small_network().state_dict(), folder / "small.gw")
    gw.save(nn.ModuleList(nn.Linear(2, 2) for _ in range(3)).state_dict(), folder / "list.gw")
    llama().save_pretrained(folder / "rotary")
    nested = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2)))
    gw.save(nested.state_dict(), folder / "nested.gw")
    gw.save_checkpoint(folder / "run.gw", small_network())
    (folder / "damaged.safetensors").write_bytes(b"\xff" * 8 + b"{}")
    for model, source, words in [
        (small_network().append(nn.Linear(2, 2)), "small.gw", "no values for 8.weight, 8.bias"),
        (nn.Sequential(nn.Linear(4, 9)), "small.gw", r"0.weight has the shape \[8, 4\] in"),
        (nn.ModuleList([nn.Linear(2, 2)]), "list.gw", "it has 1.weight"),
        (on_meta(llama), "rotary", "no values for model.rotary_emb.inv_freq"),
        (nn.Sequential(nn.Linear(2, 2)), "nested.gw", "may be of a model that contains them"),
        (small_network(), "run.gw", "gradwire convert"),
        (small_network(), "damaged.safetensors", "damaged.safetensors cannot be read"),
        (small_network(), "absent", "no such file"),
        (small_network(), "hf://owner/name", "--hub"),
    ]:
        with pytest.raises(gw.GraphError, match=words):
            worker.offload(model, weights=source)
        assert not any(map(is_far, model.parameters()))


def test_a_weight_that_was_never_loaded_is_named(worker):
    with discarding(worker.offload(model := on_meta(llama))):
        model.load_state_dict(llama().state_dict())
        with pytest.raises(gw.GraphError, match=r"rotary_emb.inv_freq has no values"):
            model(IDS)


def test_nothing_outside_the_folder_is_read(worker, folder, tmp_path):
    safetensors.torch.save_file(nn.Linear(2, 2).state_dict(), outside := tmp_path / "x.safetensors")
    (folder / "link").symlink_to(outside)
    for name in ("linked", "indexed"):
        (folder / name).mkdir()
    (folder / "linked" / "model.safetensors").symlink_to(outside)
    index = f'{{"weight_map": {{"weight": "{outside}"}}}}'
    (folder / "indexed" / "model.safetensors.index.json").write_text(index)
    relative = os.path.relpath(outside, folder)
    for source in (outside, tmp_path / "absent", relative, "link", "linked", "indexed"):
        with pytest.raises(gw.GraphError, match="leads out of the folder"):
            worker.offload(nn.Linear(2, 2), weights=source)
    with pytest.raises(gw.GraphError, match="may not begin"):
        pretrained(worker, AutoModelForCausalLM, "linked", subfolder="../..")
    with WorkerProcess() as plain, pytest.raises(gw.GraphError, match="--weights FOLDER"):
        plain.offload(nn.Linear(2, 2), weights=outside)


@pytest.mark.parametrize("name", ["Mixtral", "T5", "Whisper", "ViT"])
def test_a_sharded_model_is_the_same_as_from_pretrained(worker, folder, name):
    architecture = ARCHITECTURES[name]
    cls = type(saved := architecture.build())
    saved.save_pretrained(folder / name, max_shard_size="20KB")
    assert len(list((folder / name).glob("*.safetensors"))) > 2
    model, far = pretrained(worker, cls, name)
    with discarding(far):
        assert far.received_bytes < 30_000
        assert all(map(is_far, model.parameters()))
        twin = cls.from_pretrained(folder / name)
        assert_bit_equal(everything(architecture, model), everything(architecture, twin))
        assert_bit_equal(model.state_dict(), twin.state_dict())


def tune(model, ids):
    tokens = model.generate(ids, max_new_tokens=8)
    torch.manual_seed(1)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", r=2)).train()
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=0.01)
    for _ in range(2):
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return tokens, peft.get_peft_model_state_dict(model, save_embedding_layers=False)


def test_the_options_and_the_generation_config_arrive(worker, folder):
    saved = llama(tie_word_embeddings=True)
    saved.generation_config.repetition_penalty = 3.0
    saved.save_pretrained(folder / "repository" / "inner", variant="best")
    options = {"subfolder": "inner", "variant": "best", "dtype": torch.bfloat16}
    options |= {"attn_implementation": "eager", "rms_norm_eps": 0.01}
    twin = AutoModelForCausalLM.from_pretrained(folder / "repository", **options)
    model, far = pretrained(worker, AutoModelForCausalLM, "repository", **options)
    with far:
        assert (model.name_or_path, model.generation_config.repetition_penalty) == ("repository", 3)
        assert is_far(model(IDS).logits.sum())
        assert_bit_equal(tune(model, IDS), tune(twin, IDS))
        assert all(map(is_far, model.parameters()))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert {type(each) for each in model.parameters()} == {nn.Parameter}
    assert_bit_equal(model.state_dict(), twin.state_dict())


def test_a_model_is_quantized_as_it_loads_and_trains_an_adapter(worker, folder):
    def options():
        return {"quantization_config": transformers.TorchAoConfig(Int8WeightOnlyConfig())}

    llama().save_pretrained(folder / "quantized")
    twin = AutoModelForCausalLM.from_pretrained(folder / "quantized", **options())
    model, far = pretrained(worker, AutoModelForCausalLM, "quantized", **options())
    with discarding(far):
        assert is_far(model.model.layers[0].mlp.up_proj.weight.qdata)
        assert_bit_equal(tune(model, IDS), tune(twin, IDS))


def test_what_from_pretrained_would_read_otherwise_is_refused(worker, folder):
    for name in ("unindexed", "incomplete", "adapted"):
        llama().save_pretrained(folder / name, max_shard_size="100KB")
    (folder / "unindexed" / "model.safetensors.index.json").unlink()
    (folder / "incomplete" / "model-00002-of-00002.safetensors").unlink()
    (folder / "adapted" / "adapter_config.json").write_text("{}")
    for name, options, words in [
        ("unindexed", {}, "no model.safetensors"),
        ("incomplete", {}, "no model-00002"),
        ("incomplete", {"variant": "fp16"}, "no model.fp16.safetensors"),
        ("adapted", {}, "PeftModel"),
        ("adapted", {"cache_dir": "elsewhere"}, "HF_HOME"),
    ]:
        with pytest.raises((gw.GraphError, ValueError), match=words):
            pretrained(worker, AutoModelForCausalLM, name, **options)


def test_an_older_model_generates_by_its_config(worker, folder):
    llama().save_pretrained(path := folder / "older")
    (path / "generation_config.json").unlink()
    config = json.loads((path / "config.json").read_text())
    (path / "config.json").write_text(json.dumps(config | {"repetition_penalty": 2.0}))
    model, far = pretrained(worker, AutoModelForCausalLM, "older")
    far.close(discard=True)
    assert model.generation_config.repetition_penalty == 2
    assert model.generation_config == AutoModelForCausalLM.from_pretrained(path).generation_config


def test_a_new_head_is_drawn_as_in_one_process(worker, folder):
    llama().save_pretrained(folder / "base")
    cls = transformers.AutoModelForSequenceClassification
    torch.manual_seed(1)
    twin = cls.from_pretrained(folder / "base", num_labels=5)
    torch.manual_seed(1)
    (model, info), far = pretrained(worker, cls, "base", num_labels=5, output_loading_info=True)
    with discarding(far):
        assert set(info["missing_keys"]) == {"score.weight"}
        assert_bit_equal(model.state_dict(), twin.state_dict())
    with pytest.raises(TypeError, match="weights="):
        pretrained(worker, nn.Linear, "base")


@pytest.mark.unsanitized
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("save", [gw.save, safetensors.torch.save_file])
def test_clients_share_what_they_load(worker, folder, save, dtype):
    def private_bytes():
        with open(f"/proc/{worker.process.pid}/status") as status:
            return next(int(x.split()[1]) << 10 for x in status if x.startswith("RssAnon"))

    def load():
        model = nn.Linear(4096, 2304, device="meta", dtype=dtype).requires_grad_(False)
        far = worker.offload(model, weights=path)
        assert far.sent_bytes < 10_000
        model(torch.ones(4096, dtype=dtype))
        return discarding(far)

    save(nn.Linear(4096, 2304).state_dict(), path := folder / f"{save.__name__}-{dtype}")
    with load():
        before = private_bytes()
        with load():
            assert private_bytes() - before < 4 << 20


class Hub(http.server.SimpleHTTPRequestHandler):
    """Serves `/OWNER/NAME/resolve/REVISION/FILE` from a folder, to one token only."""

    def translate_path(self, path):
        return os.path.join(self.directory, path.rpartition("/")[2])

    def send_head(self):
        if self.headers["Authorization"] != f"Bearer {HUB_TOKEN}":
            return self.send_error(401)
        return super().send_head()

    def end_headers(self):
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha256(self.path.rpartition("/")[2].encode()).hexdigest())
        if not os.path.exists(self.translate_path(self.path)):
            self.send_header("X-Error-Code", "EntryNotFound")
        super().end_headers()

    def copyfile(self, source, target):
        time.sleep(0.3 if source.name.endswith("safetensors") else 0)
        super().copyfile(source, target)

    def log_message(self, *_):
        pass


def test_the_worker_downloads_with_its_own_login(tmp_path, monkeypatch, capsys):
    (twin := llama()).save_pretrained(tmp_path / "hub", max_shard_size="100KB")
    monkeypatch.setattr(weights, "PROGRESS_DELAY_SECONDS", 0)
    handler = functools.partial(Hub, directory=tmp_path / "hub")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        set_up = functools.partial(
            log_in_to_hub, f"http://127.0.0.1:{hub.server_port}", tmp_path / "cache"
        )
        with WorkerProcess(set_up=set_up, hub=True) as worker:
            with pytest.raises(gw.GraphError, match=r"no model\.safetensors"):
                pretrained(worker, AutoModelForCausalLM, "owner/name", local_files_only=True)
            model, far = pretrained(worker, AutoModelForCausalLM, "owner/name")
            with (
                discarding(far),
                discarding(worker.offload(other := llama(), weights="hf://owner/name")),
            ):
                assert_bit_equal([model.state_dict(), other.state_dict()], [twin.state_dict()] * 2)
        hub.shutdown()
    assert "of-00002.safetensors to the worker" in capsys.readouterr().err


@pytest.mark.pretrained
@pytest.mark.parametrize("options", [{}, {"dtype": torch.float32}], ids=str)
def test_a_chat_model_from_the_hub(options):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ids = transformers.AutoTokenizer.from_pretrained(name)(
        "Paris is", return_tensors="pt"
    ).input_ids
    model, far = gw.offload_pretrained(AutoModelForCausalLM, name, **options)
    with discarding(far):
        assert far.sent_bytes + far.received_bytes < 1_000_000
        twin = AutoModelForCausalLM.from_pretrained(name, **options)
        assert_bit_equal(tune(model, ids), tune(twin, ids))
