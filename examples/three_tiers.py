"""A ResNet on a device, a fog node and a cloud, with an exit on each, trained jointly.

    pip install scikit-learn tqdm
    python examples/three_tiers.py [--codec int8]

It learns the handwritten digits that scikit-learn ships (E. Alpaydin and C. Kaynak, from the UCI
repository). Every exit's logits come back to the device, so the labels stay there. At inference a
tier passes on only the images that it is unsure of.
"""

import argparse
import multiprocessing
from collections.abc import Callable

import torch
from torch import Tensor, nn

import gradwire as gw

# Each tier's channels in, channels out and stride.
TIERS = {"device": (1, 16, 1), "fog": (16, 32, 2), "cloud": (32, 64, 2)}
CLASSES = 10


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.path = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
            nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
            nn.BatchNorm2d(outputs),
        )
        self.shortcut = (
            nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1, stride)
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.path(x) + self.shortcut(x))


class Tier(nn.Module):
    def __init__(self, name: str, onward: nn.Module | None) -> None:
        super().__init__()
        torch.manual_seed(list(TIERS).index(name))
        inputs, outputs, stride = TIERS[name]
        self.blocks = nn.Sequential(
            Residual(inputs, outputs, stride), Residual(outputs, outputs, 1)
        )
        self.exit = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(outputs, CLASSES)
        )
        self.onward = onward

    def forward(self, x: Tensor, confidence: float | None = None) -> list[Tensor]:
        """The logits of this exit and the later ones: for all images, or for those in doubt."""
        h = self.blocks(x)
        logits = self.exit(h)
        if confidence is not None:
            h = h[in_doubt(logits, confidence)]
        if self.onward is None or len(h) == 0:
            return [logits]
        return [logits, *self.onward(h, confidence=confidence)]


def in_doubt(logits: Tensor, confidence: float) -> Tensor:
    return logits.softmax(1).amax(1) < confidence


def make_optimizer(tier: Tier) -> torch.optim.Optimizer:
    return torch.optim.SGD(tier.parameters(), lr=0.03, momentum=0.9, weight_decay=5e-4)


def run_tier(
    name: str, onward: str | None, codec: str | None, ready: Callable[[str], None]
) -> None:
    torch.set_num_threads(1)
    tier = Tier(name, gw.Remote(onward, codec=codec) if onward else None)
    gw.serve(tier, ":0", optimizer=make_optimizer(tier), codec=codec, ready=ready)


def start_tier(name: str, onward: str | None, codec: str | None) -> str:
    processes = multiprocessing.get_context("spawn")
    listening, tell = processes.Pipe(duplex=False)
    processes.Process(target=run_tier, args=(name, onward, codec, tell.send), daemon=True).start()
    tell.close()
    return listening.recv()


def load_data() -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(digits.target)
    held_out = torch.arange(len(labels)) % 4 == 0
    return (images[~held_out], labels[~held_out]), (images[held_out], labels[held_out])


def train(model: Tier, images: Tensor, labels: Tensor, epochs: int) -> None:
    from tqdm import tqdm

    optimizer = make_optimizer(model)
    batches = [batch for _ in range(epochs) for batch in torch.randperm(len(labels)).split(50)]
    for batch in (progress := tqdm(batches, desc="training", unit="batch")):
        optimizer.zero_grad()
        losses = [nn.functional.cross_entropy(each, labels[batch]) for each in model(images[batch])]
        torch.stack(losses).sum().backward()
        optimizer.step()
        shown = {name: f"{loss.item():.3f}" for name, loss in zip(TIERS, losses, strict=True)}
        progress.set_postfix(shown, refresh=False)


@torch.no_grad()
def report(model: Tier, images: Tensor, labels: Tensor, confidence: float) -> None:
    model.eval()
    for name, logits in zip(TIERS, model(images), strict=True):
        print(f"{name} exit: {(logits.argmax(1) == labels).float().mean():.1%} correct")
    guesses, waiting = torch.empty_like(labels), torch.arange(len(labels))
    for name, logits in zip(TIERS, model(images, confidence=confidence), strict=False):
        print(f"{len(waiting)} images reach the {name}")
        guesses[waiting] = logits.argmax(1)
        waiting = waiting[in_doubt(logits, confidence)]
    print(f"with early exits: {(guesses == labels).float().mean():.1%} correct")


def main() -> None:
    parser = argparse.ArgumentParser(description="A ResNet on three tiers, with early exits.")
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--codec", help="for activations and gradients, such as int8 or sparse")
    parser.add_argument("--confidence", type=float, default=0.9, help="that lets an image exit")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    training, held_out = load_data()
    cloud = start_tier("cloud", None, arguments.codec)
    fog = start_tier("fog", cloud, arguments.codec)
    model = Tier("device", gw.Remote(fog, codec=arguments.codec))
    train(model, *training, arguments.epochs)
    report(model, *held_out, arguments.confidence)


if __name__ == "__main__":
    main()
