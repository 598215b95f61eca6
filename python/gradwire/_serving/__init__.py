"""`serve` and `Remote`: a module that runs on a server, as part of a client's model.

The `client` has the served module's tree, with remote tensors for its parameters. The `server` runs
its forward and backward, and the ops that the client's optimizer issues on those tensors. Both read
the module's `description`. `arguments` carries a call's changes to containers back to the caller,
and `spawn` makes both sides, with the server in a child process.
"""
