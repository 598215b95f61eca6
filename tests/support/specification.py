"""A second writer of messages, made from docs/format.md alone. It checks nothing, so it can write
messages that are well formed and wrong.
"""

import hashlib
import hmac
import struct
from typing import Any, NamedTuple

import torch

MAGIC = b"\x89GWR\r\n\x1a\n"
STORAGES, TENSORS, OBJECT, NAMES, GRAPH, NOTES = 2, 4, 6, 8, 10, 11
REQUIRES_GRAD, HISTORY = 1, 2
GRAD_ON, GRAD_OFF, GIVEN, VIEW, KEYWORDS = 1, 2, 4, 8, 16
DTYPES = {
    torch.uint8: 0,
    torch.int32: 3,
    torch.int64: 4,
    torch.float32: 6,
    torch.float64: 7,
    torch.bool: 11,
}
LAYOUTS = [torch.strided, torch.sparse_coo, torch.sparse_csr]
CHUNK = 1 << 20


def _crc_entry(value):
    for _ in range(8):
        value = (value >> 1) ^ (0x82F63B78 if value & 1 else 0)
    return value


_CRC_TABLE = [_crc_entry(byte) for byte in range(256)]


def checksum(data):
    state = 0xFFFFFFFF
    for byte in data:
        state = _CRC_TABLE[(state ^ byte) & 0xFF] ^ (state >> 8)
    return struct.pack("<I", state ^ 0xFFFFFFFF)


def numbers(*values):
    encoded = bytearray()
    for value in values:
        while value >= 0x80:
            encoded.append(value & 0x7F | 0x80)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)


def sized(data):
    return numbers(len(data)) + data


def counted(rows):
    return numbers(len(rows)) + b"".join(rows)


class Encoded(NamedTuple):
    """A term that is already bytes."""

    data: bytes


def row(index):
    return Encoded(numbers(4, index))


def value(index):
    return Encoded(numbers(5, index))


def tagged(kind, details, contents):
    return Encoded(numbers(21) + sized(kind.encode()) + term((details, contents)))


def term(item):
    match item:
        case Encoded(data):
            return data
        case None | False | True:
            return numbers(0 if item is None else 1 + item)
        case int():
            return numbers(3, 2 * item if item >= 0 else -2 * item - 1)
        case torch.dtype():
            return numbers(6, DTYPES[item])
        case torch.layout():
            return numbers(7, LAYOUTS.index(item))
        case float():
            return numbers(9) + struct.pack("<d", item)
        case str():
            return numbers(12) + sized(item.encode())
        case bytes():
            return numbers(13) + sized(item)
        case list() | tuple():
            return numbers(16 + isinstance(item, tuple)) + counted([*map(term, item)])
        case dict():
            return numbers(20) + counted([term(key) + term(item[key]) for key in item])
    raise TypeError(item)


class Op(NamedTuple):
    name: str
    arguments: tuple
    keywords: Any = None
    given: Any = None
    results: int = 1
    flags: int = GRAD_ON


def program(ops, outputs, parameters=0):
    names = list(dict.fromkeys(op.name for op in ops))
    encoded = []
    for op in ops:
        optional = {KEYWORDS: op.keywords, GIVEN: op.given}
        present = {flag: item for flag, item in optional.items() if item is not None}
        terms = b"".join(map(term, [op.arguments, *present.values()]))
        head = numbers(names.index(op.name), op.flags | sum(present))
        encoded.append(head + terms + numbers(op.results))
    texts = [sized(name.encode()) for name in names]
    return numbers(parameters) + counted(texts) + counted(encoded) + term(outputs)


def seal(metadata, data=b"", *, version=(1, 0), flags=0, key=None):
    """The message with this metadata and data, and right sizes and checksums."""
    metadata += bytes(-len(metadata) % 64)
    flags |= key is not None
    fields = (*version, flags, len(metadata), len(data), b"sixteen bytes id", 0)
    header = MAGIC + struct.pack("<HHIQQ16sQ", *fields) + checksum(metadata)
    body = header + checksum(header) + metadata + data
    trailer = b"".join(checksum(data[at : at + CHUNK]) for at in range(0, len(data), CHUNK))
    if key is not None:
        trailer += hmac.digest(key, body + trailer, hashlib.sha256)
    return body + trailer + checksum(trailer)


def unseal(message):
    """A message's metadata and data."""
    metadata_size, data_size = struct.unpack_from("<QQ", message, 16)
    return message[64 : 64 + metadata_size], message[64 + metadata_size :][:data_size]


def sections_of(metadata):
    def number():
        nonlocal position
        total = shift = 0
        while True:
            byte, position = metadata[position], position + 1
            total, shift = total | (byte & 0x7F) << shift, shift + 7
            if byte < 0x80:
                return total

    sections, position = {}, 0
    while position < len(metadata) and metadata[position]:
        tag, size = number(), number()
        sections[tag] = metadata[position : position + size]
        position += size
    return sections


class Writer:
    """Each method that adds a tensor returns the term that refers to it."""

    def __init__(self):
        self.storages, self.tensors, self.data = [], [], b""

    def storage(self, size, content=None, *, codec=0):
        blocks = []
        if content:
            blocks.append(numbers(1, 0, codec, len(content), 0, size, 0))
            self.data += bytes(-len(self.data) % 64) + content
        self.storages.append(numbers(size) + sized(b"") + counted(blocks))
        return len(self.storages) - 1

    def _add(self, encoded):
        self.tensors.append(encoded)
        return row(len(self.tensors) - 1)

    def view(self, storage, sizes, strides, offset=0, *, dtype=torch.float32, flags=0, links=()):
        head = numbers(flags, DTYPES[dtype], 0, len(sizes))
        return self._add(head + numbers(*sizes, *strides, storage, offset, *links))

    def tensor(self, values, flags=0):
        if values.layout != torch.strided:
            return self._whole_sparse(values.detach(), flags)
        values = values.detach().contiguous()
        storage = self.storage(values.nbytes, values.numpy().tobytes())
        return self.view(storage, values.shape, values.stride(), dtype=values.dtype, flags=flags)

    def _whole_sparse(self, values, flags):
        if values.is_sparse:
            parts = values._indices(), values._values()
        else:
            parts = values.crow_indices(), values.col_indices(), values.values()
        first = len(self.tensors)
        for part in parts:
            self.tensor(part)
        rows = range(first, len(self.tensors))
        return self.sparse(LAYOUTS.index(values.layout), values.shape, rows, flags)

    def sparse(self, layout, sizes, parts, flags=0):
        return self._add(numbers(flags, DTYPES[torch.float32], layout, len(sizes), *sizes, *parts))

    def message(self, obj, sections=None, **options):
        tables = {STORAGES: counted(self.storages), TENSORS: counted(self.tensors)}
        contents = {**tables, OBJECT: term(obj), **(sections or {})}
        metadata = b"".join(numbers(tag) + sized(contents[tag]) for tag in sorted(contents))
        return seal(metadata, self.data, **options)

    def graph(self, ops, output=0, like=None):
        """A message of one tensor, whose place the lifted graph's value `output` takes."""
        root = self.tensor(torch.zeros(()) if like is None else like, HISTORY)
        outputs = {len(self.tensors) - 1: value(output)}
        return self.message(root, {GRAPH: numbers(0) + program(ops, outputs)})
