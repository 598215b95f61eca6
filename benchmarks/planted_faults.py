"""Tiny published models, harmless ways to run them differently, and faults to plant in them.

The tests of `diff` and its benchmark both use these. A trial follows from its seed alone.
"""

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

MODELS = "Llama", "BERT", "ViT", "ResNet", "LSTM", "Mixtral"


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(64, 16)
        self.lstm = nn.LSTM(16, 16, num_layers=2, batch_first=True)
        self.norm = nn.LayerNorm(16)
        self.head = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 64))

    def forward(self, input_ids: Tensor, labels: Tensor) -> dict[str, Tensor]:
        logits = self.head(self.norm(self.lstm(self.embedding(input_ids))[0]))
        return {"loss": functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())}


@cache
def _original(name: str) -> nn.Module:
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4}
    text = sizes | {"vocab_size": 64}
    causal = text | {"num_key_value_heads": 2}
    makers: dict[str, Callable[[], nn.Module]] = {
        "Llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**causal)),
        "BERT": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**text)),
        "ViT": lambda: transformers.ViTForImageClassification(
            transformers.ViTConfig(**sizes, image_size=16, patch_size=4, num_labels=8)
        ),
        "ResNet": lambda: transformers.ResNetForImageClassification(
            transformers.ResNetConfig(
                embedding_size=8,
                hidden_sizes=[8, 16],
                depths=[1, 1],
                layer_type="basic",
                num_labels=8,
            )
        ),
        "LSTM": Tagger,
        "Mixtral": lambda: transformers.MixtralForCausalLM(
            transformers.MixtralConfig(**causal, num_local_experts=4)
        ),
    }
    model = makers[name]()
    with torch.no_grad():
        # Fresh biases are zeros and fresh norms are ones, which would hide some faults.
        for weight in model.parameters():
            weight += 0.05 * torch.randn_like(weight)
    return model.train()


@dataclass
class Step:
    """One training step, and how it is run."""

    name: str
    seed: int
    model: nn.Module
    dtype: torch.dtype = torch.float32
    autocast: bool = False
    optimizer_options: dict[str, Any] = field(default_factory=dict)
    groups: dict[nn.Parameter, dict[str, Any] | None] = field(default_factory=dict)
    """The weights that get other options, or with None, no update."""
    kernels: AbstractContextManager[Any] = field(default_factory=nullcontext)

    def run(self, watching: Callable[[nn.Module], AbstractContextManager[Any]]) -> Any:
        """Returns what `watching(model)` yields."""
        torch.manual_seed(self.seed)
        if self.name in ("ViT", "ResNet"):
            images = torch.randn(4, 3, 16, 16).to(self.dtype)
            batch = {"pixel_values": images, "labels": torch.randint(8, (4,))}
        else:
            batch = dict.fromkeys(("input_ids", "labels"), torch.randint(1, 64, (2, 8)))
        usual = [weight for weight in self.model.parameters() if weight not in self.groups]
        groups = [{"params": [weight], **own} for weight, own in self.groups.items() if own]
        optimizer = torch.optim.AdamW([{"params": usual}, *groups], 1e-3, **self.optimizer_options)
        with self.kernels, watching(self.model) as watcher:
            with torch.autocast("cpu", enabled=self.autocast):
                loss = self.model(**batch)["loss"]
            loss.backward()
            optimizer.step()
        return watcher


def reference(name: str, seed: int) -> Step:
    return Step(name, seed, copy.deepcopy(_original(name)))


def variant(name: str, seed: int, bfloat16: bool) -> Step:
    """The same function, computed in other ways."""
    chance, step = random.Random(seed), reference(name, seed)
    step.optimizer_options = chance.choice([{}, {"foreach": True}, {"fused": True}])
    if name not in ("ResNet", "LSTM"):
        step.model.set_attn_implementation(chance.choice(["eager", "sdpa"]))
        if chance.random() < 0.3:
            options = {"use_reentrant": False}
            step.model.gradient_checkpointing_enable(gradient_checkpointing_kwargs=options)
    # Under autocast, torch gives an LSTM to oneDNN even on a processor where that has no bfloat16.
    can_autocast = name != "LSTM" or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if bfloat16 and chance.random() < 0.3 and can_autocast:
        step.autocast = True
    elif bfloat16:
        step.dtype = torch.bfloat16
        step.model.to(step.dtype)
    return step


def _after(change: Callable[[Tensor], Tensor]) -> Callable[[Step, nn.Module], None]:
    def plant(_: Step, module: nn.Module) -> None:
        forward = module.forward

        def faulty(*args: Any, **kwargs: Any) -> Any:
            output = forward(*args, **kwargs)
            return (change(output[0]), *output[1:]) if type(output) is tuple else change(output)

        module.forward = faulty

    return plant


def _in_backward(change: Callable[[Tensor], Tensor]) -> Callable[[Step, nn.Module], None]:
    class Faulty(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, tensor: Tensor) -> Tensor:
            return tensor.clone()

        @staticmethod
        def backward(context: Any, gradient: Tensor) -> Tensor:
            return change(gradient)

    return _after(Faulty.apply)


def _in_update(options: dict[str, Any] | None) -> Callable[[Step, nn.Module], None]:
    return lambda step, module: step.groups.update(dict.fromkeys(module.parameters(), options))


def _setting(names: str, change: Callable[[Any], Any]) -> Callable[[Step, nn.Module], None]:
    def plant(_: Step, module: nn.Module) -> None:
        name = next(name for name in names.split() if hasattr(module, name))
        setattr(module, name, change(getattr(module, name)))

    return plant


def _without_one_element(tensor: Tensor) -> Tensor:
    flat = tensor.flatten()
    return flat.scatter(0, flat.abs().argmax()[None], 0).view(tensor.shape)


def _spoil_weight(_: Step, module: nn.Module) -> None:
    module.weight.data.view(-1)[0] *= 1.02


class _WrongProducts(TorchDispatchMode):
    """Under a record, this plays a kernel whose results are off while one module runs."""

    def __init__(self, module: nn.Module, factor: float) -> None:
        super().__init__()
        self.factor, self.is_on = factor, False
        module.register_forward_pre_hook(lambda *_: setattr(self, "is_on", True))
        module.register_forward_hook(lambda *_: setattr(self, "is_on", False))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        is_product = op.overloadpacket.__name__ in ("addmm", "convolution", "mm")
        return result * self.factor if self.is_on and is_product else result


def _wrong_kernel(step: Step, module: nn.Module) -> None:
    is_half = step.autocast or step.dtype == torch.bfloat16
    step.kernels = _WrongProducts(module, 1.1 if is_half else 1.001)


def _is_norm(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__


def _is_product(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | nn.Conv2d)


def _is_activation(module: nn.Module) -> bool:
    return any(name in type(module).__name__ for name in ("GELU", "SiLU", "ReLU"))


def _has_weights(module: nn.Module) -> bool:
    return _is_norm(module) or _is_product(module) or isinstance(module, nn.LSTM)


def _is_layer(module: nn.Module) -> bool:
    return _has_weights(module) or _is_activation(module)


def _has_weight(module: nn.Module) -> bool:
    return _is_norm(module) or _is_product(module)


# For each kind of fault: its phase, the modules that it can be planted in, and how.
FAULTS: dict[str, tuple[str, Callable[[nn.Module], bool], Callable[[Step, nn.Module], Any]]] = {
    "scaled output": ("forward", _is_layer, _after(lambda x: x * 1.0001)),
    "shifted output": ("forward", _is_activation, _after(lambda x: x + 1e-5)),
    "clamped output": ("forward", _is_layer, _after(lambda x: x.minimum(x.detach().max() * 0.99))),
    "rolled output": ("forward", _is_layer, _after(lambda x: x.roll(1, 0))),
    "lost element": ("forward", _is_layer, _after(_without_one_element)),
    "other epsilon": ("forward", _is_norm, _setting("eps variance_epsilon", lambda e: e + 1e-6)),
    "other momentum": (
        "forward",
        lambda module: isinstance(module, nn.BatchNorm2d),
        _setting("momentum", lambda momentum: momentum * 1.01),
    ),
    "other attention scale": (
        "forward",
        lambda module: hasattr(module, "scaling"),
        _setting("scaling", lambda scale: scale * 1.001),
    ),
    "other activation": (
        "forward",
        _is_activation,
        _setting("forward", lambda _: nn.GELU("tanh").forward),
    ),
    "no activation": ("forward", _is_activation, _setting("forward", lambda _: lambda x: x)),
    "changed weight": ("forward", _has_weight, _spoil_weight),
    "wrong kernel": ("forward", _is_product, _wrong_kernel),
    "scaled gradient": ("backward", _is_layer, _in_backward(lambda g: g * 0.9999)),
    "clamped gradient": ("backward", _is_layer, _in_backward(lambda g: g.minimum(g.max() * 0.99))),
    "flipped gradient": ("backward", _is_layer, _in_backward(lambda g: g.flip(0))),
    "hook on a weight": (
        "backward",
        _has_weight,
        lambda _, module: module.weight.register_hook(lambda g: g * 1.0001),
    ),
    "frozen weight": (
        "backward",
        _has_weight,
        lambda _, module: module.weight.requires_grad_(False),
    ),
    "other learning rate": ("update", _has_weights, _in_update({"lr": 1.001e-3})),
    "no weight decay": ("update", _has_weights, _in_update({"weight_decay": 0.0})),
    "other beta": ("update", _has_weights, _in_update({"betas": (0.9, 0.99)})),
    "other Adam epsilon": ("update", _has_weights, _in_update({"eps": 1e-7})),
    "no update": ("update", _has_weights, _in_update(None)),
}


@dataclass
class Trial:
    a: Step
    b: Step
    fault: str | None = None
    phase: str | None = None
    module: str | None = None


def harmless(seed: int) -> Trial:
    name = MODELS[seed % len(MODELS)]
    return Trial(reference(name, seed), variant(name, seed, seed // len(MODELS) % 2 == 1))


def _places(model: nn.Module, fits: Callable[[nn.Module], bool]) -> Iterator[str]:
    """A tied weight belongs to its first module, so the second is no place for a fault."""
    own = {name.rpartition(".")[0] for name, _ in model.named_parameters()}
    for path, module in model.named_modules():
        is_tied = hasattr(module, "weight") and path not in own
        if fits(module) and not is_tied:
            yield path


def faulty(seed: int) -> Trial:
    """The models take turns, and every other round is under bfloat16."""
    chance, trial = random.Random(-seed), harmless(seed)
    places = {kind: [*_places(trial.b.model, fits)] for kind, (_, fits, _) in FAULTS.items()}
    trial.fault = chance.choice([kind for kind in FAULTS if places[kind]])
    trial.module = chance.choice(places[trial.fault])
    trial.phase, _, plant = FAULTS[trial.fault]
    plant(trial.b, trial.b.model.get_submodule(trial.module))
    return trial
