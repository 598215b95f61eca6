"""The recorder: logs the ops of a forward pass, so that a message can hold them and their inputs.

It is a dispatch mode written in C (csrc/binding/recorder). `op_traits` tells it, once for each
overload, what the op does. `recorder` makes it a mode that torch accepts, and `record` is the
public context manager. Whatever it cannot follow invalidates the log, and the lifter takes the
graph. `private_writes` lets ops run again without changing their inputs.

The mode also feeds a module trace, which has the block's forward, backward and update as one
program. The `step_log` adds what `replay` and `diff` need, and `step_inputs` keeps that program's
inputs as they were. `unread_rows` erases what the block did not read of a data set.
"""
