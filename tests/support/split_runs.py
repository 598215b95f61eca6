"""A small model in one, two or three processes, whose servers save and resume themselves.

A server's process imports this file, so it must not import a training framework.
"""

import contextlib

import torch
from torch import nn

import gradwire as gw
from support.links import Peer, serving, sgd, weights_of

FEATURES, CLASSES = 6, 3


def make_parts(seed):
    torch.manual_seed(seed)
    return [
        nn.Sequential(nn.Linear(FEATURES, 8), nn.BatchNorm1d(8), nn.Tanh()),
        nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.GELU(), nn.LayerNorm(8)),
        nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.LayerNorm(8), nn.Linear(8, CLASSES)),
    ]


def whole_model(seed):
    front, middle, back = make_parts(seed)
    return nn.Sequential(front, nn.Sequential(middle, back))


@contextlib.contextmanager
def split_model(seed, tiers, recipe, folder, resume_at=None):
    """Yields a model with the names of `whole_model`, and a function that reads all its weights.

    Without a `recipe` the servers are trainable. With one, each has the optimizer and the scheduler
    that `recipe(module)` returns, saves in `folder` after every step, and can resume from there.
    """
    with contextlib.ExitStack() as stack:
        address, servers = None, {}
        for tier in reversed(range(1, tiers)):
            peer = stack.enter_context(Peer(_serve, seed, tier, address, recipe, folder, resume_at))
            address, servers["1." * tier] = peer.hear(), peer
        front = make_parts(seed)[0]
        remote = stack.enter_context(gw.Remote(address))

        def final_weights():
            remote.close()
            found = {f"0.{name}": each for name, each in weights_of(front).items()}
            for prefix, peer in reversed(servers.items()):
                peer.tell()
                found |= {prefix + name: each for name, each in peer.hear().items()}
            return found

        yield nn.Sequential(front, remote), final_weights


def _serve(pipe, seed, tier, below, recipe, folder, resume_at):
    _, middle, back = make_parts(seed)
    module = back if tier == 2 else nn.Sequential(middle, gw.Remote(below) if below else back)
    options = {"trainable": True}
    if recipe is not None:
        options = _own_optimizer(module, recipe, folder / f"tier{tier}", resume_at)
    with serving(module, **options) as address:
        pipe.send(address)
        pipe.recv()
    if below:
        module.pop(1).close()
    pipe.send(weights_of(module))


def _own_optimizer(module, recipe, folder, resume_at):
    optimizer, scheduler = recipe(module)
    state = {"scheduler": scheduler}
    if resume_at is not None:
        gw.load_checkpoint(folder / f"{resume_at}.gw", module, optimizer, state=state)
    optimizer.register_step_post_hook(lambda *_: scheduler.step())
    folder.mkdir(exist_ok=True)

    def save():
        gw.save_checkpoint(folder / f"{scheduler.last_epoch}.gw", module, optimizer, state=state)

    return {"optimizer": optimizer, "stepped": save}


def adamw_with_decaying_rate(module, *, steps, lr, weight_decay, fused=None):
    """As transformers' Trainer sets them up: no decay for a bias or a LayerNorm."""
    decayed, exempt = [], []
    for layer in module.modules():
        for name, parameter in layer.named_parameters(recurse=False):
            is_exempt = name == "bias" or isinstance(layer, nn.LayerNorm)
            (exempt if is_exempt else decayed).append(parameter)
    groups = [{"params": decayed}, {"params": exempt, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, lr=lr, weight_decay=weight_decay, fused=fused)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda at: (steps - at) / steps)


def small_halves():
    torch.manual_seed(1)
    return nn.Linear(FEATURES, 8), nn.Sequential(nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, CLASSES))


def small_loss(model, rows=slice(None), scale=1.0):
    inputs = torch.linspace(-3, 2, 8 * FEATURES).view(8, FEATURES).cos()
    return nn.functional.cross_entropy(model(inputs[rows] * scale), torch.arange(8)[rows] % CLASSES)


def serving_for(owner, module, make_optimizer=sgd, **options):
    """`owner` says whose optimizer trains the module: "client" or "server"."""
    if owner == "client":
        return serving(module, trainable=True, **options)
    return serving(module, optimizer=make_optimizer(module), **options)
