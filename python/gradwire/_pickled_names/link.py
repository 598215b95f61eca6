"""The names under which release 1.0 pickled a `Remote`, so that those files open."""

import sys

from gradwire._serving.client.remote import Remote
from gradwire._transport.address import Address
from gradwire._transport.settings import Settings, _WithoutPrograms

__all__ = ["Address", "Remote", "Settings", "_WithoutPrograms"]

for _name in ("address", "remote", "settings"):
    sys.modules[f"{__name__}.{_name}"] = sys.modules[__name__]
