"""Fine-tunes DistilGPT-2 across a cut with lossy codecs, and times a step's transfer."""

import contextlib
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

import gradwire as gw
from benchmarks.distilgpt2 import CutModel, token_rows
from benchmarks.harness import best_times, milliseconds, print_table
from benchmarks.relays import Throttle
from benchmarks.servers import running, serve_module

STEPS, BATCH, LENGTH, HELD_OUT_ROWS = 30, 2, 64, 16
TIMED_SHAPE = (8, 128, 768)


class Codecs(NamedTuple):
    there: str | None
    back: str | None


RUNS = {
    "uncoded": Codecs(None, None),
    "`rot8` both ways": Codecs("rot8", "rot8"),
    "`rot4` activations, `rot8` gradients": Codecs("rot4", "rot8"),
    "`rot4` both ways": Codecs("rot4", "rot4"),
}


@torch.no_grad()
def held_out_loss(model: CutModel, rows: Tensor, codec: str | None) -> float:
    return model.loss(gw.loads(gw.dumps(model.front(rows), graph=False, codec=codec)), rows).item()


def fine_tuned(batches: Tensor, codecs: Codecs) -> CutModel:
    model = CutModel()
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    for tokens in batches:
        optimizer.zero_grad()
        model.backpropagate(tokens, *codecs)
        optimizer.step()
        schedule.step()
    return model


class Sink(nn.Module):
    """A far side that computes next to nothing, so that a step is its transfer."""

    def __init__(self) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, hidden: Tensor) -> Tensor:
        # The gradient of a plain sum is one value expanded, which would cost no bytes.
        return hidden.flatten().dot(hidden.detach().flatten()) * self.scale


def cross(remote: gw.Remote, hidden: Tensor) -> None:
    torch.autograd.grad(remote(hidden), hidden)


def transfer_times() -> dict[str, float]:
    hidden = torch.randn(TIMED_SHAPE, requires_grad=True)
    far_sides = {
        name: partial(serve_module, Sink, None, codec=codecs.back) for name, codecs in RUNS.items()
    }
    with running(far_sides) as servers, contextlib.ExitStack() as stack:
        steps = {}
        for name, codecs in RUNS.items():
            address = Throttle(servers[name].address, 100e6).address
            remote = stack.enter_context(gw.Remote(address, codec=codecs.there))
            steps[name] = partial(cross, remote, hidden)
        return best_times(steps, rounds=9)


def main() -> None:
    times = transfer_times()
    rows = token_rows(LENGTH)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    held_out = rows[-HELD_OUT_ROWS:]
    batches = rows[: STEPS * BATCH].view(STEPS, BATCH, LENGTH)
    before = held_out_loss(CutModel(), held_out, None)
    losses = {
        name: held_out_loss(fine_tuned(batches, codecs), held_out, codecs.there)
        for name, codecs in RUNS.items()
    }
    print_table(
        f"DistilGPT-2 after {STEPS} steps, from a held-out loss of {before:.3f}",
        ["", "held-out loss", "loss / uncoded", "transfer at 100 Mbit/s, ms", "speed-up"],
        [
            [
                name,
                f"{loss:.3f}",
                f"{loss / losses['uncoded']:.4f}",
                milliseconds(times[name]),
                f"{times['uncoded'] / times[name]:.2f}",
            ]
            for name, loss in losses.items()
        ],
    )


if __name__ == "__main__":
    main()
