"""For mypy: the implementations of the contract's Protocols that no signature in _C.pyi mentions.

The extension imports these modules by name, and tells these streams by their lack of a descriptor.
"""

from gradwire import _contract
from gradwire._format import devices, zstd
from gradwire._transport.group import GroupStream
from gradwire._transport.streams import TlsStream

zstd_module: _contract.ZstdModule = zstd
devices_module: _contract.DevicesModule = devices
streams: list[type[_contract.PythonStream]] = [GroupStream, TlsStream]
