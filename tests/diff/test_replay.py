"""Records that travel, and `replay`. Plain PyTorch gives the weights that a replay must reach."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional

import gradwire as gw
from support import host_device
from support.compare import assert_bit_equal
from support.processes import in_fresh_process
from support.steps import Apply, X, mlp, recorded, replayed_weights, train


def weights_of(model):
    return {name: each.detach() for name, each in model.state_dict().items()}


def replay_file(path, **options):
    found = replayed_weights(gw.replay(path, **options))
    return {name: each.cpu() for name, each in found.items()}


def assert_has_weights(found, model, **tolerances):
    expected = weights_of(model)
    found = {name: found[name] for name in expected}
    if tolerances:
        torch.testing.assert_close(found, expected, **tolerances)
    else:
        assert_bit_equal(found, expected)


def network():
    return mlp(nn.Sequential(nn.BatchNorm1d(16), nn.ReLU(inplace=True), nn.Dropout(0.3)))


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}, {"amsgrad": True}])
@pytest.mark.parametrize("values", [False, True])
def test_another_process_replays_a_step_bit_for_bit(options, values, tmp_path):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    train(model, optimizer)
    unrecorded, its_optimizer = copy.deepcopy((model, optimizer))
    for each in optimizer, its_optimizer:
        each.zero_grad()
    record = recorded(model, optimizer, values=values)
    train(unrecorded, its_optimizer)
    assert_bit_equal(weights_of(model), weights_of(unrecorded))
    train(model, optimizer)  # Later steps do not reach the record.
    gw.save(record, tmp_path / "step.gw")
    assert_has_weights(in_fresh_process(replay_file, tmp_path / "step.gw"), unrecorded)


def test_a_replay_in_float64_is_the_step_of_a_float64_model():
    def make(dtype):
        model = mlp(lambda x: x.tanh() + torch.arange(16) / 16, torch.float32).to(dtype)
        return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    wide, optimizer = make(torch.float64)
    train(wide, optimizer)
    replayed = gw.replay(recorded(*make(torch.float32), values=False), dtype=torch.float64)
    assert_has_weights(replayed_weights(replayed), wide, rtol=0, atol=1e-15)
    again = gw.replay(gw.loads(gw.dumps(replayed)))
    assert_bit_equal(replayed_weights(again), replayed_weights(replayed))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_replay_in_half_precision_is_the_step_of_such_a_model(dtype):
    def make(dtype):
        def masked(x):
            return x.masked_fill(x < 0, torch.finfo(x.dtype).min).softmax(-1)

        model = mlp(masked, dtype)
        return model, torch.optim.SGD(model.parameters(), 0.1)

    narrow, optimizer = make(dtype)
    train(narrow, optimizer)
    record = recorded(*make(torch.float32))
    replayed = gw.replay(record, dtype=dtype)
    assert_has_weights(replayed_weights(replayed), narrow)
    assert gw.diff(record, replayed).kind == "rounding"


class Fused(nn.Module):
    """It uses kernels that only the CPU has, and that have no float64."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(16, 8, bidirectional=True)

    def forward(self, x):
        h = self.lstm(x.view(4, 2, 16))[0].view(1, 2, 8, 8)
        return functional.scaled_dot_product_attention(h, h, h, is_causal=True).reshape(8, 16)


def fused_step(dtype=torch.float32):
    torch.manual_seed(0)
    model = mlp(Fused(), dtype)
    return model, torch.optim.SGD(model.parameters(), 0.5)


def replay_on_another_device(path):
    device = host_device.install()
    replayed = gw.replay(path, device=device)
    weights = replayed_weights(replayed)
    assert {each.device for each in weights.values()} == {device}
    return {name: each.cpu() for name, each in weights.items()}, gw.diff(path, replayed).kind


def test_fused_kernels_go_through_their_equivalents(tmp_path):
    model, optimizer = fused_step()
    gw.save(recorded(model, optimizer), tmp_path / "step.gw")
    found, kind = in_fresh_process(replay_on_another_device, tmp_path / "step.gw")
    assert_has_weights(found, model, rtol=0, atol=1e-6)
    assert kind == "rounding"
    wide, optimizer = fused_step(torch.float64)
    train(wide, optimizer)
    assert_has_weights(
        replay_file(tmp_path / "step.gw", dtype=torch.float64), wide, rtol=0, atol=1e-14
    )


def record_on_another_device():
    device, model = host_device.install(), mlp(nn.Sequential(nn.LayerNorm(16), nn.Tanh()))
    on_cpu = recorded(model, torch.optim.Adam(model.parameters()))
    model = mlp(nn.Sequential(nn.LayerNorm(16), nn.Tanh())).to(device)
    model[2].weight.register_hook(lambda gradient: gradient * 1.001)
    message = gw.dumps(recorded(model, torch.optim.Adam(model.parameters()), X.to(device)))
    found = gw.diff(on_cpu, message)
    weights = replayed_weights(gw.replay(message, device="cpu"))
    assert_has_weights(weights, model.cpu(), rtol=0, atol=1e-6)
    return found.kind, found.phase, found.module, found.op


def test_a_record_from_another_device_is_replayed_and_compared_on_the_cpu():
    assert in_fresh_process(record_on_another_device) == ("program", "backward", "2", "mul")


def test_an_argument_that_no_op_reads_is_not_saved():
    model, secret = Apply(lambda batch: batch["x"].sin()), torch.full((16,), 1234.5)
    with gw.record(model, values=True) as record:
        model({"x": X, "secret": secret})
    assert secret.numpy().tobytes() not in gw.dumps(record)
    assert [value.shape for value in gw.describe(record)[""].inputs] == [[8, 16], [16]]


def test_an_output_that_was_filled_through_views_is_recorded_as_it_was_returned():
    def fill(x):
        output = torch.zeros(2, 16)
        output[0], output[1] = x[3], x[5]
        return output

    with torch.no_grad(), gw.record(model := Apply(fill), values=True) as record:
        expected = model(X)
    assert torch.equal(gw.describe(record)[""].outputs[0].activation, expected)
    step = record._to_step()
    assert step.producers[step.outputs[0]].number == len(step.ops) - 1


def test_a_replay_outlives_its_file_and_the_weights(tmp_path):
    with gw.record(model := mlp()) as record:
        model(X)
    gw.save(record, path := tmp_path / "step.gw")
    replays = gw.replay(record), gw.replay(path)
    path.write_bytes(b"")
    model[0].weight.data.zero_()
    assert gw.diff(*replays).kind == "equal"


def test_an_op_with_no_kernel_is_an_error_that_names_it():
    def bits(x):
        return x * (x.detach().view(torch.int32) & 1)

    with pytest.raises(gw.GraphError, match=r"aten::view\.dtype in 1, cannot .* in torch\.float64"):
        gw.replay(recorded(mlp(bits)), dtype=torch.float64)
    with pytest.raises(gw.GraphError, match="cannot replay on the device 'nowhere'"):
        gw.replay(recorded(mlp()), device="nowhere")
    with pytest.raises(TypeError, match="floating-point"):
        gw.replay(recorded(mlp()), dtype=torch.int32)


calls = []


@torch.library.custom_op("replay_tests::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    calls.append(x.dtype)
    return x * 2


def test_loading_runs_no_op_and_a_custom_one_must_be_allowed():
    message = gw.dumps({"run": recorded(mlp(lambda x: x + double(x.detach())))})
    calls.clear()
    loaded = gw.loads(message)["run"]
    assert isinstance(loaded, gw.Record)
    with pytest.raises(gw.GraphError, match=r"replay_tests::double.*allow="):
        gw.replay(loaded)
    assert calls == []
    assert gw.diff(loaded, gw.replay(message, allow=[double])).kind == "equal"
    assert calls == [torch.float32]


def test_a_replay_draws_nothing_and_changes_nothing():
    model = mlp(lambda x: functional.dropout(x + torch.randn_like(x), 0.5)[torch.randperm(8)])
    record = recorded(model, torch.optim.SGD(model.parameters(), 0.1))
    before, state = gw.dumps(record), torch.get_rng_state()
    for _ in range(2):
        assert_has_weights(replayed_weights(gw.replay(record)), model)
    assert gw.dumps(record) == before
    assert_bit_equal(torch.get_rng_state(), state)


def test_a_step_after_the_block_does_not_reach_the_record():
    model = mlp()
    expected = model(X).detach()
    with gw.record(model) as record:
        output = model(X)
    output.sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    replayed = gw.describe(gw.replay(gw.dumps(record)))
    assert_bit_equal(replayed.ops[-1].outputs[0].activation, expected)


def test_a_change_that_the_record_could_not_foresee_is_an_error():
    with gw.record(model := mlp()) as record:
        model(X)
    model[2].weight.data += 1
    with pytest.raises(gw.GraphError, match=r"parameter 2\.weight has been changed"):
        gw.dumps(record)
    x = X.clone()
    with gw.record(model) as record:
        model(x).sum().backward()
        x.numpy()[0] = 0
    with pytest.raises(gw.GraphError, match="NumPy"):
        gw.replay(record)


def test_writes_through_views_and_shared_inputs_are_replayed():
    def program(flat, part):
        out = torch.empty(3, 4)
        for row in range(3):
            out[row] = part * row
            flat.mul_(2)
        torch.add(out.t_(), 1, out=(result := torch.empty(0)))
        return result + part[:, None]

    flat = torch.arange(8.0)
    part = flat[2:6]
    with gw.record() as record:
        expected = program(flat, part)
    assert_bit_equal(gw.describe(gw.replay(record)).ops[-1].outputs[0].activation, expected)


def test_a_sparse_gradient_is_replayed():
    def step():
        torch.manual_seed(0)
        model = nn.Embedding(10, 4, sparse=True)
        with gw.record(model, values=True) as record:
            model(torch.tensor([1, 2, 1])).square().sum().backward()
            torch.optim.SGD(model.parameters(), 0.1).step()
        return model, record

    model, record = step()
    assert_has_weights(replayed_weights(gw.replay(gw.dumps(record))), model)
    assert gw.diff(record, gw.replay(record, dtype=torch.float64)).kind == "rounding"


def test_what_cannot_be_recorded_still_runs_and_is_named_on_saving():
    with gw.record() as record:
        result = torch.vmap(torch.dot)(X, X) + torch.cond(X.sum() > 0, torch.sum, torch.mean, (X,))
        with pytest.raises(gw.GraphError, match="still open"):
            gw.dumps(record)
    assert result.shape == (8,)
    with pytest.raises(gw.GraphError, match="cannot be saved or replayed: it runs cond"):
        gw.dumps(record)


def test_a_record_is_freed_at_once_with_its_copies():
    gc.disable()
    try:
        with gw.record(model := mlp(), values=True) as record:
            loss = train(model)
        copies = [weakref.ref(record._to_step().stored[value]) for value in record._to_step().roles]
        del record
        assert loss.grad_fn is not None
        assert [each() for each in copies] == [None] * 7
    finally:
        gc.enable()


def test_a_loaded_record_is_no_record_of_a_graph():
    loaded = gw.loads(gw.dumps(recorded(mlp())))
    with pytest.raises(TypeError, match="record must be"):
        gw.dumps(mlp()(X), record=loaded)


def line_of(function):
    return function.__code__.co_firstlineno + 1


def root(x):
    return x.sqrt()


def root_of_zero(x):
    return x.relu().sqrt()


@pytest.mark.parametrize(("middle", "kind"), [(root, "nan"), (root_of_zero, "non-finite gradient")])
def test_a_saved_step_gives_the_findings_of_the_live_one(middle, kind):
    with gw.record(model := mlp(middle), values=True) as live:
        train(model)
    expected = gw.describe(live).findings[0]
    model = mlp(middle)
    record = recorded(model, torch.optim.Adam(model.parameters()), values=False)
    found = gw.describe(gw.replay(gw.dumps(record))).findings[0]
    assert (found.kind, found.op.name, found.op.call.path) == (kind, "sqrt", "1")
    assert (found.file, found.line) == (__file__, line_of(middle))
    assert (expected.kind, expected.op.name, expected.line) == (kind, "sqrt", found.line)


def test_a_replay_has_the_activations_and_gradients_of_the_live_record():
    record = recorded(mlp())
    live, replayed = gw.describe(record), gw.describe(gw.replay(record))
    pairs = zip(live.modules, replayed.modules, strict=True)
    for ours, theirs in list(pairs)[1:]:
        assert ours.path == theirs.path
        assert_bit_equal(theirs.outputs[0].activation, ours.outputs[0].activation)
        assert_bit_equal(theirs.outputs[0].gradient, ours.outputs[0].gradient)
    assert str(gw.describe(gw.dumps(record))).count("Linear") == 3


def test_a_nan_that_the_update_makes_is_found():
    model = mlp(Apply(lambda x: x * 0))
    record = recorded(model, torch.optim.Adam(model.parameters(), eps=0), values=False)
    assert gw.describe(gw.replay(record)).findings[0].op.name == "addcdiv_"


def test_a_recorded_graph_is_replayed_with_its_backward(tmp_path):
    with gw.record(model := mlp(nn.Sequential(nn.Dropout(0.1), Apply(root_of_zero)))) as record:
        loss = model(X).sum()
    gw.save(loss, tmp_path / "graph.gw", record=record, model=model)
    description = gw.describe(gw.replay(tmp_path / "graph.gw"))
    assert_bit_equal(description.ops[-2].outputs[0].activation, loss.detach())
    finding = description.findings[0]
    assert (finding.kind, finding.op.name, finding.op.call.path) == (
        "non-finite gradient",
        "sqrt",
        "1.1",
    )
    gw.save(loss, tmp_path / "ref.gw", record=record, model=model, weights="ref")
    with pytest.raises(gw.GraphError, match="weights are missing"):
        gw.replay(tmp_path / "ref.gw")


def test_sources_that_hold_no_single_record(tmp_path):
    record = recorded(mlp())
    gw.save(mlp()(X), tmp_path / "lifted.gw")
    with pytest.raises(gw.GraphError, match=r"lifted\.gw holds no record: save"):
        gw.replay(tmp_path / "lifted.gw")
    with pytest.raises(gw.GraphError, match="holds 2 records"):
        gw.diff(gw.dumps([record, record]), record)
    with pytest.raises(TypeError, match="record or its file"):
        gw.diff(mlp(), record)
    with pytest.raises(FileNotFoundError):
        gw.diff(tmp_path / "missing.gw", record)


def test_signatures_and_limits():
    record = recorded(mlp())
    signed = gw.dumps(record, key="key", codec="zstd")
    assert gw.diff(io.BytesIO(signed), record, key="key").kind == "equal"
    with pytest.raises(gw.FormatError, match="signature"):
        gw.replay(signed, key="other")
    for field in "ops", "tensors", "tensor_bytes", "replay_bytes":
        for function in gw.replay, gw.diff:
            with pytest.raises(gw.LimitError, match=field):
                function(signed, limits=gw.Limits(**{field: 10}))
