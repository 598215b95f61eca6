"""What a message holds and discloses, from its metadata alone."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from gradwire import _C
from gradwire._contract import NameRow
from gradwire._format import codecs, folders, outline, steps
from gradwire._format.inspection import checkpoints, listings, records

_LONGEST_DEVICE = 64

ROLES = {
    "value": "the tensors of the object",
    "gradient": "their .grad, and that of leaves",
    "weight": "parameters",
    "input": "data, labels and buffers; without a record, also see saved",
    "saved": "what autograd saved for backward: inputs and activations",
    "draw": "random draws, such as dropout masks",
}


def _checkpoint_roles(message: _C.Message, found: Iterable[tuple[int, str]]) -> dict[int, str]:
    """The role of each storage that a checkpoint's object accounts for."""
    by_storage = []
    for row, role in checkpoints.leading_roles(found).items():
        if 0 <= row < message.counts.tensors:
            rows = message.tensor(row).parts or [row]
            by_storage += [(message.tensor(each).storage, role) for each in rows]
    return checkpoints.leading_roles(by_storage)


def _storage_summary(
    message: _C.Message, storage: int, role: str | None
) -> tuple[str | None, list[str], int]:
    """A storage's device, roles and stored size."""
    if storage == _C.NO_ROW:
        return None, [], 0
    _, device, blocks = message.storage(storage)
    roles = sorted({role or block.role for block in blocks})
    return device[:_LONGEST_DEVICE], roles, sum(block.stored_size for block in blocks)


def _tensor_rows(
    message: _C.Message, paths: dict[int, str], known: dict[int, str]
) -> list[dict[str, Any]]:
    names: dict[int, NameRow] = {}
    for entry in message.names():
        names.setdefault(entry.row, entry)
    flagged = message.flagged(True)
    anchored = {item.row for item in flagged if item.anchor != _C.NO_ROW}
    owners = {item.grad: item.row for item in flagged if item.grad != _C.NO_ROW}
    rows = []
    counted: set[int] = set()
    held: dict[int, tuple[str | None, list[str], int]] = {}
    for row in range(message.counts.tensors):
        sent, named = message.tensor(row), names.get(row)
        if row in anchored and not (named or sent.in_object):
            continue  # It is a view of a leaf, which has a row of its own.
        is_first = sent.storage not in counted
        if sent.storage not in held:
            held[sent.storage] = _storage_summary(message, sent.storage, known.get(sent.storage))
        device, roles, stored_size = held[sent.storage]
        if not (roles or named or sent.in_object):
            continue  # It is a placeholder of zeros, for a value that no gradient needs.
        rows.append(
            {
                "row": row,
                "path": paths.get(row),
                "name": None if named is None else named.name,
                "grad_of": owners.get(row),
                "shape": list(sent.sizes),
                "dtype": sent.dtype,
                "layout": sent.layout,
                "device": device,
                "requires_grad": bool(sent.flags & (_C.TENSOR_REQUIRES_GRAD | _C.TENSOR_HISTORY)),
                "by_reference": named is not None and bool(named.digest),
                "roles": roles,
                # If tensors share memory, its bytes are counted for the first of them.
                "bytes": stored_size if is_first else 0,
            }
        )
        counted.add(sent.storage)
    return rows


def summarize(
    message: _C.Message, header: bytes, row_roles: Iterable[tuple[int, str]] | None = None
) -> dict[str, Any]:
    """Summarizes one message, as `gradwire inspect --json` prints it.

    Pass `row_roles` for a data file of a checkpoint's folder, since its tensors' roles are in
    another file.
    """
    size, signed, version = _C.read_header(header)
    obj = listings.object_of(message)
    members = checkpoints.member_names(obj)
    if members is not None:
        row_roles = checkpoints.roles_by_row(obj)
    known = _checkpoint_roles(message, row_roles or ())
    roles = ROLES if row_roles is None else checkpoints.ROLES | ROLES
    recorded, titles = list(steps.listed_in(obj)), {}
    for step in recorded:
        roles = roles | records.ROLES
        for row, role, title in records.tensors_of(step):
            known[message.tensor(row).storage], titles[row] = role, title
    stored, decoded = dict.fromkeys(roles, 0), dict.fromkeys(roles, 0)
    used_codecs = set()
    for storage in range(message.counts.storages):
        for role, codec, block_size, stored_size in message.storage(storage).blocks:
            stored[known.get(storage, role)] += stored_size
            decoded[known.get(storage, role)] += block_size
            used_codecs.add(codecs.NAMES_BY_NUMBER[codec])
    found = list(listings.walk(obj))
    paths = {term.details: path for path, term in reversed(found) if term.kind == "tensor"}
    graph = message.listing(_C.SECTION_GRAPH, lambda *_: None)
    programs = [term.details for _, term in found if term.kind == "program"]
    ops = Counter(op.name for program in [graph, *programs] if program for op in program.ops)
    notes = outline.read_notes(message)
    outlines = [each.outline for each in (notes, *recorded) if each is not None]
    modules = [row for each in outlines for row in each.modules]
    return {
        "size": size,
        "version": "{}.{}".format(*version),
        "signed": signed,
        "id": None if message.id == _C.NO_ID else message.id.hex(),
        "graph": message.capture_method,
        "checkpoint": members,
        "part_of_folder": folders.is_part(obj),
        "stages": [path for path, term in found if listings.is_stage(term)],
        "records": list(map(records.summary_of, recorded)),
        "codecs": sorted(name for name in used_codecs if name is not None),
        "bytes": {**stored, "metadata": size - sum(stored.values())},
        "decoded_bytes": decoded,
        "tensors": _tensor_rows(message, paths | titles, known),
        "ops": dict(ops.most_common()),
        "modules": [
            {"path": path, "class": class_name, "settings": listings.as_json(settings)}
            for path, class_name, settings, _ in modules
        ],
    }


def add_up(summaries: list[dict[str, Any]]) -> dict[str, Any]:
    """Adds up the summaries of several messages. Other fields are taken from the first."""
    whole = summaries[0] | {
        "size": sum(each["size"] for each in summaries),
        "signed": all(each["signed"] for each in summaries),
        "graph": next((each["graph"] for each in summaries if each["graph"]), None),
        "stages": [path for each in summaries for path in each["stages"]],
        "records": [record for each in summaries for record in each["records"]],
        "codecs": sorted({name for each in summaries for name in each["codecs"]}),
    }
    for key in ("bytes", "decoded_bytes", "ops"):
        total: Counter[str] = Counter()
        for each in reversed(summaries):  # A data file has a checkpoint's roles, in their order.
            total.update(each[key])
        whole[key] = dict(total)
    return whole


def join_appended(summaries: list[dict[str, Any]]) -> dict[str, Any]:
    """One summary for the messages of a file, whose tensors are joined as `gw.open` joins them.

    The copies of a tensor that only the graphs need, such as a weight, count in one row.
    """
    if len(summaries) == 1:
        return summaries[0]
    tensors: dict[tuple[Any, ...], dict[str, Any]] = {}
    for tensor in (row for summary in summaries for row in summary["tensors"]):
        path, shape = tensor["path"], tensor["shape"]
        key = path or tensor["row"], tensor["dtype"], len(shape), *shape[1 if path else 0 :]
        first = tensors.setdefault(key, tensor)
        if first is not tensor:
            first["bytes"] += tensor["bytes"]
            if path and shape:
                first["shape"][0] += shape[0]
    return add_up(summaries) | {"tensors": list(tensors.values()), "messages": len(summaries)}
