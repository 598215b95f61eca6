"""NumPy's arrays and scalars, whose bytes travel as a tensor."""

from collections.abc import Callable
from typing import Any

import torch

from gradwire.errors import GraphError


def reduce(value: Any) -> tuple[str, Any, torch.Tensor]:
    import numpy

    if value.dtype.hasobject or isinstance(value, numpy.ma.MaskedArray):
        raise GraphError("a NumPy array of Python objects, or with a mask, cannot travel")
    array = numpy.asarray(value)
    order: Any = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
    flat = array.ravel(order) if array.flags.writeable else array.flatten(order)
    data = flat.view(numpy.uint8) if flat.nbytes else numpy.empty(0, numpy.uint8)
    kind = "ndarray" if isinstance(value, numpy.ndarray) else "numpy_scalar"
    details = (numpy.lib.format.dtype_to_descr(array.dtype), array.shape, order)
    return kind, details, torch.from_numpy(data)


def _array(details: Any, data: torch.Tensor) -> Any:
    try:
        import numpy
    except ImportError as error:
        raise GraphError("the message holds a NumPy value, and NumPy is not installed") from error

    description, shape, order = details
    dtype = numpy.lib.format.descr_to_dtype(description)
    if dtype.hasobject:
        raise ValueError("its dtype holds Python objects")
    return numpy.ndarray(shape, dtype, buffer=data.cpu().numpy(), order=order)


BUILDERS: dict[str, Callable[[Any, Any], Any]] = {
    "ndarray": _array,
    "numpy_scalar": lambda details, data: _array(details, data)[()],
}
