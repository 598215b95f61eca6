"""Remote tensors: tensors whose values are on a server.

A `RemoteTensor` has a shape and a handle. To torch it is a CPU tensor, and autograd treats it as
any other. Below autograd, each op on it reaches a callback in C (csrc/binding/remote), which
appends the op to the server's queue and returns new remote tensors at once. The queue is sent as an
op record when a value is needed, before a call, and at the end of an optimizer's step.

`dispatch` takes what the callback cannot queue as it stands, such as an op with tensors at home,
and hands it to a server's proxy.

For a served module, `operators` lists what its server runs, `plans` tells the callback what an op's
results will be like, and `placement` decides where the other ops run. A worker runs more, by the
rules in `offload`, and `worker_ops` has what its two sides agree on.
"""
