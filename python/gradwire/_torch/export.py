"""What making a stage needs of torch.export's insides."""

from collections.abc import Sequence
from typing import Any


def size_expression(size: Any) -> Any:
    """The sympy expression of a symbolic size; an int stays one."""
    return size if isinstance(size, int) else size.node.expr


def size_guards(tensors: Sequence[Any]) -> list[Any]:
    """The conditions on these fake tensors' sizes that their trace relied on, in sympy."""
    sizes = (size for tensor in tensors for size in tensor.shape if not isinstance(size, int))
    size = next(sizes, None)
    if size is None:
        return []
    environment = size.node.shape_env
    return [environment.replace(guard.expr) for guard in environment.guards]
