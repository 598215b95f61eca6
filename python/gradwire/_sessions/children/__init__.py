"""Servers in child processes, for `spawn` and for `offload` with no address.

The caller (`process`) starts an interpreter on `launcher.py`, which needs nothing installed. That
forks. One half imports the server, and the other stays as its guard: it reports how the server
ended, and ends it once the caller has closed its pipe or died.
"""
