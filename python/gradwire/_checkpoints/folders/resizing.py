"""Makes one rank's description of those that all the ranks saved."""

from typing import Any

from gradwire._checkpoints import layout, missing_classes, ranks
from gradwire._messages.encoding import encode
from gradwire.errors import GraphError

_OTHER_DRAWS = "their random states cannot carry over, so later random draws will differ"
_SHARDED_EXTRA = (
    "extra holds a DTensor, which cannot be resharded. Load the checkpoint on as many ranks as "
    "saved it, or take its weights with `gradwire convert`"
)


def fit(saved: list[dict[str, Any]], rank: int, size: int) -> dict[str, Any]:
    """The checkpoint for rank `rank` of `size`, with "notes" on what could not carry over."""
    checkpoint, notes = saved[rank if size == len(saved) else 0], list[ranks.Note]()
    for name, member in checkpoint["members"].items():
        members = [each["members"].get(name, {}) for each in saved]
        for key, insides in member.get("insides", {}).items():
            if insides.get("partitioned"):
                shares = [each["insides"][key] for each in members]
                whole = {owner: x for share in shares for owner, x in share["state"].items()}
                for share in shares:
                    share["state"] = whole
        if size != len(saved):
            notes += _fit_member(name, members, name in checkpoint.get("local", ()))
    if size == len(saved):
        return checkpoint
    if "extra" in checkpoint.get("local", ()):
        checkpoint["extra"] = missing_classes.Unbuilt(GraphError(_SHARDED_EXTRA))
    elif _differ([each["extra"] for each in saved]):
        notes.append(("state", "extra differed between them, and is rank 0's"))
    checkpoint["random"] = saved[rank]["random"] if rank < len(saved) else None
    notes.append(("random", _OTHER_DRAWS))
    opening = f"the checkpoint was saved by {len(saved)} ranks, and is loaded by {size}: "
    return checkpoint | {"notes": [(part, opening + note) for part, note in notes]}


def _differ(values: list[Any]) -> bool:
    if missing_classes.first_in(values) is not None:
        return False  # Loading these values is an error anyway.
    return len({encode(each, graph=False, replies=False).to_bytes() for each in values}) > 1


def _fit_member(name: str, members: list[dict[str, Any]], is_local: bool) -> list[ranks.Note]:
    member, part, notes = members[0], layout.part_of(name), list[ranks.Note]()
    member.pop("synchronized", None)
    member.pop("bucket_orders", None)
    if is_local or not all(members):
        member["problem"] = "each rank saved a part of it that cannot be resharded"
        return []
    loose = [[gradient for _, gradient in each.get("loose", {}).values()] for each in members]
    if _differ([[x.get("gradients"), x.get("attributes")] for x in members]) or _differ(loose):
        for each in members:
            ranks.drop_gradients(each)
        notes.append(("grads", f"the gradients of {name} differed between them, and are dropped"))
    if member["kind"] != "module":
        if _differ(members):
            notes.append((part, f"{name} differed between them, and is rank 0's"))
        return notes
    states = [each["state_dict"] for each in members]
    names = dict.fromkeys(key for state in states for key in state)
    differing = [key for key in names if _differ([state.get(key) for state in states])]
    if weights := [key for key in differing if any(key in each["gradients"] for each in members)]:
        member["problem"] = f"the ranks had other values or none for {weights[0]}"
    elif differing:
        notes.append((part, f"{', '.join(differing[:4])} differed between them, and is rank 0's"))
    return notes
