"""Arrays of other libraries travel as values."""

import numpy
import pytest
import torch

import gradwire as gw
from support.compare import assert_bit_equal


class Foreign:
    """Offers nothing but the DLPack protocol."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


def test_a_dlpack_array_arrives_as_a_tensor():
    array = numpy.arange(12, dtype=numpy.int16).reshape(3, 4)
    loaded = gw.loads(gw.dumps({"whole": Foreign(array), "part": [Foreign(array.T[1:])]}))
    expected = torch.tensor(array)
    assert_bit_equal(loaded, {"whole": expected, "part": [expected.T[1:]]})


def test_a_dlpack_array_that_gives_no_values_is_named():
    with pytest.raises(
        gw.GraphError, match=r"obj\[0\].*Foreign has no values that a tensor can hold"
    ):
        gw.dumps([Foreign(numpy.array(["text"]))])
    with pytest.raises(gw.GraphError, match="negative stride"):
        gw.dumps(Foreign(numpy.arange(4)[::-1]))


def test_a_module_is_pointed_to_stages():
    with pytest.raises(gw.GraphError, match=r"make a stage of it with gw\.stage"):
        gw.dumps(torch.nn.ReLU())
