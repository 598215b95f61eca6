"""`offload`: modules whose Python runs here, and whose tensors and ops are on a worker.

`offloading` has the public names. It moves the modules' parameters and buffers (`weights`), each of
which stays the same object and becomes a `WorkerTensor` (`tensor`). Nothing else knows that the
modules have moved: an op goes to the worker because one of its arguments is there.

The callback in C queues such an op by a plan (`plans`), which a meta kernel gives. `routes` says
which ops can have one, and `placement` runs the others: those with an argument at home, which is
copied once (`uploads`), those whose results depend on data, and those that a worker may not run.
The `WorkerProxy` (`proxy`) sends the queue in batches as it fills, and waits only for a value.

Autograd and optimizers stay here. Values come home at the last module's output (`hooks`), and
gradients at each tensor from home that a far op has read (`homecoming`). `optimizers` keeps an
optimizer's state beside its parameters, `unsaved` keeps the buffers that a checkpoint lacks,
`assignments` watches what was assigned to a weight's `.data`, and `recalling` brings everything
home.
"""
