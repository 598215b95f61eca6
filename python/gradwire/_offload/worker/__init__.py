"""`worker`: keeps tensors for `offload`'s clients, and runs their ops. It has no model's code.

The `WorkerService` (`service`) does what a request asks. A client's tensors are in its session's
`WorkerSession` (`session_state`), under numbers that mean nothing to any other session. All that
clients share is the `WeightStore` (`store`), which hands out weights that are copied when they are
written. `sources` reads weights from the worker's disk or from the hub, and `device_memory` finds
the default caps. `main` has the public function, and `child` the workers that `offload` starts.
"""
