"""Small scenarios drawn from public bug reports.

Each case returns (forward, leaves): forward() takes no arguments and returns a tensor or a
nested structure of tensors computed from the named leaves. Plain PyTorch is the oracle.
"""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


def _leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype).requires_grad_()


def _params(**modules):
    return dict(nn.ModuleDict(modules).named_parameters())


def case_handover_in_flight():
    """https://discuss.pytorch.org/t/run-forward-on-machine-a-and-run-backward-on-machine-b/115411
    Several pending microbatches share one set of weights; gradients must sum there."""
    torch.manual_seed(1)
    stage = nn.Sequential(nn.Linear(3, 6), nn.GELU(), nn.LayerNorm(6), nn.Linear(6, 2))
    batches = {f"batch{i}": _leaf(2, 3) for i in range(3)}

    def forward():
        return [stage(b) for b in batches.values()]

    return forward, {**_params(stage=stage), **batches}


def case_grad_already_accumulated():
    """https://github.com/Nerogar/OneTrainer/pull/1465
    Leaves already hold a .grad; it must travel and the next backward must add to it."""
    torch.manual_seed(4)
    head = nn.Linear(4, 3)
    x, target = torch.randn(2, 5, 4), torch.randint(3, (2, 5))
    functional.cross_entropy(head(x[0]), target[0]).backward()

    def forward():
        return functional.cross_entropy(head(x[1]), target[1])

    return forward, _params(head=head)


def case_unused_branch():
    """https://github.com/pytorch/pytorch/issues/152827
    Data decides which expert runs. The other, and one input, keep .grad None (not zeros)."""
    torch.manual_seed(5)
    experts = nn.ModuleList(nn.Linear(3, 3) for _ in range(2))
    x, side = _leaf(2, 3), _leaf(2, 3)
    votes = torch.tensor([0.2, 0.8])

    def forward():
        side.exp()  # computed, then dropped
        return experts[int(votes.argmax())](x)

    return forward, {**_params(experts=experts), "x": x, "side": side}


def case_mixed_outputs():
    """https://github.com/deepspeedai/DeepSpeed/pull/5518
    Integer, boolean and float-without-grad tensors cross next to the activation."""
    torch.manual_seed(6)
    proj = nn.Linear(4, 4)
    x = _leaf(3, 4)

    def forward():
        h = proj(x)
        pos = torch.arange(3, dtype=torch.int32)
        return h, {"pos": pos, "keep": h > 0, "angles": (pos * 0.5).cos(), "frozen": h.detach()}

    return forward, {**_params(proj=proj), "x": x}


def case_skip_across_cut():
    """https://github.com/deepspeedai/DeepSpeed/issues/2435
    Three tensors cross, each an ancestor of the next; no path may be counted twice."""
    torch.manual_seed(8)
    enc1, enc2 = nn.Conv2d(1, 2, 3, padding=1), nn.Conv2d(2, 3, 3, padding=1)
    x = _leaf(1, 1, 4, 4)

    def forward():
        skip = enc1(x).tanh()
        return {"input": x, "skip": skip, "deep": enc2(functional.max_pool2d(skip, 2))}

    return forward, {**_params(enc1=enc1, enc2=enc2), "x": x}


def case_inplace_relu_at_cut():
    """https://github.com/facebookresearch/fairscale/pull/243
    In-place ReLU and += surround the cut. A harness should also apply relu_() to the
    loaded "open" output, which is legal on the original."""
    torch.manual_seed(9)
    first, second = nn.Linear(3, 3), nn.Linear(3, 3)
    act = nn.ReLU(inplace=True)
    x = _leaf(4, 3)

    def forward():
        h = act(first(x))
        out = second(h)
        out += h
        return {"open": out}

    return forward, {**_params(first=first, second=second), "x": x}


def case_gradient_hooks():
    """https://github.com/pytorch/pytorch/issues/30850
    Hooks on a weight and on an intermediate alter gradients, yet add no forward op."""
    torch.manual_seed(10)
    w, x = _leaf(3, 3), _leaf(2, 3)
    w.register_hook(lambda g: g * 0.25)

    def forward():
        h = x @ w
        h.register_hook(lambda g: g.clamp(-0.05, 0.05))
        return h.sin()

    return forward, {"w": w, "x": x}


class _RoundThenReverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        return value.round()

    @staticmethod
    def backward(ctx, grad):
        return -0.5 * grad


def case_custom_function():
    """https://github.com/pytorch/pytorch/issues/75935
    The hand-written backward is not the derivative of the forward ops; replaying those
    ops alone gives right values and zero gradients."""
    torch.manual_seed(12)
    proj = nn.Linear(3, 3)
    x = _leaf(2, 3)

    def forward():
        return _RoundThenReverse.apply(proj(x) * 4) * 2

    return forward, {**_params(proj=proj), "x": x}


def checkpointed_batchnorm(reentrant):
    torch.manual_seed(13)
    block = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.SiLU())
    x = _leaf(5, 3)

    def forward():
        return checkpoint(block, x, use_reentrant=reentrant)

    return forward, {**_params(block=block), "x": x}


def case_checkpoint_batchnorm():
    """https://github.com/pytorch/pytorch/issues/96136
    A checkpointed block updates running statistics; a replay must not update them again."""
    return checkpointed_batchnorm(False)


def case_dropout_masks():
    """https://github.com/allenai/OLMo-core/pull/828
    Replay must reuse the original draws, from the global and from a private generator."""
    torch.manual_seed(14)
    proj = nn.Linear(4, 8)
    x = _leaf(3, 4)
    private = torch.Generator().manual_seed(140)

    def forward():
        h = functional.dropout(proj(x), 0.5, training=True)
        return h * torch.rand(h.shape, generator=private)

    return forward, {**_params(proj=proj), "x": x}


def case_small_views_of_big_activation():
    """https://github.com/pytorch/pytorch/issues/33101
    Two small overlapping views of one batch. The values need 3 of 64 rows, although
    the record needs more; the file should say which bytes are which."""
    torch.manual_seed(17)
    proj = nn.Linear(3, 8)
    x = torch.randn(64, 3)

    def forward():
        h = proj(x).sigmoid()
        return h[10:12], h[11:13, ::2]

    return forward, _params(proj=proj)


def case_tied_embedding():
    """https://github.com/safetensors/safetensors/issues/98
    One Parameter under two names must load as one leaf that gets both gradients."""
    torch.manual_seed(18)
    embed, unembed = nn.Embedding(7, 3), nn.Linear(3, 7, bias=False)
    unembed.weight = embed.weight
    ids = torch.tensor([[1, 5, 1]])

    def forward():
        return unembed(embed(ids).tanh())

    return forward, _params(embed=embed, unembed=unembed)


def case_sparse_embedding_grad():
    """https://github.com/pytorch/pytorch/issues/58755
    The table's gradient is an uncoalesced sparse tensor and should stay sparse."""
    torch.manual_seed(21)
    embed = nn.Embedding(20, 3, sparse=True)
    ids = torch.tensor([3, 17, 3, 0])

    def forward():
        return embed(ids).square()

    return forward, _params(embed=embed)


def case_reused_module():
    """https://github.com/microsoft/nni/issues/2485
    One Linear and one ReLU are each called twice; nodes need (path, call number)."""
    torch.manual_seed(23)
    shared, act = nn.Linear(3, 3), nn.ReLU()
    net = nn.Sequential(shared, act, shared, act)
    x = _leaf(4, 3)

    def forward():
        return net(x) + x  # the add belongs to no module

    return forward, {**_params(net=net), "x": x}


CASES = [
    case_handover_in_flight,
    case_grad_already_accumulated,
    case_unused_branch,
    case_mixed_outputs,
    case_skip_across_cut,
    case_inplace_relu_at_cut,
    case_gradient_hooks,
    case_custom_function,
    case_checkpoint_batchnorm,
    case_dropout_masks,
    case_small_views_of_big_activation,
    case_tied_embedding,
    case_sparse_embedding_grad,
    case_reused_module,
]
