"""NumPy's arrays and scalars, whose bytes travel as a tensor, and other libraries' arrays."""

import sys
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from gradwire._format import storages
from gradwire._objects.kinds import Kind
from gradwire.errors import GraphError

_LARGEST_NUMBER = 32


def _take_apart(value: Any) -> tuple[Any, torch.Tensor]:
    import numpy

    if value.dtype.hasobject or isinstance(value, numpy.ma.MaskedArray):
        raise GraphError("a NumPy array of Python objects, or with a mask, cannot travel")
    array = numpy.asarray(value)
    order: Any = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
    flat = array.ravel(order) if array.flags.writeable else array.flatten(order)
    data = flat.view(numpy.uint8) if flat.nbytes else numpy.empty(0, numpy.uint8)
    details = (numpy.lib.format.dtype_to_descr(array.dtype), array.shape, order)
    return details, torch.from_numpy(data)


def refuse_symbolic(value: Any) -> None:
    """Explains a tensor that only stands for values to come. Imports neither library."""
    if isinstance(value, getattr(sys.modules.get("keras"), "KerasTensor", ())):
        raise GraphError(
            "a symbolic Keras tensor has no values. Call the model on data to get an activation, "
            "or save the block itself with gw.stage(keras.Model(inputs, outputs), example_args)"
        )
    tensorflow = sys.modules.get("tensorflow")
    if tensorflow is not None and tensorflow.is_symbolic_tensor(value):
        raise GraphError("a tensor inside tf.function has no values yet; send it from eager code")


def _from_tensorflow(value: Any) -> torch.Tensor:
    """Converts through NumPy, because TensorFlow's DLPack export aborts on a string tensor."""
    import numpy

    array = numpy.asarray(value.numpy())
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(numpy.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _from_dlpack(value: Any) -> torch.Tensor:
    """Converts a DLPack array. It refuses a negative stride, on which torch would abort."""
    try:
        import numpy

        strides = numpy.from_dlpack(value).strides
    except Exception:  # There is no NumPy, or it lacks this device or dtype.
        strides = getattr(value, "strides", None) or ()
    if any(stride < 0 for stride in strides):
        raise ValueError("it has a negative stride; send a copy")
    return from_dlpack(value)


def from_other_library(value: Any) -> torch.Tensor | None:
    """The values of a TensorFlow tensor or of any DLPack array; None for anything else."""
    refuse_symbolic(value)
    tensorflow = sys.modules.get("tensorflow")
    try:
        if tensorflow is not None and isinstance(value, tensorflow.Tensor | tensorflow.Variable):
            return _from_tensorflow(value)
        return _from_dlpack(value) if hasattr(type(value), "__dlpack__") else None
    except Exception as error:  # Each library has its own errors.
        raise GraphError(
            f"this {type(value).__name__} has no values that a tensor can hold: {error}"
        ) from error


def _is_plain(value: Any) -> bool:
    """Whether a value holds only strings and integers, and so is safe to give to NumPy.

    NumPy would iterate over anything else, such as a huge expanded tensor, or print it.
    """
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return type(value) in (str, int)


def _array(details: Any, data: torch.Tensor) -> Any:
    try:
        import numpy
    except ImportError as error:
        raise GraphError("the message holds a NumPy value, and NumPy is not installed") from error

    if not _is_plain(details):
        raise ValueError("its dtype, shape or order is not plain data")
    description, shape, order = details
    dtype = numpy.lib.format.descr_to_dtype(description)
    if dtype.hasobject or type(shape) is not tuple:
        raise ValueError("its dtype holds Python objects, or its shape is no tuple")
    if not data.is_contiguous():
        raise ValueError("its bytes are not contiguous")
    return numpy.ndarray(shape, dtype, buffer=data.cpu().numpy(), order=order)


def _scalar(details: Any, data: torch.Tensor) -> Any:
    array = _array(details, data)
    # NumPy copies a string out of the array. It makes a view for a structured value, which is free.
    is_long_copy = array.itemsize > _LARGEST_NUMBER and array.dtype.names is None
    if is_long_copy and not storages.may_copy_out(data):
        raise ValueError("its bytes are not stored in the message, or are used twice")
    return array[()]


KINDS = Kind("ndarray", _take_apart, _array), Kind("numpy_scalar", _take_apart, _scalar)
_ARRAY, _SCALAR = KINDS


def kind_of(value: Any) -> Kind | None:
    numpy = sys.modules.get("numpy")
    if numpy is None or not isinstance(value, numpy.ndarray | numpy.generic):
        return None
    return _ARRAY if isinstance(value, numpy.ndarray) else _SCALAR
