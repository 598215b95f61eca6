"""One back half on a server, and a front half and data for each of its clients."""

import torch
from torch import nn

from support.links import serving, weights_of


def front_half(client):
    torch.manual_seed(100 + client)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh())


def back_half():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 3))


def adam(module):
    return torch.optim.Adam(module.parameters(), lr=0.01)


def batch_loss(model, client, step):
    x = torch.randn(4, 6, generator=torch.Generator().manual_seed(1000 * step + client))
    return nn.functional.cross_entropy(model(x), x[:, :3].argmax(1))


def serve_back(pipe, options, make_optimizer=adam):
    """Sends its address, and then its weights each time that it is told something."""
    back = back_half()
    with serving(back, optimizer=make_optimizer(back), **options) as address:
        pipe.send(address)
        while True:
            pipe.recv()
            pipe.send(weights_of(back))
