"""Remote tensors: tensors whose values are on a server.

A `RemoteTensor` has a shape and a handle. To torch it is a CPU tensor, and autograd treats it as
any other. Below autograd, each op on it reaches a callback in C (csrc/binding/remote), which
appends the op to the server's queue and returns new remote tensors at once. The queue is sent as an
op record when a value is needed, before a call, and at the end of an optimizer's step.

`operators` lists what a server runs. `plans` tells the callback what an op's results will be like.
`placement` takes what the callback cannot queue as it stands: ops with tensors at home, and ops
that are not on the list, which fetch their arguments and run here.
"""
