"""`serve`: runs a module for Remotes.

A thread for each connection reads requests (`sessions`) and hands them to the `RequestQueue`, which
runs one at a time. If nothing is ahead of a request, the thread that read it runs it. Training
calls also wait for their client's turn (`turns`). An `Executor` (`interface`) does what a request
asks: here the `ModuleExecutor`, and in `worker` another.

All that the server keeps for a client is in that session's `Holdings`, and goes when the session
ends: pending graphs, the tensors behind its handles (`handles`), gradients for a manual step
(`ledger`) and its own copies of buffers (`buffers`). What clients share is the module (`served`),
whose modes are set for each request (`modes`), and its weights (`weights`).
"""
