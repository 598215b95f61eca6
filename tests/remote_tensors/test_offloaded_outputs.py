"""What an offloaded module returns is the tensor that the graph has, and not a copy beside it."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from support.compare import assert_bit_equal, gradients_of
from support.links import Calling
from support.workers import assert_same_as_at_home, discarding, is_far

# An output with this many rows is too large to be fetched before it is read.
MANY_ROWS = 20_000


def with_features():
    """Its second output depends on its first."""

    def forward(self, x):
        features = self.encoder(x)
        return {"features": features, "scores": self.head(features.tanh())}

    return Calling(forward, encoder=nn.Linear(4, 4), head=nn.Linear(4, 2))


def loss_of(outputs):
    return outputs["scores"].sin().sum() + outputs["features"].square().sum()


def reverse_gradient(outputs):
    outputs["features"].register_hook(torch.neg)
    loss_of(outputs).backward()


def hook_an_unread_output(outputs):
    seen = []
    outputs["features"].register_hook(lambda gradient: seen.append(gradient.clone()))
    outputs["scores"].sin().sum().backward()
    return seen


def hook_its_node(outputs):
    outputs["features"].grad_fn.register_prehook(lambda gradients: (gradients[0].clamp(max=0.1),))
    loss_of(outputs).backward()


def retain_gradient(outputs):
    outputs["features"].retain_grad()
    loss_of(outputs).backward()
    return outputs["features"].grad


def differentiate_by_it(outputs):
    return torch.autograd.grad(loss_of(outputs), outputs["features"])


def differentiate_one_by_the_other(outputs):
    return torch.autograd.grad(outputs["scores"][:, 0].sum(), outputs["features"])


def write_in_place(outputs):
    outputs["features"][0].mul_(3)
    loss_of(outputs).backward()
    return outputs["features"]


@pytest.mark.parametrize("rows", [3, MANY_ROWS])
@pytest.mark.parametrize(
    "use",
    [
        reverse_gradient,
        hook_an_unread_output,
        hook_its_node,
        retain_gradient,
        differentiate_by_it,
        differentiate_one_by_the_other,
        write_in_place,
    ],
)
def test_an_output_sees_its_whole_gradient(worker, use, rows):
    def program(model):
        return use(model(torch.randn(rows, 4))), gradients_of(model)

    assert_same_as_at_home(worker, with_features(), lambda model: model, program)


def test_a_large_output_is_downloaded_once_and_only_if_it_is_read(worker):
    model = with_features()
    with discarding(worker.offload(model)) as far:
        outputs = model(torch.randn(MANY_ROWS, 4))
        size = outputs["features"].nbytes
        outputs["scores"].sum().backward()
        model.head.bias.grad.tolist()
        assert far.received_bytes < size
        before = far.received_bytes
        for row in range(3):
            outputs["features"][row].sum().item(), outputs["features"].mean().item()
        assert size <= far.received_bytes - before < 2 * size


def test_the_loss_of_an_output_is_computed_on_the_client(worker):
    layer = nn.Linear(4, 3)
    with discarding(worker.offload(layer)) as far:
        scores = layer(torch.randn(1000, 4))
        before = far.sent_bytes, far.round_trips
        loss = F.cross_entropy(scores, torch.randint(3, (1000,)))
        assert loss.item() > 0
        assert not is_far(loss)
        assert (far.sent_bytes, far.round_trips) == before


def test_an_output_follows_a_write_on_the_worker(worker):
    """The layer returns a view of a buffer, and changes that buffer in its next call."""
    layer = Calling(lambda self, x: self.total.add_(x)[1:])
    layer.register_buffer("total", torch.zeros(4))

    def program(layer):
        first = layer(torch.ones(4))
        before = first.tolist()
        layer(torch.ones(4))
        return before, first.tolist()

    assert_same_as_at_home(worker, layer, lambda layer: layer, program)


def test_a_retained_gradient_outlasts_a_recall(worker):
    def program(model, recall):
        outputs = model(torch.ones(3, 4))
        retain_gradient(outputs)
        recall()
        return outputs["features"].grad.relu(), outputs["features"].detach() * 2

    model = with_features()
    expected = program(model, lambda: None)
    assert_bit_equal(program(model, worker.offload(model).recall), expected)
    assert not any(map(is_far, model.parameters()))
