"""Keras 3 on its torch backend."""

import os

import pytest
import torch

import gradwire as gw
from support.compare import assert_bit_equal, backpropagate
from support.processes import in_fresh_process

os.environ["KERAS_BACKEND"] = "torch"


@pytest.fixture(scope="module")
def keras():
    import keras

    return keras


def convolution_block(keras, channels, *more):
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input((8, 8, channels)),
            layers.Conv2D(4, 3, padding="same"),
            layers.BatchNormalization(),
            layers.ReLU(),
            *more,
        ]
    )


def train(forward, parameters, batches):
    optimizer = torch.optim.SGD(parameters, lr=0.1)
    torch.manual_seed(1)
    for batch in batches:
        optimizer.zero_grad()
        backpropagate(forward(batch))
        optimizer.step()


def unfreeze_and_train(directory, batches):
    first, second = (gw.load(directory / name) for name in ("first.gw", "second.gw"))
    frozen_output = first(batches[0])
    model = torch.nn.Sequential(first, second).requires_grad_().train()
    train(model, model.parameters(), batches)
    return frozen_output, gw.merge([first]), gw.merge([second])


def test_a_block_is_frozen_moved_unfrozen_and_trained_with_another(keras, tmp_path):
    layers = keras.layers
    first = convolution_block(keras, 3)
    second = convolution_block(keras, 4, layers.Dropout(0.5), layers.Flatten(), layers.Dense(2))
    first.trainable = False
    gw.save(gw.stage(first, (torch.randn(2, 8, 8, 3),)), tmp_path / "first.gw")
    gw.save(gw.stage(second, (torch.randn(2, 8, 8, 4),)), tmp_path / "second.gw")
    assert not first.trainable_weights
    batches = [torch.randn(size, 8, 8, 3) for size in (5, 1, 3)]

    frozen_output, *trained = in_fresh_process(unfreeze_and_train, tmp_path, batches)

    assert not frozen_output.requires_grad
    assert_bit_equal(frozen_output, first(batches[0]))
    first.trainable = True
    weights = [weight.value for weight in first.trainable_weights + second.trainable_weights]
    train(lambda x: second(first(x, training=True), training=True), weights, batches)
    for block, state in zip((first, second), trained, strict=True):
        assert_bit_equal(state, dict(block.state_dict()))
        block.load_state_dict(state)


def gradients_at_the_receiver(message):
    activation = gw.loads(message)
    backpropagate(activation)
    return {name: leaf.grad for name, leaf in gw.leaves(activation).items()}


def test_an_activation_crosses_with_its_graph(keras):
    block = convolution_block(keras, 3)
    with gw.record(block) as record:
        activation = block(torch.randn(2, 8, 8, 3), training=True)
    message = gw.dumps(activation, record=record, model=block)
    received = in_fresh_process(gradients_at_the_receiver, message)
    backpropagate(activation)
    expected = {name: each.grad for name, each in block.named_parameters() if each.requires_grad}
    assert len(expected) == 4
    assert_bit_equal(received, expected)


def test_a_symbolic_tensor_is_explained(keras):
    symbolic = keras.layers.ReLU()(keras.Input((4,)))
    with pytest.raises(gw.GraphError, match=r"obj\['h'\].*no values.*gw\.stage"):
        gw.dumps({"h": symbolic})
    with pytest.raises(gw.GraphError, match="no values"):
        gw.stage(convolution_block(keras, 3), (symbolic,))


def always_drops(keras):
    inputs = keras.Input((4,))
    normal = keras.layers.BatchNormalization()(inputs)
    return keras.Model(inputs, keras.layers.Dropout(0.5)(normal, training=True))


def trains_by_default(keras):
    class Scaled(keras.layers.Layer):
        def call(self, x, training=True):
            return x * (2 if training else 3)

    return Scaled()


def normalizes(keras):
    return keras.Sequential([keras.Input((4,)), keras.layers.BatchNormalization()])


@pytest.mark.parametrize("make", [normalizes, always_drops, trains_by_default])
def test_a_new_stage_computes_what_a_call_of_the_block_does(keras, make):
    block, x = make(keras), torch.randn(5, 4)
    block(x)
    stage = gw.loads(gw.dumps(gw.stage(block, (x,), free=())))
    for options in ({}, {"training": True}, {"training": False}):
        if options:
            stage.train(options["training"])
        torch.manual_seed(1)
        expected = block(x, **options)
        torch.manual_seed(1)
        assert_bit_equal(stage(x).detach(), expected.detach())


def nested_model(keras):
    layers, inputs = keras.layers, keras.Input((4,))
    inner = [layers.Dense(3, name="dense"), layers.BatchNormalization(name="norm")]
    inner.append(layers.ReLU(name="relu.1"))
    hidden = keras.Sequential(inner, name="block")(layers.Dense(4, name="first")(inputs))
    return keras.Model(inputs, layers.Dense(2, name="last")(hidden))


def test_layers_are_modules_under_their_own_names(keras):
    model, x = nested_model(keras), torch.randn(5, 4)
    with gw.record(model) as record:
        y = model(x)
    last = model.get_layer("last")
    assert gw.module_of(y.grad_fn) is last
    assert gw.module_of(torch.autograd.graph.get_gradient_edge(last.bias.value).node) is last
    message = gw.dumps(y, model=model)
    assert gw.module_of(gw.loads(message, model=model).grad_fn) is last
    for source in record, y, message:
        paths = [call.path for call in gw.describe(source).modules]
        assert paths[:3] + paths[-1:] == ["", "first", "block", "last"]
        assert paths[3:-1] == ["block.dense", "block.norm", "block.relu_1"]
    description = gw.describe(model, (x,))
    assert [each.name for each in description["last"].parameters] == ["last.kernel", "last.bias"]
    assert description[""].inputs[0].name == "inputs"


def test_a_model_is_split_after_its_layers(keras):
    model, batches = nested_model(keras), [torch.randn(5, 4) for _ in range(2)]
    with pytest.raises(ValueError, match=r"its children are .*first, block, last"):
        gw.split(model, batches[0], after=["second"])
    stages = gw.split(model, batches[0], after=["first", "block.dense"])
    chain = torch.nn.Sequential(*(gw.loads(gw.dumps(each)) for each in stages))
    assert [len(list(each.parameters())) for each in chain] == [2, 2, 4]
    assert_bit_equal(chain(batches[0]).detach(), model(batches[0]).detach())
    train(chain.train(), chain.parameters(), batches)
    weights = [weight.value for weight in model.trainable_weights]
    train(lambda x: model(x, training=True), weights, batches)
    merged = gw.merge(chain)
    assert_bit_equal({name: merged[name] for name in model.state_dict()}, dict(model.state_dict()))
    model.load_state_dict(merged)


def test_a_subclassed_model_with_a_list_and_a_torch_layer(keras):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.encoder = keras.layers.Dense(3, name="own")
            self.blocks = [keras.layers.Dense(3, name="same"), keras.layers.ReLU(name="same")]
            self.head = torch.nn.Linear(3, 2)

        def call(self, x):
            return self.head(self.blocks[1](self.blocks[0](self.encoder(x))))

    model, x = Model(), torch.randn(5, 4)
    model(x)
    for name in "encoder", "own", "same_":
        chain = torch.nn.Sequential(*gw.split(model, x, after=[name], free=()))
        assert_bit_equal(chain(x).detach(), model(x).detach())
    outer = torch.nn.Sequential(model, torch.nn.Identity())
    outer[1].owner = outer
    paths = [call.path for call in gw.describe(outer, (x,)).modules]
    assert paths == ["", "0", "0.encoder", "0.same", "0.same_", "0.head", "0.head.module", "1"]


@pytest.mark.parametrize(
    "rule",
    [{"kernel_regularizer": "l2"}, {"activity_regularizer": "l1"}, {"bias_constraint": "non_neg"}],
)
def test_regularizers_and_constraints_are_left_out_with_a_warning(keras, rule):
    block = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, name="ruled", **rule)])
    x = torch.randn(5, 4)
    with pytest.warns(UserWarning, match="leaves out the Keras regularizers .*ruled"):
        stage = gw.stage(block, x, free=())
    assert_bit_equal(stage(x).detach(), block(x).detach())
