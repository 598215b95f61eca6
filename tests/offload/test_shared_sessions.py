"""Consecutive calls of `offload` to one worker share a session, and still end one by one."""

import pytest
import torch

import gradwire as gw
from support.architectures import llama
from support.compare import assert_bit_equal
from support.workers import discarding, is_far, small_network, train


def test_two_calls_take_no_more_round_trips_than_one(worker):
    found, ids = [], torch.arange(3, 15).view(2, 6)
    for parts in ([slice(4)], [slice(2), slice(2, 4)]):
        torch.manual_seed(0)
        optimizer = torch.optim.AdamW((model := llama()).parameters())
        offloads = [worker.offload(model.model.layers[part]) for part in parts]
        before = offloads[0].round_trips
        tokens = model.generate(ids, max_new_tokens=4)
        model(ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        trips = offloads[0].round_trips - before
        for each in offloads:
            each.recall()
        found.append((trips, tokens, model.state_dict()))
    assert_bit_equal(*found)


@pytest.mark.parametrize("first_to_end", [0, 1])
def test_each_is_recalled_with_its_own_state(worker, first_to_end):
    model, twin = small_network(), small_network()
    optimizer, other = (torch.optim.Adam(x.parameters(), lr=0.1) for x in (model, twin))
    offloads, layers = [worker.offload(model[:3]), worker.offload(model[3:])], [model[2], model[5]]
    assert train(model, optimizer, 2) == train(twin, other, 2)
    offloads.pop(first_to_end).recall()
    for weight, expected in (layers.pop(first_to_end).weight, False), (layers[0].weight, True):
        state = optimizer.state[weight]["exp_avg"]
        assert [is_far(x) for x in (weight, weight.grad, state)] == [expected] * 3
    assert train(model, optimizer, 2) == train(twin, other, 2)
    offloads[0].recall()
    assert_bit_equal(model.state_dict(), twin.state_dict())
    assert_bit_equal(optimizer.state_dict(), other.state_dict())


def test_a_tied_weight_is_recalled_by_either_and_discarded_by_neither(worker):
    for ends in (("recall", "discard"), ("discard", "recall")):
        model = small_network()
        model[5].weight = model[2].weight
        for far, end in zip(
            [worker.offload(model[2]), worker.offload(model[5])], ends, strict=True
        ):
            far.close(discard=end == "discard")
        assert_bit_equal(model[5].weight, small_network()[2].weight)


def test_discarding_one_frees_it_and_leaves_the_other(worker):
    first, second, x = small_network(), small_network(1), torch.randn(3, 4)
    discarded = worker.offload(first)
    with worker.offload(second) as far:
        before = far._worker.queue.used_bytes
        discarded.close(discard=True)
        assert far._worker.queue.used_bytes <= before / 2
        with pytest.raises(gw.GraphError, match="does not have this tensor"):
            first(x)
        with discarding(worker.offload(first)):
            first.load_state_dict(small_network().state_dict())
            assert_bit_equal([first(x), second(x)], [small_network(seed)(x) for seed in (0, 1)])
