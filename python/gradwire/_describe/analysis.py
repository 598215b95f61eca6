"""What follows from a network's ops: its tree, each call's totals, and the cost of each cut."""

import re
from collections import Counter
from collections.abc import Callable, Container, Iterator
from itertools import accumulate, groupby

from gradwire._describe import network as roles
from gradwire._describe.network import INPUT, PARAMETER, Call, Network, Op, Value, known_sum

SizeOf = Callable[[Value], int | None]

_PRODUCT = re.compile(r"(?:(\d{1,18})\*)?[A-Za-z_][\w.\[\]']*(?:\*[A-Za-z_][\w.\[\]']*)*")


def complete(network: Network) -> None:
    _find_constants(network)
    weights = weights_behind(network)
    _infer_calls(network, weights)
    _build_tree(network)
    _find_settings(network)
    _find_ports(network, weights)
    prices = crossing_bytes(network, bytes_of) if network.calls else []
    for call in network.calls:
        call.cut_bytes = None if call.end is None else prices[call.end - 1]


def _find_constants(network: Network) -> None:
    """Marks as constants the inputs that the model was not called with, such as literals."""
    roots = [call for call in network.calls if call.parent is None and call.inputs]
    given = {(value.dtype, str(value.shape)) for call in roots for value in call.inputs}
    for op in network.ops:
        for value in op.inputs:
            if value.role == INPUT and not value.name and not value.requires_grad:
                is_foreign = given and op.call and (value.dtype, str(value.shape)) not in given
                if is_foreign or op.name.startswith("lift_fresh"):
                    value.role = roles.CONSTANT


def weights_behind(
    network: Network, through: Container[str] = roles.REARRANGING
) -> dict[Value, Value]:
    """For each weight, each update of one and what `through` makes of it: that weight."""
    weights = {value: value for value in network.values if value.role in (PARAMETER, roles.BUFFER)}
    for op in network.ops:
        if op.inputs and op.inputs[0] in weights and (op.name in through or op.name[-1:] == "_"):
            weights.update(dict.fromkeys(op.outputs, weights[op.inputs[0]]))
    return weights


def held_weights(network: Network) -> dict[Value, Value]:
    """The values that each stage has for itself, and their weights.

    Autocast casts a weight once for all its uses, and will do so on each side of a cut. A view of a
    weight is sent like any other value.
    """
    return weights_behind(network, {"_to_copy"})


def enclosing(call: Call | None) -> Iterator[Call]:
    while call is not None:
        yield call
        call = call.parent


def _infer_calls(network: Network, weights: dict[Value, Value]) -> None:
    """Gives each unrecorded op to the module whose weights it uses, if there is just one."""
    numbers: Counter[str] = Counter()
    latest: Call | None = None
    unknown = 0
    for op in network.ops:
        used = () if op.watched else (weights.get(value) for value in op.inputs)
        paths = {item.name.rpartition(".")[0] for item in used if item and item.name}
        if len(paths) != 1:
            latest = None
            unknown += not op.watched
            continue
        path = paths.pop()
        if latest is None or latest.path != path:
            numbers[path] += 1
            class_name, settings = network.modules.get(path, (None, {}))
            latest = Call(path, class_name, numbers[path], None, settings, inferred=True)
            network.add_call(latest)
        op.call = latest
    if numbers:
        network.notes.append("Modules marked ? are inferred from the parameters that ops use.")
    if unknown:
        network.notes.append(
            f"The module is unknown for {unknown:,} of the {len(network.ops):,} ops, which did not "
            "run under gradwire.record(model)."
        )


def _build_tree(network: Network) -> None:
    """Fills in each call's contents, and its totals over the ops inside it."""
    for op in network.ops:
        (op.call or network).contents.append(op)
        for call in enclosing(op.call):
            call.ops.append(op)
    reused = {call.path for call in network.calls if call.number > 1}
    for call in network.calls:
        if call.ops:
            call.start, call.end = call.ops[0].index, call.ops[-1].index + 1
        call.saved_bytes = known_sum(op.saved_bytes for op in call.ops)
        call.flops = known_sum(op.flops for op in call.ops)
        call.parameters = list(dict.fromkeys(value for op in call.ops for value in op.parameters))
        call.reused = call.path in reused
        (call.parent or network).contents.append(call)
    for contents in (network.contents, *(call.contents for call in network.calls)):
        contents.sort(key=_position)


def _position(item: Call | Op) -> tuple[int, bool]:
    return (item.index, True) if isinstance(item, Op) else (item.start or 0, False)


def _find_settings(network: Network) -> None:
    """Adds a convolution's kernel size, and gives a layer with no settings those of its one op."""
    for op in network.ops:
        for value in op.parameters if op.name.startswith("conv") else ():
            if value.shape is not None and value.shape[2:]:
                op.settings = {"kernel_size": value.shape[2:], **op.settings}
    for call in network.calls:
        if not call.settings and len(call.contents) == 1 and isinstance(call.contents[0], Op):
            call.settings = call.contents[0].settings


def _find_ports(network: Network, weights: dict[Value, Value]) -> None:
    """Gives a call with no recorded inputs and outputs the values that cross its boundary."""
    unknown = [call for call in network.calls if not call.inputs and not call.outputs]
    inputs: dict[Call, dict[Value, None]] = {call: {} for call in unknown}
    outputs: dict[Call, dict[Value, None]] = {call: {} for call in inputs}
    for op in network.ops if inputs else ():
        around = set(enclosing(op.call))
        for value in (value for value in op.inputs if value not in weights):
            made_in = set(enclosing(value.producer.call if value.producer else None))
            for call in around - made_in:
                inputs.get(call, {})[value] = None
            for call in made_in - around:
                outputs.get(call, {})[value] = None
    for call in inputs:
        last = call.ops[-1].outputs[:1] if call.ops else []
        call.inputs, call.outputs = list(inputs[call]), list(outputs[call]) or last


def bytes_of(value: Value) -> int | None:
    """Where a stage has free sizes, each is taken as 1."""
    if value.bytes is not None or value.shape is None:
        return value.bytes
    shape = []
    for size in value.shape:
        if type(size) is not int and (product := _PRODUCT.fullmatch(size)):
            size = int(product[1] or 1)
        shape.append(size)
    return Value(shape, value.dtype).bytes


def crossing_bytes(network: Network, size_of: SizeOf) -> list[int | None]:
    """For each op, the sum of the sizes of what would cross a cut after it.

    Each run of the model is priced by itself, whatever ran before and after it.
    """
    weights = held_weights(network)
    runs: dict[Call | None, Call | None] = {None: None}
    for call in network.calls:
        is_run = call.parent is None and not call.path and not call.inferred
        runs[call] = call if is_run else runs[call.parent]
    last_uses = {value: op.index for op in network.ops for value in op.inputs}
    last_uses |= dict.fromkeys(network.outputs, len(network.ops))
    prices: list[int | None] = []
    for run, ops in groupby(network.ops, lambda op: runs[op.call]):
        prices += _prices(list(ops), run, last_uses, lambda v: 0 if v in weights else size_of(v))
    return prices


def _prices(
    ops: list[Op], run: Call | None, last_uses: dict[Value, int], size_of: SizeOf
) -> list[int | None]:
    """The bytes that cross after each op: what is made or given before it, and used later."""
    given = set(run.inputs if run else ())
    spans: dict[Value, tuple[int, int]] = {}
    for at, op in enumerate(ops):
        for value in op.inputs:
            if value.role == INPUT or (value.producer and value.producer.index < ops[0].index):
                spans[value] = spans.get(value, (0 if value in given else at,))[0], at
        for value in op.outputs:
            spans[value] = at, min(last_uses.get(value, op.index) - ops[0].index, len(ops))
    spans |= dict.fromkeys(given.intersection(run.outputs if run else ()), (0, len(ops)))
    sizes, unsized = [0] * (len(ops) + 1), [0] * (len(ops) + 1)
    for value, (start, end) in spans.items():
        if start < end:
            changes, amount = (unsized, 1) if (size := size_of(value)) is None else (sizes, size)
            changes[start] += amount
            changes[end] -= amount
    totals = zip(accumulate(sizes[:-2]), accumulate(unsized[:-2]), strict=True)
    return [*(None if unknown else size for size, unknown in totals), None]
