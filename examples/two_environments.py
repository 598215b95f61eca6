"""A policy trains against a reward model that needs other versions of its libraries.

python -m venv .venv-policy && .venv-policy/bin/pip install . "numpy>=2"
python -m venv .venv-reward && .venv-reward/bin/pip install . "numpy<2"
.venv-policy/bin/python examples/two_environments.py .venv-reward
"""

import argparse

import numpy as np
import torch
from torch import Tensor, nn

import gradwire as gw


class Reward(nn.Module):
    """The nearer to its goal, the better. `np.float_` is gone from NumPy 2."""

    def __init__(self, goal: list[float]) -> None:
        super().__init__()
        print(f"the reward model has NumPy {np.__version__}")
        self.goal = torch.tensor([np.float_(each) for each in goal], dtype=torch.float32)

    def forward(self, actions: Tensor) -> Tensor:
        return -(actions - self.goal).square().sum(dim=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("environment", help="the reward model's environment, or its Python")
    environment = parser.parse_args().environment
    print(f"the policy has NumPy {np.__version__}")

    torch.manual_seed(0)
    policy = nn.Linear(4, 2)
    optimizer = torch.optim.SGD(policy.parameters(), lr=0.05)
    with gw.spawn("two_environments:Reward", args=([1.0, -2.0],), python=environment) as reward:
        for step in range(41):
            loss = -reward(policy(torch.randn(32, 4))).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % 10 == 0:
                print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
