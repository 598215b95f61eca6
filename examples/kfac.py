"""K-FAC, stopped in the middle of gradient accumulation and resumed.

    python examples/kfac.py

The optimizer follows Martens and Grosse, "Optimizing Neural Networks with Kronecker-factored
Approximate Curvature" (2015), with the empirical Fisher. It is written as such optimizers usually
are, with no thought for saving: modules stand in its groups and key its state, its hooks leave
activations there, and its step count is a plain attribute.
"""

import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional

import gradwire as gw

MICRO_BATCHES = 4


class KFAC(torch.optim.Optimizer):
    """Trains the Linear and Conv2d layers of a model. Each must have a bias."""

    def __init__(
        self,
        model: nn.Module,
        lr: float = 0.02,
        momentum: float = 0.5,
        damping: float = 0.1,
        decay: float = 0.9,
        invert_every: int = 3,
    ) -> None:
        layers = [each for each in model.modules() if isinstance(each, nn.Linear | nn.Conv2d)]
        groups = [{"params": [layer.weight, layer.bias], "layer": layer} for layer in layers]
        super().__init__(groups, {"lr": lr, "momentum": momentum, "damping": damping})
        self.decay = decay
        self.invert_every = invert_every
        self.steps = 0
        self.handles = [layer.register_forward_hook(self._observe) for layer in layers]

    def _observe(self, layer: Any, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
        if output.requires_grad:
            state = self.state[layer]
            state.setdefault("inputs", []).append(inputs[0])
            output.register_hook(lambda g: state.setdefault("output_gradients", []).append(g))

    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        for group in self.param_groups:
            layer = group["layer"]
            state = self.state[layer]
            self._update_factors(layer, state)
            if self.steps % self.invert_every == 0:
                state["inverses"] = [
                    torch.linalg.inv(factor + group["damping"] ** 0.5 * torch.eye(len(factor)))
                    for factor in state["factors"]
                ]
            gradient = torch.cat([layer.weight.grad.flatten(1), layer.bias.grad[:, None]], 1)
            input_inverse, output_inverse = state["inverses"]
            natural = output_inverse @ gradient @ input_inverse
            state["velocity"] = group["momentum"] * state.get("velocity", 0) + natural
            layer.weight -= group["lr"] * state["velocity"][:, :-1].reshape_as(layer.weight)
            layer.bias -= group["lr"] * state["velocity"][:, -1]
        self.steps += 1

    def _update_factors(self, layer: Any, state: dict[str, Any]) -> None:
        """Averages the covariances of the layer's inputs and of its outputs' gradients."""
        inputs = torch.cat(state.pop("inputs"))
        examples = len(inputs)
        # The loss is a mean, so each example's own gradient is this much larger.
        gradients = torch.cat(state.pop("output_gradients")) * examples
        if isinstance(layer, nn.Conv2d):  # Each position of the kernel counts as a sample.
            patches = functional.unfold(
                inputs, layer.kernel_size, layer.dilation, layer.padding, layer.stride
            )
            inputs = patches.transpose(1, 2).flatten(0, 1)
            gradients = gradients.flatten(2).transpose(1, 2).flatten(0, 1)
        inputs = functional.pad(inputs, (0, 1), value=1.0)  # The bias is one more weight.
        factors = [inputs.T @ inputs / len(inputs), gradients.T @ gradients / examples]
        state["factors"] = [
            self.decay * old + (1 - self.decay) * new
            for old, new in zip(state.get("factors", factors), factors, strict=True)
        ]


def network() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten()),
        *(nn.Dropout(0.1), nn.Linear(4 * 6 * 6, 16), nn.Tanh(), nn.Linear(16, 2)),
    )


def train(model: nn.Module, optimizer: torch.optim.Optimizer, start: int, stop: int) -> float:
    """Learns which half of a noisy image is brighter. Returns the last micro-batch's loss."""
    for number in range(start, stop):
        images = torch.randn(32, 1, 8, 8)
        labels = (images[:, 0, :4].sum((1, 2)) > images[:, 0, 4:].sum((1, 2))).long()
        loss = functional.cross_entropy(model(images), labels)
        (loss / MICRO_BATCHES).backward()
        if (number + 1) % MICRO_BATCHES == 0:
            optimizer.step()
            optimizer.zero_grad()
    return loss.item()


def main() -> None:
    torch.manual_seed(0)
    model = network()
    optimizer = KFAC(model)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "run.gw")
        print(f"loss at the checkpoint: {train(model, optimizer, 0, 18):.4f}")
        gw.save_checkpoint(file, model, optimizer, extra={"micro_batch": 18})
        print(f"loss without stopping:  {train(model, optimizer, 18, 200):.4f}")

        resumed = network()
        optimizer = KFAC(resumed)
        extra = gw.load_checkpoint(file, resumed, optimizer)
        print(f"loss after resuming:    {train(resumed, optimizer, extra['micro_batch'], 200):.4f}")
    if not all(map(torch.equal, model.parameters(), resumed.parameters())):
        raise SystemExit("the weights differ")
    print("the weights are bit-equal")


if __name__ == "__main__":
    main()
