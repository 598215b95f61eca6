"""`offload`: modules whose Python runs here, and whose tensors and ops are on a worker.

`offload` and `pretrained` have the public names, and `connecting` finds the worker. `offload` moves
the modules' parameters and buffers (`weights`), each of which stays the same object and becomes a
remote tensor. Nothing else knows that the modules have moved: an op goes to the worker because one
of its arguments is there. The `WorkerProxy` (`proxy`) sends those ops in batches as they are
issued, so both sides work at once.

Autograd and optimizers stay on the client. The modules' `hooks` mark their outputs and the entries
of their state dicts, from which the client computes. `nonpersistent_buffers` keeps the buffers that
a checkpoint lacks, `stored_weights` gets weights that the worker has or reads, and `recall` brings
everything back. `worker` is the other side.
"""
