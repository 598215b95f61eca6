"""A random training loop gives a split model the whole one's bits, or raises a gradwire error.

A seed makes a `Program`. A `Run` carries it out, on the whole model and then on the split one.
"""

import collections
import contextlib
import copy
import dataclasses
import io
import math
import random

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

import gradwire as gw
from support.links import serving, weights_of

pytestmark = [
    pytest.mark.filterwarnings("ignore:the learning rate of a Remote's parameters"),
    pytest.mark.filterwarnings("ignore:.*`lr_scheduler.step\\(\\)`"),
]

WIDTH = 4

# For each optimizer, the settings that a program may choose from.
DECAY = {"weight_decay": 0.1}
OPTIMIZERS = {
    "Adadelta": [{}, DECAY],
    "Adafactor": [{}, DECAY],
    "Adagrad": [{}, DECAY, {"lr_decay": 0.1, "initial_accumulator_value": 0.1}],
    "Adam": [{}, DECAY, {"amsgrad": True}, {"maximize": True}],
    "Adamax": [{}, DECAY],
    "AdamW": [{}, {"amsgrad": True}],
    "ASGD": [{}, DECAY, {"t0": 2}],
    "LBFGS": [{"max_iter": 1}, {"max_iter": 3}, {"max_iter": 2, "line_search_fn": "strong_wolfe"}],
    "Muon": [{}, {"nesterov": False}],
    "NAdam": [{}, {**DECAY, "decoupled_weight_decay": True}],
    "RAdam": [{}, DECAY],
    "RMSprop": [{}, {"centered": True, "momentum": 0.9}],
    "Rprop": [{}],
    "SGD": [DECAY, {"momentum": 0.9, "dampening": 0.1}, {"momentum": 0.9, "nesterov": True}],
    "SparseAdam": [{}],
}
FUSED = ("Adagrad", "Adam", "AdamW", "SGD")
ONLY_PLAIN = ("LBFGS", "Muon", "SparseAdam")

SCHEDULERS = {
    "constant": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda _: 1.0),
    "warm-up": lambda optimizer: lr_scheduler.LinearLR(optimizer, 0.2, total_iters=3),
    "stairs": lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 5),
    "cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.05, 40, cycle_momentum=False),
}

PARTS = ("0", "1.0", "1.1")
LAYERS = ("", "1", *PARTS, *(f"{part}.{name}" for part in PARTS for name in ("linear", "norm")))


class Part(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.table = nn.Embedding(8, WIDTH, sparse=sparse)
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.norm = nn.BatchNorm1d(WIDTH)
        self.sometimes = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        x = self.norm(self.linear(x + self.table(torch.arange(len(x))))).tanh()
        return self.sometimes(x) if len(x) % 2 else x


@dataclasses.dataclass
class Program:
    # Whose optimizer trains each served tier: "client" or "server".
    owners: tuple
    optimizer: str
    settings: dict
    scheduler: str
    scales_loss: bool
    starts_in_eval: bool
    # The names of `Run`'s methods, with their arguments.
    actions: list = dataclasses.field(default_factory=list)


def make_program(seed):
    draw = random.Random(seed)
    name = draw.choice([*OPTIMIZERS, *FUSED])
    settings = dict(draw.choice(OPTIMIZERS[name]))
    if name not in ONLY_PLAIN:
        settings |= draw.choice([{}, {"foreach": True}, *[{"fused": True}] * (name in FUSED)])
    owners = [("client",), ("server",), ("client", "client"), ("server", "server")]
    program = Program(
        owners=draw.choice([*owners, *owners, ("client", "server"), ("server", "client")]),
        optimizer=name,
        settings=settings,
        scheduler=draw.choice(list(SCHEDULERS)),
        scales_loss=name != "LBFGS" and draw.random() < 0.35,
        starts_in_eval=draw.random() < 0.2,
    )
    if settings.get("fused") and "momentum" in settings:
        # Fused SGD makes its buffers in its first step, and leaves them unset if that overflows.
        program.actions += [("backward", 3, False), ("step", None), ("zero_grad", "model", True)]
    for _ in range(draw.randint(3, 6)):
        for action in one_step(draw, program):
            program.actions.append(action)
            while draw.random() < 0.3:
                program.actions.append(interruption(draw))
        if draw.random() < 0.3:
            program.actions.append(draw.choice(between_steps(draw)))
    return program


def one_step(draw, program):
    clips = [None, ("norm", draw.choice([1, 2, 2, math.inf])), ("value", 0.05)]
    clip = None if program.optimizer == "SparseAdam" else draw.choice(clips)
    overflows = program.scales_loss and draw.random() < 0.3
    if program.optimizer == "LBFGS" or (not program.scales_loss and draw.random() < 0.2):
        yield "step_with_closure", draw.randint(2, 5), clip
    else:
        for _ in range(draw.choice([0, 0, 1, 2])):
            yield "backward", draw.randint(2, 5), False
        yield "backward", draw.randint(2, 5), overflows
        if draw.random() < 0.85:
            yield "step", clip
    if overflows or draw.random() < 0.8:
        yield "zero_grad", draw.choice(["model", "optimizer"]), draw.random() < 0.5


def interruption(draw):
    return draw.choice(
        [
            ("set_mode", draw.choice(LAYERS), draw.random() < 0.5),
            ("set_mode", "", draw.random() < 0.7),
            ("set_requires_grad", draw.choice(LAYERS[1:]), draw.random() < 0.3),
            ("set_requires_grad", "", True),
            ("predict", draw.choice(["no_grad", "inference_mode", "enable_grad"])),
            ("differentiate", draw.choice(["", *PARTS])),
            ("zero_grad", draw.choice(LAYERS[1:]), draw.random() < 0.5),
            ("round_trip", draw.choice(["state_dict", "deepcopy", "torch.save", "checkpoint"])),
        ]
    )


def between_steps(draw):
    way = draw.choice(["deepcopy", "torch.save", "checkpoint"])
    return [("save", way), ("save", way), ("roll_back",), ("roll_back",), ("restart", way)]


def norm_of(gradient):
    """The same op on both models: a sparse gradient that stays on its server looks dense here, and
    a dense copy sums in another order. Before 2.14, torch has no norm of a sparse tensor."""
    if gradient.is_sparse and torch.__version__ < "2.14":
        gradient = gradient.to_dense()
    return torch.linalg.vector_norm(gradient)


class Run:
    def __init__(self, program, is_split):
        self.program, self.is_split = program, is_split
        self.inputs = torch.Generator().manual_seed(0)
        self.stack = contextlib.ExitStack()
        self.saved, self.starts = None, 0
        # Every value that the training code has read, as bytes, with the action that read it.
        self.seen = []

    def to_the_end(self):
        with self.stack:
            self.start()
            for position, (name, *arguments) in enumerate(self.program.actions):
                self.position = position
                getattr(self, name)(*arguments)
        return self.seen, [weights_of(part) for part in self.parts]

    def start(self, kept=None):
        """Makes everything anew. `kept` has what servers with their own optimizers have saved."""
        torch.manual_seed(self.starts)
        self.starts += 1
        sparse, mode = self.program.optimizer == "SparseAdam", not self.program.starts_in_eval
        self.parts = front, middle, back = [Part(sparse).train(mode) for _ in PARTS]
        self.servers_own = []
        if self.is_split and len(self.program.owners) == 2:
            back = self.serve(back, self.program.owners[1], kept)
        rest = nn.Sequential(middle, back)
        rest.training = mode
        if self.is_split:
            rest = self.serve(rest, self.program.owners[0], kept)
        self.model = nn.Sequential(front, rest)
        self.optimizer, self.scheduler = self.make_optimizer(self.model)
        self.scaler = torch.amp.GradScaler(
            "cpu", init_scale=1000.0, growth_interval=2, enabled=self.program.scales_loss
        )

    def serve(self, module, owner, kept):
        options = {"trainable": True}
        if owner == "server":
            optimizer, scheduler = objects = self.make_optimizer(module)
            optimizer.register_step_post_hook(lambda *_: scheduler.step())
            self.servers_own.append((module, *objects))
            if kept:
                for each, state in zip(self.servers_own[-1], kept.pop(0), strict=True):
                    each.load_state_dict(state)
            options = {"optimizer": optimizer}
        address = self.stack.enter_context(serving(module, **options))
        return self.stack.enter_context(gw.Remote(address))

    def trained(self, module):
        name, named = self.program.optimizer, list(module.named_parameters())
        if name == "SparseAdam":
            return [each for path, each in named if "table" in path]
        return [each for _, each in named if name != "Muon" or each.dim() == 2]

    def make_optimizer(self, module):
        kind = getattr(optim, self.program.optimizer)
        optimizer = kind(self.trained(module), lr=0.02, **self.program.settings)
        return optimizer, SCHEDULERS[self.program.scheduler](optimizer)

    def see(self, *values):
        found = [None if each is None else each.detach().numpy().tobytes() for each in values]
        self.seen.append((self.position, self.program.actions[self.position], found))

    def batch(self, rows):
        return torch.randn(rows, WIDTH, generator=self.inputs).requires_grad_()

    def loss(self, x):
        loss = (self.model(x) - x.detach().flip(1)).square().mean()
        self.see(loss)
        return loss

    def clip(self, kind, amount):
        parameters = [each for each in self.trained(self.model) if each.grad is not None]
        if kind == "norm":
            self.see(nn.utils.clip_grad_norm_(parameters, 0.1, amount))
        elif parameters:
            nn.utils.clip_grad_value_(parameters, amount)

    # The actions.

    def backward(self, rows, overflows):
        loss = self.loss(self.batch(rows))
        self.scaler.scale(loss * 1e38 if overflows else loss).backward()

    def step(self, clip):
        if self.program.scales_loss and all(x.grad is None for x in self.trained(self.model)):
            return
        scale = self.scaler.get_scale()
        if clip:
            self.scaler.unscale_(self.optimizer)
            self.clip(*clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.see(torch.tensor(self.scaler.get_scale()))
        if self.scaler.get_scale() >= scale:
            self.scheduler.step()

    def step_with_closure(self, rows, clip):
        x = self.batch(rows)

        def closure():
            self.optimizer.zero_grad()
            loss = self.loss(x)
            loss.backward()
            if clip:
                self.clip(*clip)
            return loss

        self.see(self.optimizer.step(closure))
        self.scheduler.step()

    def zero_grad(self, owner, set_to_none):
        owners = {"model": self.model, "optimizer": self.optimizer}
        (owners[owner] if owner in owners else self.model.get_submodule(owner)).zero_grad(
            set_to_none
        )

    def set_mode(self, layer, mode):
        self.model.get_submodule(layer).train(mode)
        self.see(torch.tensor([self.model.get_submodule(each).training for each in LAYERS[1:]]))

    def set_requires_grad(self, layer, flag):
        self.model.get_submodule(layer).requires_grad_(flag)

    def predict(self, context):
        x = self.batch(3)
        with getattr(torch, context)():
            self.see(self.model(x))

    def differentiate(self, layer):
        x = self.batch(3)
        wanted = [x for x in self.trained(self.model.get_submodule(layer)) if x.requires_grad]
        own, *others = torch.autograd.grad(self.loss(x), [x, *wanted], allow_unused=True)
        self.see(own, *map(norm_of, others))

    def snapshot(self, way):
        """Returns a function that loads it."""
        file = io.BytesIO()

        def state():
            return {"scheduler": self.scheduler, "scaler": self.scaler}

        def objects():
            return [self.model, self.optimizer, *state().values()]

        if way == "checkpoint":
            gw.save_checkpoint(file, self.model, self.optimizer, state=state())
            return lambda: gw.load_checkpoint(
                io.BytesIO(file.getvalue()), self.model, self.optimizer, state=state()
            )
        saved = [each.state_dict() for each in objects()]
        if way == "torch.save":
            torch.save(saved, file)
        elif way == "deepcopy":
            saved = copy.deepcopy(saved)

        def load():
            states = copy.deepcopy(saved) if way == "deepcopy" else saved
            states = torch.load(io.BytesIO(file.getvalue())) if way == "torch.save" else states
            for each, values in zip(objects(), states, strict=True):
                each.load_state_dict(values)

        return load

    def round_trip(self, way):
        self.snapshot(way)()

    def save(self, way):
        self.saved = self.snapshot(way)

    def roll_back(self):
        if self.saved is not None:
            self.saved()

    def restart(self, way):
        load = self.snapshot(way)
        kept = [copy.deepcopy([each.state_dict() for each in own]) for own in self.servers_own]
        self.stack.close()
        self.start(kept)
        load()


def outcome_of(program):
    expected_values, expected_weights = Run(program, is_split=False).to_the_end()
    try:
        values, weights = Run(program, is_split=True).to_the_end()
    except gw.Error as error:
        return f"{type(error).__name__}: {error}"
    assert values == expected_values
    assert weights == expected_weights
    return "equal"


def check_seeds(seeds):
    outcomes = collections.Counter()
    for seed in seeds:
        program = make_program(seed)
        try:
            outcomes[outcome_of(program)] += 1
        except Exception as error:
            error.add_note(f"Seed {seed}: {program}")
            raise
    assert outcomes["equal"] >= 0.7 * len(seeds), outcomes


@pytest.mark.parametrize("first", range(0, 120, 30))
def test_random_loops_end_as_in_one_process(first):
    check_seeds(range(first, first + 30))


@pytest.mark.slow
@pytest.mark.parametrize("first", range(1000, 2500, 100))
def test_many_more_random_loops_end_as_in_one_process(first):
    check_seeds(range(first, first + 100))
