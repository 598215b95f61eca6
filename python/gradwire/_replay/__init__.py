"""Runs an op record. The loop is C (csrc/binding/program), and this is what it asks of Python.

A `LoadContext` (`context`) holds a reader's choices: where tensors go, and which classes and
further ops it allows. It resolves each op's name before any runs. `ops` finds the function for a
name in allowed_ops.txt, behind its check from `checks` if the kernel trusts its arguments.
gradwire's own ops are in `builtins`, `copy_slices`, `symbolic` and `traced`, and `moving` adapts
ops to another kind of device, with the equivalents in `portable`.

`budget` holds a replay to a limit of memory, and `agreement` compares its results with the
sender's.
"""
