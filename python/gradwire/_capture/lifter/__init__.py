"""The lifter: reads a backward graph back as the forward ops that would make the same nodes.

The walk is C (csrc/binding/lifter), and `lifter` answers what it asks on the way. A native node is
read by a plan (`plans`), and `adjustments` finds the fields that Python cannot read. `view_writes`
reads the node of an in-place op on a view through the one that it holds. Any other node is called
on stand-in gradients (`calling`), and the ops of its backward travel (`tracing`). That runs the
user's code, so `guard` keeps its changes private, with `private_draws` for torch's generators.
`unpacking` caches what a user's unpack hook returns, for the sender's own backward.
"""
