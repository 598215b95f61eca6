"""The ops on plain numbers that a program with free sizes can run, and torch's names for them."""

import math
import operator
from typing import Any

import torch


def _choose(condition: bool, first: Any, second: Any) -> Any:
    return first if condition else second


ARITHMETIC_OPS: dict[str, tuple[Any, ...]] = {
    "gw::absolute": (operator.abs, "Abs"),
    "gw::add": (operator.add, "Add"),
    "gw::and": (operator.and_, "And"),
    "gw::ceiling": (math.ceil, "CeilToInt", "ceiling"),
    "gw::choose": (_choose, torch.sym_ite),
    "gw::divide": (operator.truediv, "IntTrueDiv", "FloatTrueDiv"),
    "gw::equal": (operator.eq, "Equality"),
    "gw::float": (float, torch.sym_float, "ToFloat"),
    "gw::floor": (math.floor, "FloorToInt", "floor"),
    "gw::floor_divide": (operator.floordiv, "FloorDiv", "CleanDiv"),
    "gw::greater": (operator.gt, "StrictGreaterThan"),
    "gw::greater_equal": (operator.ge, "GreaterThan"),
    "gw::less": (operator.lt, "StrictLessThan"),
    "gw::less_equal": (operator.le, "LessThan"),
    "gw::maximum": (max, torch.sym_max, "Max"),
    "gw::minimum": (min, torch.sym_min, "Min"),
    "gw::modulo": (operator.mod, "Mod", "PythonMod"),
    "gw::multiply": (operator.mul, "Mul"),
    "gw::negate": (operator.neg,),
    "gw::not": (operator.not_, torch.sym_not, "Not"),
    "gw::not_equal": (operator.ne, "Unequality"),
    "gw::or": (operator.or_, "Or"),
    "gw::power": (operator.pow, math.pow, "Pow", "PowByNatural", "FloatPow"),
    "gw::round": (round, "RoundToInt"),
    "gw::square_root": (math.sqrt, torch.sym_sqrt, "OpaqueUnaryFn_sqrt"),
    "gw::subtract": (operator.sub,),
    "gw::sum": (sum, torch.sym_sum),
    "gw::truncate": (math.trunc, torch.sym_int, "TruncToInt"),
}
"""The first item of each row is the function that computes the op. The others are functions that an
exported graph may call in its place, and the names of its classes in a size's sympy expression."""
