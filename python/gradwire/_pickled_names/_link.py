"""The names under which release 2.0 pickled a `Remote` and an offloaded module's hooks."""

import sys

from gradwire._offload.hooks import IdleHook
from gradwire._serving.client.remote import Remote

__all__ = ["IdleHook", "Remote"]

for _name in ("client", "client.remote", "offload", "offload.hooks"):
    sys.modules[f"{__name__}.{_name}"] = sys.modules[__name__]
