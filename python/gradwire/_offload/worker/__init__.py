"""`worker`: keeps tensors for `offload`'s clients, and runs their ops. It has no model's code.

Its connections, sessions and queue are those of `server`. The `WorkerExecutor` (`executor`) does
what a request asks. A client's tensors are in its session's `WorkerHoldings` (`holdings`), under
numbers that mean nothing to any other session. A batch of ops is an op record, which the replayer
in C runs. `running` finds the function for each name in it, and `devices` adapts the ops that a
client chose for its CPU.

All that clients share is the `WeightStore` (`store`), which hands out weights that are copied when
they are written. `serving` has the public function, and `child` is the worker that `offload`
starts.
"""
