"""Where a link meets autograd: the node under what arrives, and the backward from what was sent.

`_messages.replies` also returns gradients, and the two are apart for a reason. A reply is pulled:
the user asks for it after any number of passes, so hooks on stand-in leaves keep sums, and the
sender finds its tensors again by the message's id. A link pushes from inside each pass, so one node
over all of a cut sends its gradients at once and keeps nothing, and a ticket holds the sender's
edges.
"""

import abc
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from gradwire import _torch
from gradwire._messages import collectors, receipts
from gradwire._objects.sending import sent_tensors
from gradwire.errors import GraphError


class Target(NamedTuple):
    """Where a sent tensor's gradient goes. It keeps no values alive, and stays put when the
    tensor is later changed in place."""

    edge: GradientEdge
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


# All by row of the message. A tensor that got no gradient has no entry.
Targets = dict[int, Target]
Gradients = dict[int, Tensor]


def targets_of(tensors: dict[int, Tensor]) -> Targets:
    return {
        row: Target(_edge_of(tensor), tensor.shape, tensor.dtype, tensor.device)
        for row, tensor in tensors.items()
    }


def _edge_of(tensor: Tensor) -> GradientEdge:
    if (edge := receipts.edge_of(tensor)) is not None:
        return edge
    with _torch.building_graph():
        try:
            return get_gradient_edge(tensor)
        except (AssertionError, AttributeError):
            # torch finds no edge for an inference tensor, or for a view made under `no_grad`. A sum
            # has one, and passes the gradient on as any op in one process would.
            return get_gradient_edge(tensor + torch.zeros((), dtype=tensor.dtype))


def by_row(rows: Iterable[int], gradients: Iterable[Tensor | None]) -> Gradients:
    return {row: each for row, each in zip(rows, gradients, strict=True) if each is not None}


class Anchor:
    """A leaf that stands for the peer's leaves. It never gets a gradient."""

    def __init__(self) -> None:
        with _torch.unobserved(), _torch.building_graph():
            self.leaf = torch.empty(0, device="cpu", requires_grad=True)
            self._node = get_gradient_edge(self.leaf).node

    def is_reached_from(self, node: Any) -> bool:
        """Whether the running pass would accumulate into the peer's leaves, as `autograd.grad` and
        `backward(inputs=...)` would not. It raises if `node` may not send a gradient at all."""
        if _torch.current_node() is not node:
            raise GraphError(
                "this graph continues in another process, so only backward() can run it, and it "
                "cannot travel: send a cut"
            )
        if torch.is_grad_enabled():
            raise GraphError(
                "create_graph=True (double backward) cannot cross a link. Layers that are moved "
                "with offload() allow it, and so does a graph that is sent with dumps()"
            )
        return _torch.is_wanted(self._node)


_SENDERS_LEAVES = Anchor()


class Received(torch.autograd.Function):
    """The one node under all the tensors of a cut, so that one pass makes one reply."""

    @staticmethod
    def forward(ctx: Any, sender: Any, tensors: dict[int, Tensor], *inputs: Tensor) -> Any:
        """The first input is an anchor. `sender.backward` gives the gradients of the others."""
        ctx.sender, ctx.rows = sender, tuple(tensors)
        ctx.set_materialize_grads(False)
        return tuple(tensors.values())

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return None, None, None, *ctx.sender.backward(ctx, by_row(ctx.rows, gradients))


receive = _torch.bare_apply(Received)


class GradientSink(abc.ABC):
    """Takes the gradients of a cut whose history is all on its sender's side."""

    @abc.abstractmethod
    def deliver(self, gradients: Gradients, keep_graph: bool) -> None: ...

    def attach(self, tensors: dict[int, Tensor]) -> dict[int, Tensor]:
        return dict(zip(tensors, receive(self, tensors, _SENDERS_LEAVES.leaf), strict=True))

    def backward(self, node: Any, gradients: Gradients) -> tuple[()]:
        if _SENDERS_LEAVES.is_reached_from(node):
            self.deliver(gradients, _torch.keeps_graph())
        return ()


def watch_leaves(sink: GradientSink, received: Any) -> None:
    """For a message that came with its graph: delivers its leaves' gradients after each pass."""
    tasks: set[int] = set()

    def on_gradient(collector: collectors.GradientCollector) -> None:
        task, keep_graph = _torch.current_task(), _torch.keeps_graph()

        def after_pass() -> None:
            tasks.discard(task)
            if collector.problem is not None:
                raise GraphError(f"no gradient can go back: {collector.problem}")
            gradients = collector.gradients()
            collector.clear()
            sink.deliver(gradients, keep_graph)

        if task not in tasks:
            if tasks:
                raise GraphError("an earlier backward through this message did not finish")
            tasks.add(task)
            _torch.call_after_task(after_pass)

    for collector, *_ in collectors.loaded_leaves(sent_tensors(received)):
        collector.listener = on_gradient


def run_backward(
    targets: Targets, gradients: Gradients, retain_graph: bool, loss: Tensor | None = None
) -> None:
    """One pass from the targets that have a gradient."""
    roots: list[Any] = [targets[row].edge for row in gradients]
    seeds = list(gradients.values())
    if loss is not None:
        roots.append(loss)
        seeds.append(torch.ones_like(loss))
    if not roots:
        return
    # A peer in this process may be holding the device's autograd thread, until this side has read
    # the gradients that it sends from there.
    with torch.autograd.set_multithreading_enabled(False):
        _torch.run_backward(roots, seeds, retain_graph)


def run_grad(
    targets: Targets, gradients: Gradients, retain_graph: bool, leaves: dict[int, Tensor]
) -> Gradients:
    """A pass that accumulates nothing. It runs just what leads to received tensors and to `leaves`,
    whose gradients it returns under their keys."""
    live = {key: each for key, each in leaves.items() if each.requires_grad}
    roots, inputs = [targets[row].edge for row in gradients], [*live.values(), _SENDERS_LEAVES.leaf]
    if not roots:
        return {}
    seeds = list(gradients.values())
    found = _torch.run_backward(roots, seeds, retain_graph, inputs, accumulate=False)
    return by_row(live, found[:-1])
