import dataclasses
import io
import json

import pandas
import pytest
import torch
from torch import nn

import gradwire as gw
from support.compare import assert_bit_equal
from support.models import tiny_ops
from support.oracles import DESCRIBED, Reusing, Running, hooked, nodes_under


def recorded(name, **options):
    model, x = (make() for make in DESCRIBED[name])
    with gw.record(model, **options) as record:
        output = model(x)
    return model, x, record, output


def outline_of(description):
    return [
        (row["path"], row["class"], row["call"], row["input_shapes"], row["output_shapes"])
        for row in description.to_dict()["modules"]
        if description.modules[row["index"]].end is not None
    ]


@pytest.mark.parametrize("source", ["record", "tensor"])
@pytest.mark.parametrize("name", DESCRIBED)
def test_shapes_activations_and_gradients_are_those_of_hooks(name, source):
    model, x = (make() for make in DESCRIBED[name])
    torch.manual_seed(1)
    with hooked(model) as expected:
        model(x).sin().sum().backward()
    gradients = {key: item.grad for key, item in model.named_parameters()}
    model.zero_grad()
    torch.manual_seed(1)
    with gw.record(model, values=True) as record:
        output = model(x)
    output.sin().sum().backward()

    description = gw.describe(record if source == "record" else output)
    calls = {(call.path, call.number): call for call in description.modules}
    # A tensor's graph has no trace of a module that made no node.
    absent = {type(model.get_submodule(path)) for path, _ in expected.keys() - calls.keys()}
    assert absent <= (set() if source == "record" else {nn.Identity})
    for key, call in calls.items():
        assert call.class_name == type(model.get_submodule(call.path)).__name__
        assert [value.shape for value in call.inputs] == expected[key].inputs
        assert_bit_equal([value.activation for value in call.outputs], expected[key].outputs)
        assert_bit_equal([value.gradient for value in call.outputs], expected[key].gradients)
    parameters = [value for value in description.values if value.role == "parameter"]
    assert_bit_equal(
        dict(sorted((value.name, value.gradient) for value in parameters)),
        dict(sorted(gradients.items())),
    )
    assert description[""].parameter_count == sum(item.numel() for item in model.parameters())
    assert {finding.kind for finding in description.findings} <= {"dead units"}


@pytest.mark.parametrize("route", ["recorded", "lifted"])
@pytest.mark.parametrize("name", ["resnet18", "transformer", "reusing"])
def test_files_and_loaded_tensors_keep_the_outline_without_the_model(name, route, tmp_path):
    model, _, record, output = recorded(name)
    path = tmp_path / "graph.gw"
    gw.save(output, path, record=record if route == "recorded" else None, model=model)
    expected = outline_of(gw.describe(record))
    loaded = gw.load(path)
    for source in (path, str(path), path.read_bytes(), io.BytesIO(path.read_bytes()), loaded):
        description = gw.describe(source)
        assert outline_of(description) == expected
        assert {value.name for value in description[""].parameters} == {
            *dict(model.named_parameters())
        }
        assert all(value.shape is not None for value in description.values)
    assert gw.module_of(loaded.grad_fn) is None


@pytest.mark.parametrize("name", ["resnet18", "transformer", "reusing"])
def test_saved_bytes_are_what_autograd_packs(name):
    model, x, record, output = recorded(name)
    storages = {}

    def pack(tensor):
        if tensor.dim():
            storages[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(x)
    for parameter in model.parameters():
        storages.pop(parameter.untyped_storage()._cdata, None)
    expected = sum(storage.nbytes() for storage in storages.values())
    assert gw.describe(output)[""].saved_bytes == expected
    output.sum().backward()
    assert gw.describe(record)[""].saved_bytes == expected
    assert gw.describe(output)[""].saved_bytes == 0


def test_a_tensors_edges_are_those_of_its_graph():
    output = recorded("resnet18")[3]
    nodes = [node for node in nodes_under(output) if node.next_functions]
    expected = [
        (earlier.name(), node.name())
        for node in nodes
        for earlier, _ in node.next_functions
        if earlier in nodes
    ]
    data = gw.describe(output).to_dict()
    found = [
        (data["ops"][row["from"]]["node"], data["ops"][row["to"]]["node"]) for row in data["edges"]
    ]
    assert sorted(found) == sorted(expected)


def test_settings_parameters_and_call_numbers():
    model, _, record, output = recorded("reusing")
    for source in (record, output, gw.dumps(output, record=record, model=model)):
        description = gw.describe(source)
        conv = description["conv"]
        assert (
            conv.settings.items() >= {"kernel_size": [3, 3], "stride": [2, 2], "bias": True}.items()
        )
        assert (
            conv.contents[0].settings.items() >= {"kernel_size": [3, 3], "padding": [1, 1]}.items()
        )
        assert {value.name: value.count for value in conv.parameters} == {
            "conv.weight": 108,
            "conv.bias": 4,
        }
        assert description["shared"] is description["shared#1"] is not description["shared#2"]
        own = [item.name for item in description[""].contents if item in description.ops]
        assert own == ["relu", "view", "tanh", "add"]
    with pytest.raises(KeyError, match="no module call 'shared#3'"):
        description["shared#3"]


@pytest.mark.filterwarnings("ignore:tied across a cut")
def test_a_cut_costs_what_split_hands_on():
    model, x, record, _ = recorded("reusing")
    cuts = gw.describe(record).cuts
    assert list(cuts) == ["conv", "pool", "shared#1", "shared#2", "head.0"]
    stages = gw.split(model, (x,), after=list(cuts))
    for stage, expected in zip(stages, cuts.values(), strict=False):
        x = stage(x)
        assert sum(item.nbytes for item in (x.values() if isinstance(x, dict) else [x])) == expected
    assert gw.describe(stages)["conv"].outputs[0].shape[1:] == [4, 5, 5]


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.early = nn.Linear(4, 8), nn.Linear(8, 3)
        self.middle, self.last = nn.Linear(8, 8), nn.Linear(8, 2)

    def forward(self, x):
        x = self.body(x)
        early = self.early(x)
        return self.last(self.middle(x) + x), early


def test_an_early_output_crosses_each_later_cut():
    model, x = TwoHeads(), torch.ones(1, 4)
    with gw.record(model) as record:
        outputs = model(x)
    stages = gw.split(model, (x,), after=["middle"])
    expected = sum(item.nbytes for item in stages[0](x).values())
    messages = gw.dumps(outputs), gw.dumps(outputs, record=record)
    for source in (record, outputs, *messages, gw.stage(model, (x,)), stages):
        assert gw.describe(source).cuts["middle"] == expected


def test_the_parts_of_a_split_are_described_as_the_whole():
    model, x = Reusing(), torch.randn(2, 3, 10, 10)
    whole = gw.describe(gw.stage(model, (x,)))
    with pytest.warns(UserWarning, match="tied across a cut"):
        stages = gw.split(model, (x,), after=["conv", "shared#1"])
    for source in (stages, nn.Sequential(*stages), gw.dumps(stages)):
        assert str(gw.describe(source)) == str(whole)
    apart = gw.describe(gw.dumps(dict(enumerate(stages))))
    assert [call.name for call in apart.modules if not call.path] == ["#1", "#2", "#3"]


def test_each_run_of_a_training_loop_has_the_same_cuts():
    model, x = TwoHeads(), torch.ones(1, 4)
    optimizer = torch.optim.SGD(model.parameters())
    with gw.record(model) as once:
        model(x)
    with gw.record(model) as twice:
        for _ in range(2):
            model(x)[0].sum().backward()
            optimizer.step()
    description = gw.describe(twice)
    assert list(description.cuts.values()) == 2 * list(gw.describe(once).cuts.values())
    assert "profiler" not in str(description)


def test_frozen_parameters_keep_their_names_in_a_message():
    model = nn.Sequential(nn.Linear(2, 3).requires_grad_(False), nn.Linear(3, 1))
    x = torch.ones(1, 2)
    with gw.record(model) as record:
        output = model(x)
    description = gw.describe(gw.dumps(output, record=record, model=model))
    assert {value.name for value in description["0"].parameters} == {"0.weight", "0.bias"}


@pytest.mark.parametrize("values", [False, True])
def test_a_lazy_module_may_first_run_in_a_record(values):
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
    with gw.record(model, values=values) as record:
        model(torch.randn(4, 2))
    assert gw.describe(record)[""].parameter_count == sum(map(torch.numel, model.parameters()))


def test_tensors_are_found_in_dataclasses_and_beside_what_cannot_travel():
    @dataclasses.dataclass(slots=True)
    class Result:
        logits: torch.Tensor
        cache: object
        unset: int = dataclasses.field(init=False)

    model = Running(lambda x: Result(x.sum(0), object()))
    with gw.record(model) as record:
        result = model(torch.ones(2, 3, requires_grad=True))
    for source in (record, {"result": result}):
        assert [value.shape for value in gw.describe(source)[""].outputs] == [[3]]


def test_a_table_by_module_joins_a_long_run_of_ops():
    model = Running(lambda x: model.layer(x.sin().t().cos().sin()))
    model.layer = nn.Tanh()
    x = torch.ones(2, 2, requires_grad=True)
    with gw.record(model) as record:
        model(x)
    description = gw.describe(record)
    assert " ".join(str(description).splitlines()[2].split()) == "(4 ops) [2, 2] 48 B sin cos"
    assert description.to_table(ops=True).count("sin()") == 2


def test_a_stage_is_the_same_live_and_in_a_file():
    model, x, record, _ = recorded("reusing")
    stage = gw.stage(model, (x,))
    description = gw.describe(stage)
    assert gw.describe(gw.dumps({"front": stage})).to_dict() == {
        **description.to_dict(),
        "source": "message",
    }
    real = gw.describe(record)
    assert [call.name for call in description.modules] == [call.name for call in real.modules]
    for call in description.modules:
        batch, *sizes = call.outputs[0].shape
        assert (type(batch), sizes) == (str, real[call.name].outputs[0].shape[1:])
        assert call.parameter_count == real[call.name].parameter_count
    assert description["conv"].settings.items() >= {"kernel_size": [3, 3], "stride": [2, 2]}.items()
    assert description.cuts == {name: size // len(x) for name, size in real.cuts.items()}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_record_needs_no_gradients(mode):
    with mode():
        record = recorded("reusing", values=True)[2]
    description = gw.describe(record)
    assert outline_of(description) == outline_of(gw.describe(recorded("reusing")[2]))
    assert description[""].saved_bytes == 0
    assert description["head"].outputs[0].activation_statistics.max < 0


def test_without_a_record_the_rest_is_said_to_be_unknown():
    model = Reusing()
    output = model(torch.randn(2, 3, 10, 10))
    assert "unknown for 13 of the 13 ops" in str(gw.describe(output))
    description = gw.describe(output, model=model)
    found = [(call.name, call.class_name, call.inferred) for call in description.modules]
    assert found == [
        ("conv", "Conv2d", True),
        *((name, "Linear", True) for name in ("shared#1", "shared#2", "head.0")),
    ]
    assert "unknown for 6 of the 13 ops" in str(description)
    assert [call.name for call in gw.describe(gw.dumps(output, model=model)).modules] == [
        name for name, *_ in found
    ]


def test_a_write_through_a_view_is_an_edge_to_its_base():
    x = torch.ones(2, requires_grad=True)
    with gw.record() as record:
        result = torch.zeros(2, 2)
        result[0] = x.sin()
        result.sum()
    assert gw.describe(record).ops[-1].inputs[0].producer.name == "copy_"


def test_a_backward_inside_the_block_adds_no_ops_and_gradients_add_up():
    model = nn.Linear(2, 1)
    with gw.record(model, values=True) as record:
        output = model(torch.ones(1, 2))
        count = len(gw.describe(record).ops)
        gradient = torch.ones(1, 1)
        output.backward(gradient, retain_graph=True)
        output.backward(gradient)
    description = gw.describe(record)
    assert len(description.ops) == count + 1
    assert description[""].outputs[0].gradient.item() == 2


def test_keeping_values_is_no_hook():
    model, _, record, output = recorded("reusing", values=True)
    loaded = [gw.loads(gw.dumps(output, record=item, model=model)) for item in (None, record)]
    for tensor in (output, *loaded):
        tensor[0, 0].backward()
    for tensor in loaded:
        assert_bit_equal(gw.leaves(tensor)["conv.weight"].grad, model.conv.weight.grad)


def test_statistics():
    x = torch.tensor([0.0, 1.0, 2.0, 5.0, float("nan"), float("inf")])
    with gw.record(values=True) as record:
        x.clone()
    found = gw.describe(record).ops[0].outputs[0].activation_statistics
    assert (found.count, found.nans, found.infinities, found.zeros) == (6, 1, 1, 1)
    expected = 2, x[:4].std(correction=0).item(), 0, 5, x[:4].norm().item()
    assert (found.mean, found.std, found.min, found.max, found.norm) == pytest.approx(expected)
    assert sum(found.histogram) == 4


@pytest.mark.filterwarnings("ignore:.*(nested|[Ss]parse)")
def test_unusual_tensors_and_arguments():
    x = torch.ones(2, 2, requires_grad=True)
    with gw.record(values=True) as record:
        outputs = [
            x.to_sparse() * 2,
            torch.view_as_complex(x).conj() * 1j,
            x.to(torch.float8_e4m3fn),
            x[:0].relu(),
            x.to("meta").relu(),
            x.double() * 1e308,
            x.masked_fill(x > 0, float("-inf")),
            x * torch.rand(2, generator=torch.Generator()),
            torch.nested.as_nested_tensor([x, x[:1]]).relu(),
        ]
    for source in (record, outputs[:-1], outputs[-1].to_padded_tensor(0)):
        description = gw.describe(source)
        json.dumps(description.to_dict(), allow_nan=False)
        json.dumps(description.to_dict(tensors=True))
        assert "relu" in str(description)
        assert "relu" in description.to_dot()


def test_json_and_pandas_take_the_dict():
    _, _, record, output = recorded("reusing", values=True)
    output.square().sum().backward()
    data = gw.describe(record).to_dict(tensors=True)
    assert json.loads(json.dumps(data, allow_nan=False)) == data
    frames = {
        key: pandas.DataFrame(data[key]) for key in ("modules", "ops", "values", "edges", "cuts")
    }
    assert frames["modules"].set_index("name").loc["pool", "output_shapes"] == [[2, 4, 2, 2]]
    last = frames["values"].iloc[frames["ops"].iloc[-1]["outputs"][0]]
    assert last["activation_values"] == output.tolist()
    assert last["gradient_values"] == (2 * output).tolist()


def test_a_long_chain_needs_no_recursion():
    x = torch.ones(1, requires_grad=True)
    with gw.record() as record:
        output = tiny_ops(x, 3000)
    for source in (record, output, gw.dumps(output), gw.dumps(output, record=record)):
        assert len(gw.describe(source).to_dict()["edges"]) == 2999


def test_a_custom_function_is_named_in_a_file():
    class Halve(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x / 2)
        backward = staticmethod(lambda _, gradient: gradient / 2)

    output = Halve.apply(torch.ones(3, requires_grad=True)).sin()
    for source in (output, gw.dumps(output)):
        ops = gw.describe(source).ops
        assert [(op.name, op.outputs[0].shape) for op in ops] == [
            ("HalveBackward", [3]),
            ("sin", [3]),
        ]


@pytest.mark.parametrize(
    ("source", "text"),
    [(nn.ReLU(), "no topology until it runs"), (3, "not int"), (object(), "not object")],
)
def test_what_cannot_be_described(source, text):
    with pytest.raises(TypeError, match=text):
        gw.describe(source)


@pytest.mark.parametrize("source", ["record", "tensor"])
def test_a_node_leads_to_its_op(source):
    model = nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace=True), nn.Linear(3, 3), nn.Tanh())
    seen = {}
    for path, layer in model.named_children():
        layer.register_forward_hook(
            lambda _, __, y, path=path: seen.update({path: (y.grad_fn, y.detach().clone())})
        )
    with gw.record(model, values=True) as record:
        loss = model(torch.randn(2, 3)).sum()
    description = gw.describe(record if source == "record" else loss)
    for path, (node, output) in seen.items():
        op = description[node]
        assert (op.call.path, op.node) == (path, node.name())
        assert torch.equal(op.outputs[0].activation, output)
    assert (description[loss.grad_fn].name, description[loss.grad_fn].call) == ("sum", None)
    with gw.record(model):
        other = model(torch.randn(2, 3))
    with pytest.raises(KeyError, match="TanhBackward0 is the node of no op"):
        description[other.grad_fn]


class Language(nn.Module):
    def forward(self, tokens=None, answers=None, **options):
        return torch.ones(1)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda x: ((x,), {"answers": x}), "tokens"),
        (lambda x: ((), {"answers": x, "tokens": x}), "tokens"),
        (lambda x: ((), {"labels": x, "input_ids": x}), "input_ids"),
        (lambda x: (({"labels": x, "ids": x},), {}), "tokens['ids']"),
    ],
)
def test_an_input_that_is_given_twice_is_named_after_what_feeds_the_model(call, name):
    description = gw.describe(Language(), *call(torch.ones(2)))
    assert {value.name for value in description[""].inputs} == {name}
