"""Training code that knows nothing of gradwire trains a split model as it trains the whole one.

Each run saves halfway. A second run, against new servers with other weights, resumes from there.
"""

import functools

import accelerate
import lightning
import pytest
import torch
import transformers
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import gradwire as gw
from support.links import weights_of
from support.split_runs import (
    CLASSES,
    FEATURES,
    adamw_with_decaying_rate,
    split_model,
    whole_model,
)

pytestmark = pytest.mark.filterwarnings("ignore:the learning rate of a Remote's parameters")

STEPS, HALFWAY, ROWS = 6, 3, 8
# Small enough that every step is clipped.
MAX_NORM = 0.1

OURS = functools.partial(adamw_with_decaying_rate, steps=STEPS, lr=0.02, weight_decay=0.1)
TRAINERS_DEFAULT = functools.partial(OURS, lr=5e-5, weight_decay=0.0, fused=True)


def examples(batches):
    generator = torch.Generator().manual_seed(2)
    inputs = torch.randn(batches * ROWS, FEATURES, generator=generator)
    labels = torch.randint(CLASSES, (batches * ROWS,), generator=generator)
    return [{"inputs": x, "labels": y} for x, y in zip(inputs, labels, strict=True)]


def loader(batches):
    return DataLoader(examples(batches), batch_size=ROWS)


def loss_of(model, batch):
    return cross_entropy(model(batch["inputs"]), batch["labels"])


# Each of these trains to the end, and returns what it measured after the halfway point.


def plain_loop(save, load, model, folder, resume):
    optimizer, scheduler = OURS(model)
    if resume:
        load(folder / "halfway", model, optimizer, state={"scheduler": scheduler})
    norms = []
    for step, batch in list(enumerate(loader(STEPS), start=1))[scheduler.last_epoch :]:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM).item())
        optimizer.step()
        scheduler.step()
        if step == HALFWAY:
            save(folder / "halfway", model, optimizer, state={"scheduler": scheduler})
    return norms[-HALFWAY:]


def torch_save(file, *objects, state):
    torch.save([each.state_dict() for each in (*objects, *state.values())], file)


def torch_load(file, *objects, state):
    for each, saved in zip((*objects, *state.values()), torch.load(file), strict=True):
        each.load_state_dict(saved)


class WithLoss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, inputs, labels):
        logits = self.model(inputs)
        return {"loss": cross_entropy(logits, labels), "logits": logits}


def trainer(model, folder, resume, **settings):
    arguments = transformers.TrainingArguments(
        folder, max_steps=STEPS, save_steps=HALFWAY, use_cpu=True, disable_tqdm=True, **settings
    )
    run = transformers.Trainer(
        WithLoss(model), arguments, train_dataset=examples(4), eval_dataset=examples(2)
    )
    run.train(resume_from_checkpoint=str(folder / f"checkpoint-{HALFWAY}") if resume else None)
    return run.evaluate()["eval_loss"]


def accelerated(model, folder, resume):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, optimizer, scheduler, batches = accelerator.prepare(model, *OURS(model), loader(STEPS))
    norms = []
    if resume:
        accelerator.load_state(folder / "halfway")
    for epoch in range(resume, 2):
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, batch))
                if accelerator.sync_gradients:
                    norms.append(accelerator.clip_grad_norm_(model.parameters(), MAX_NORM).item())
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        if epoch == 0:
            accelerator.save_state(folder / "halfway")
    return norms[-HALFWAY:]


class Lit(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model, self.losses = model, []
        # Lightning must put this mode back after each validation.
        model.get_submodule("1.1.1").eval()

    def training_step(self, batch):
        return loss_of(self.model, batch)

    def validation_step(self, batch):
        self.losses.append(loss_of(self.model, batch).item())

    def configure_optimizers(self):
        optimizer, scheduler = OURS(self)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def lit(model, folder, resume):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1)
    run = lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        accumulate_grad_batches=2,
        gradient_clip_val=MAX_NORM,
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
    )
    module, saved = Lit(model), folder / f"step={HALFWAY}.ckpt"
    run.fit(module, loader(STEPS), loader(2), ckpt_path=saved if resume else None)
    # Unlike the validation inside `fit`, this one runs in inference mode.
    run.validate(module, loader(2), verbose=False)
    return module.losses[-4:]


# The training code, and what a server with its own optimizer needs to match it.
RUNS = {
    "save_checkpoint": (
        functools.partial(plain_loop, gw.save_checkpoint, gw.load_checkpoint),
        OURS,
    ),
    "torch.save": (functools.partial(plain_loop, torch_save, torch_load), OURS),
    "Trainer": (trainer, TRAINERS_DEFAULT),
    "Trainer-accumulating": (
        functools.partial(
            trainer,
            gradient_accumulation_steps=2,
            learning_rate=0.02,
            weight_decay=0.1,
            max_grad_norm=MAX_NORM,
            eval_strategy="steps",
            eval_steps=2,
        ),
        functools.partial(OURS, fused=True),
    ),
    "accelerate": (accelerated, OURS),
    "Lightning": (lit, OURS),
}


@pytest.fixture(autouse=True)
def _forget_accelerates_state():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


@pytest.mark.parametrize("owner", ["client", "server"])
@pytest.mark.parametrize("tiers", [2, 3])
@pytest.mark.parametrize("name", RUNS)
def test_a_run_and_its_resumption_end_as_in_one_process(name, tiers, owner, tmp_path):
    train, recipe = RUNS[name]
    recipe = recipe if owner == "server" else None
    (tmp_path / "whole").mkdir()
    whole = whole_model(seed=1)
    untrained = weights_of(whole)
    measured = train(whole, tmp_path / "whole", resume=False)
    expected = weights_of(whole)
    assert all(expected[key] != untrained[key] for key, _ in whole.named_parameters())

    with split_model(1, tiers, recipe, tmp_path) as (model, final_weights):
        assert train(model, tmp_path, resume=False) == measured
        assert final_weights() == expected

    with split_model(2, tiers, recipe, tmp_path, resume_at=HALFWAY) as (model, final_weights):
        assert train(model, tmp_path, resume=True) == measured
        assert final_weights() == expected


@pytest.mark.parametrize("name", RUNS)
def test_a_resumption_against_a_server_at_another_step_is_refused(name, tmp_path):
    train, recipe = RUNS[name]
    with split_model(1, 2, recipe, tmp_path) as (model, _):
        train(model, tmp_path, resume=False)
    # Trainer and accelerate load with strict=False, which is not their user's choice.
    report = pytest.raises(gw.GraphError, match=rf"had made \[{HALFWAY}\] steps")
    with split_model(2, 2, recipe, tmp_path, resume_at=HALFWAY + 1) as (model, _), report:
        train(model, tmp_path, resume=True)
