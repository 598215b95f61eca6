"""An activation goes through a Ray task as a Parcel, and its gradient comes back.

pip install ray
python examples/ray_task.py
"""

import ray
import torch
from torch import Tensor, nn

import gradwire as gw


@ray.remote
def score(h: Tensor, labels: Tensor) -> tuple[float, bytes]:
    """The Parcel unpickles as the tensor itself, ready for backward."""
    loss = nn.functional.cross_entropy(h, labels)
    loss.backward()
    return loss.item(), gw.dumps_grads(h)


def main() -> None:
    ray.init(address="local", num_cpus=1, include_dashboard=False)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3))
    x, labels = torch.randn(16, 8), torch.randint(3, (16,))

    h = model(x)
    loss, reply = ray.get(score.remote(gw.Parcel(h, graph=False), labels))
    gw.backward(h, reply)

    at_home = torch.autograd.grad(nn.functional.cross_entropy(model(x), labels), model.parameters())
    same = all(map(torch.equal, [parameter.grad for parameter in model.parameters()], at_home))
    print(f"loss {loss:.4f}; the gradients are bit-equal to one process's: {same}")


if __name__ == "__main__":
    main()
