"""TensorFlow's eager tensors travel as values. `make test-tensorflow` runs these."""

import importlib
from pathlib import Path

import pytest
import torch

import gradwire as gw
from support.compare import assert_bit_equal
from support.processes import in_fresh_process, run_python

pytestmark = pytest.mark.tensorflow


@pytest.fixture(scope="module")
def tf():
    return importlib.import_module("tensorflow")


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int32", "int64", "bool"])
def test_tensors_and_variables_arrive_as_torch_tensors(tf, dtype):
    tensor = tf.cast(tf.reshape(tf.range(6), (2, 3)), dtype)
    expected = torch.arange(6).reshape(2, 3).to(getattr(torch, dtype))
    loaded = gw.loads(gw.dumps([tensor, tf.Variable(tensor), tensor[1, 1], tensor[:0]]))
    assert_bit_equal(loaded, [expected, expected, expected[1, 1], expected[:0]])


def test_tensors_without_values_are_explained(tf):
    with pytest.raises(gw.GraphError, match=r"inside tf\.function has no values"):
        tf.function(gw.dumps, autograph=False)(tf.ones(2))
    with pytest.raises(gw.GraphError, match=r"symbolic Keras tensor has no values.*gw\.stage"):
        gw.dumps(tf.keras.Input((4,)))
    with pytest.raises(gw.GraphError, match="has no values that a tensor can hold"):
        gw.dumps(tf.constant("text"))


def back_half(message):
    activation = gw.loads(message).requires_grad_()
    activation.sin().square().sum().backward()
    return gw.dumps(activation.grad)


def test_a_front_half_gets_the_gradient_of_one_framework(tf):
    x, weight = tf.random.normal((5, 3), seed=0), tf.Variable(tf.random.normal((3, 4), seed=1))
    with tf.GradientTape(persistent=True) as tape:
        activation = tf.tanh(x @ weight)
        loss = tf.reduce_sum(tf.sin(activation) ** 2)
    returned = gw.loads(in_fresh_process(back_half, gw.dumps(activation)))
    gradient = tape.gradient(activation, weight, tf.constant(returned.numpy()))
    torch.testing.assert_close(gradient.numpy(), tape.gradient(loss, weight).numpy())


def test_the_example_learns():
    lines = run_python(Path(__file__).parents[2] / "examples" / "tensorflow_front.py").stdout
    first, last = (float(line.split()[-1]) for line in lines.splitlines())
    assert last < first / 2
