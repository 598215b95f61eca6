"""`serve`: runs a module for Remotes.

The `ModuleService` (`service`) does what a request asks: a forward or a backward (`calls`), ops on
remote tensors (`remote_ops`), or a step of the server's own optimizer (`steps`).

All that the server keeps for a client is in its `SessionState` (`session_state`), and goes when the
session ends: pending graphs, the tensors behind its handles, and its own copies of buffers
(`buffers`). Clients share the module (`served`), whose modes are set for each request (`modes`),
and its weights (`weights`). A served module may hold a Remote of its own, which then acts for the
client through a `Relay`.
"""
