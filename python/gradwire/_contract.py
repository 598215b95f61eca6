"""The contract between the extension and Python: what C calls, and the tuples that the two pass.

Each Protocol is an object whose methods C calls by name. `_C.pyi` uses them in its signatures, so
mypy holds the Python classes to them. C lists the fields of each NamedTuple in the same order,
and checks that on import. csrc/binding/python/contract.h lists the names that
C uses, and tests/test_contract.py holds the two files to each other. Flags and other numbers are
defined in C, and are constants of `_C`.

The extension imports this module, so it imports neither the extension nor torch.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from gradwire.limits import Limits as Limits

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from gradwire import _C

# torch gives these no types that a checker can use.
Node = Any
"""An autograd node, such as a tensor's `grad_fn`."""
Overload = Any
"""An operator, such as `torch.ops.aten.add.Tensor`."""


# A message's header and tables. docs/format.md has their meaning.


class Header(NamedTuple):
    size: int
    """Of the whole message."""
    is_signed: bool
    version: tuple[int, int]


class Counts(NamedTuple):
    storages: int
    tensors: int
    ops: int


class TensorRow(NamedTuple):
    flags: int
    dtype: str
    layout: str
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    storage: int
    """NO_ROW for a sparse tensor, which has `parts` instead."""
    offset: int
    parts: tuple[int, ...]
    in_object: bool


class FlaggedRow(NamedTuple):
    """A tensor that is more than strided values. Its links are rows, or NO_ROW."""

    row: int
    flags: int
    grad: int
    base: int
    anchor: int
    is_sparse: bool


class BlockRow(NamedTuple):
    role: str
    codec: int
    size: int
    stored_size: int


class StorageRow(NamedTuple):
    size: int
    device: str
    blocks: list[BlockRow]


class NameRow(NamedTuple):
    row: int
    name: str
    flags: int
    digest: bytes


# Files and streams.


class Readable(Protocol):
    def readinto(self, buffer: memoryview, /) -> int | None: ...


class Seekable(Protocol):
    def seek(self, offset: int, whence: int, /) -> int: ...


class Writable(Protocol):
    def write(self, buffer: memoryview, /) -> int | None: ...


class Signer(Protocol):
    def update(self, piece: memoryview, /) -> None: ...

    def digest(self) -> bytes: ...


class Closable(Protocol):
    def close(self) -> None: ...


class PythonStream(Protocol):
    """What a Channel needs of a stream with no descriptor. Once it ends, each is an OSError."""

    def read(self, target: memoryview, /) -> int:
        """Like `write`, it never waits, and returns how many bytes moved."""

    def write(self, source: memoryview, /) -> int: ...

    def wait(self, readable: bool, writable: bool, seconds: float, /) -> None: ...


class Frame(NamedTuple):
    """A frame of a link, as a Channel received it."""

    kind: int
    flags: int
    """Bits whose meaning depends on the kind."""
    number: int
    """The request or message that it belongs to."""
    fields: bytes
    body: Any
    """A `frames.Source`, or the size of a large body that has yet to be read."""


# Encoding.


class ReducedObject(NamedTuple):
    """A value that has no tag of its own in the format."""

    kind: str
    details: Any
    contents: Any


Reduce = Callable[[Any], Any]
"""Gives a ReducedObject for such a value, or another value that takes its place."""


class PlainMessage(NamedTuple):
    body: "bytes | _C.Encoder"
    """A large one is the sealed encoder, which has yet to write it."""
    size: int
    targets: "dict[int, Tensor]"
    """The tensors that have a history, by row."""


class SparseParts(NamedTuple):
    shape: Sequence[int]
    parts: "tuple[Tensor, ...]"
    """Its indices, and then its values."""
    is_coalesced: bool


class CudaQueue(NamedTuple):
    device: object
    """From `_C.open_device`."""
    stream: int


# Programs.


class ProgramValue(NamedTuple):
    """`_C.Value`: a program's parameter or result, in the arguments of a ProgramOp."""

    number: int


class ProgramOp(NamedTuple):
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result_count: int


OpCheck = Callable[[tuple[Any, ...], dict[str, Any] | None, Any], None]
"""Takes an op's arguments, its keywords and its given results. The last two may be None."""


class ResolvedOp(NamedTuple):
    function: Callable[..., Any]
    overload: Overload
    """What the function dispatches. With None, it takes given results as the keyword `given`."""
    check_computed: OpCheck | None = None
    check_given: OpCheck | None = None


class OpResolver(Protocol):
    def resolve(self, names: list[str], /) -> tuple[ResolvedOp, ...]:
        """Looks up all of a program's ops before any runs, or refuses the program."""


class LoadCallbacks(OpResolver, Protocol):
    """The reader's choices, while terms are decoded and programs run."""

    def device(self, name: str, /) -> "torch.device":
        """Where the tensors go that were on the device with this name."""

    def rebuild(self, kind: str, payload: Any, /) -> Any:
        """The value of a ReducedObject, whose payload is its details and its contents."""

    def explain(self, index: int, name: str, cause: BaseException, /) -> BaseException:
        """The exception to raise for an op that failed."""


MakeTerm = Callable[[str, Any], Any]
"""In a listing, gives what stands for a term that is not plain data. It is called with "tensor" and
a row, "value" and an index, "program" and a ListedProgram, or "object" and a ListedObject."""


class ListedObject(NamedTuple):
    kind: str
    payload: Any


class ListedOp(NamedTuple):
    name: str
    flags: int
    result_count: int
    terms: list[Any]
    """Its arguments, and then its keywords and given results if its flags say so."""


class ListedProgram(NamedTuple):
    """A program as plain data. Dtypes, layouts and devices are their names."""

    parameter_count: int
    ops: list[ListedOp]
    outputs: list[Any]
    """It has one term."""


# Module traces.


class NodeOrigin(NamedTuple):
    """In a node's metadata: the module call that made it."""

    tree: Any
    """A module trace, or the outline of a loaded message."""
    call: int


class ModuleTraceCallbacks(Protocol):
    """What a subclass of `_C.ModuleTrace` adds."""

    def add_geometry(self, tensor: "Tensor", /) -> int:
        """A number for all tensors with this one's dtype, sizes and strides."""

    def examine_node(self, kind: int, node: Node, /) -> bool:
        """False if the node is not the op's own, so that the next op of this kind is asked."""

    def watch_gradient(self, value: int, tensor: "Tensor", node: Node, /) -> None:
        """Called only if values are kept."""


# The recorder.


class SubstituteOp(NamedTuple):
    """What to log in an op's place."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    draws: "tuple[Tensor, ...]" = ()
    """The tensors among its arguments that were drawn at random."""


Substitute = Callable[[tuple[Any, ...], dict[str, Any], Any], SubstituteOp | None]
"""Takes an op's arguments, keywords and result. With None nothing is logged, and the results are
stored wherever they are needed."""


class OpTraits(NamedTuple):
    function: Callable[..., Any]
    name: str
    flags: int
    """Of `_C.TRAIT_*`, which csrc/binding/recorder/op_log.h explains."""
    written: int = 0
    """A bit for each positional argument that the op writes to."""
    training: int = -1
    """The position of the argument that, if false, means that it writes nothing."""
    substitute: Substitute | None = None


class BackwardTrace(NamedTuple):
    program: "_C.Program"
    constants: "list[Tensor]"
    """The program takes these after the gradients."""


class RecorderCallbacks(Protocol):
    """What a subclass of `_C.Recorder` adds."""

    def run(self, program: "_C.Program", inputs: "list[Tensor]", /) -> "tuple[Tensor, ...]":
        """Computes the values that are folded, and leaves the inputs as they are."""

    def traits(self, overload: Overload, /) -> OpTraits:
        """Called once for each overload."""

    def is_packing(self) -> bool:
        """Whether hooks that may change saved tensors are on."""

    def in_activation_checkpoint(self) -> bool:
        """Whether a backward will run the present op again."""


class StepTraits(NamedTuple):
    name: str | None
    """None for an op that is not logged."""
    allocates: bool = False
    """Its result is uninitialised."""
    ignores_first: bool = False
    """It does not compute with the values of its first argument."""
    fills_lists: bool = False
    """It may be given lists of uninitialised tensors to fill."""
    needs_preparing: bool = False
    needs_keeping: bool = False


class StepCallbacks(Protocol):
    """What a running module trace reports to. An op's keywords are None if it has none."""

    def traits_of(self, overload: Overload, /) -> StepTraits:
        """Called once for each overload."""

    def place(self) -> object:
        """Where the op that is about to run stands, such as its module call and source line."""

    def give_up(self, error: BaseException, /) -> None:
        """The step cannot be replayed. Unless this raises, the op still runs and is logged."""

    def stand_in_for(self, argument: object, /) -> object:
        """What to log for an argument that no term can hold."""

    def add_value(self, tensor: "Tensor", value: int, previous: int, is_described: int, /) -> None:
        """For the result of `gw::updated` or, if `previous` is -1, of `gw::input`."""

    def prepare(self, overload: Overload, args: Any, kwargs: Any, /) -> "list[Tensor]":
        """Called before an op that needs it. Returns the tensors that the op will write to."""

    def keep(
        self, op: Overload, args: Any, kwargs: Any, results: Any, first: int, described: int, /
    ) -> None:
        """Called after an op that needs it. `first` and `described` are as in its row."""


# The lifter.


class LiftedOp(NamedTuple):
    """A node as the op that would make it again. Its tensors are `_C.Operand`s or constants."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any] | None
    results: Any
    flags: int
    """Of `_C.LIFTED_*`, which csrc/binding/lifter/graph.h explains."""


class NodePlanItem(NamedTuple):
    """An argument or a result. Fields are the names of the node's attributes, or None."""

    source: int
    """One of `_C.SOURCE_*`."""
    differentiable: bool = False
    field: Any = None
    """Or the constant itself."""
    raw_field: str | None = None
    sizes_field: str | None = None
    strides_field: str | None = None


Adjustment = Callable[[Node, LiftedOp], LiftedOp | None]
"""Fills in what a node's fields do not tell. With None, the node has to be traced."""


class NodePlan(NamedTuple):
    """How to read one type of node as a LiftedOp."""

    name: str
    arguments: tuple[NodePlanItem, ...]
    keywords: tuple[str, ...]
    """The names of the last arguments."""
    results: tuple[NodePlanItem, ...]
    flags: int
    single_edges: int
    """How many edges do not belong to a list."""
    adjust: Adjustment | None


class InnerNode(NamedTuple):
    """A node that another holds, and by whose plan that other is read. Their edges correspond."""

    node: Node
    plan: NodePlan


class NodeType(NamedTuple):
    plan: NodePlan | None
    """None if its nodes have to be traced."""
    raw_fields: tuple[str, ...]
    """The attributes that hold its saved tensors, still packed."""
    find_inner: Callable[[Node], InnerNode | None] | None = None
    """For nodes that hold another. It answers None for one that has to be traced."""


class LifterCallbacks(Protocol):
    @property
    def node_types(self) -> Mapping[type, NodeType]:
        """It has an entry for the class of any node."""

    def check_hooks(self, node: Node, /) -> None:
        """Called for a node that may have hooks. It raises if they may not be left behind."""

    def hook_places(self, node: Node, /) -> tuple[int, ...] | None:
        """For all nodes of this one's class: the offsets of the words that are zero unless a saved
        tensor has hooks. None if only the node's attributes can tell."""

    def is_exact(self, unpack_hook: Any, /) -> bool:
        """Whether a saved tensor's hook gives back just what was saved."""

    def is_named(self, tensor: "Tensor", /) -> bool:
        """Whether it is a parameter that `model=` or `names=` gives a name."""

    def unpack(self, node: Node, field: str, /) -> Any:
        """Reads a saved tensor, or a tuple of them, that a hook has packed."""

    def splice(self, node: Node, /) -> tuple[tuple[Node, int], ...] | None:
        """For each output of a custom node, the edge into a graph that takes its place; or None."""

    def trace(self, node: Node, used: list[int], /) -> LiftedOp:
        """For a node with no plan. Gradients reach only the outputs in `used`."""

    def finish_reading(self) -> None:
        """Undoes what running the user's code again has changed."""

    def explain(self, node: Node, cause: BaseException, /) -> BaseException:
        """The exception to raise for a node that cannot travel."""

    def explain_change(self, tensor: "Tensor", /) -> BaseException:
        """The exception to raise for an input that has changed since it was recorded."""


# Remote tensors.


class TensorOnServer(Protocol):
    _handle: "_C.Handle"
    _local_copy: Any
    """Unless it is None, Python chooses where each op on this tensor runs."""

    def _local_value(self) -> "Tensor":
        """A local copy, which the encoder sends in this tensor's place."""


class RemoteResultPlan(NamedTuple):
    geometry: tuple[Any, ...]
    """The arguments of `make_tensor`."""
    flags: int
    size: int = 0
    """The bytes of its own memory."""
    view_of: int | None = None
    """The operand whose memory it shares. An op's operands are its tensors, in order."""


class RemoteOpPlan(NamedTuple):
    name: str | None
    """None if the result is the first argument under another name, so that nothing is queued."""
    results: tuple[RemoteResultPlan, ...]
    returns: "int | str | Callable[[list[Tensor]], Any] | None"
    """The position or keyword of an argument, or what makes the return value of the results."""
    written: tuple[int, ...] = ()
    """The operands that it writes to."""
    makes_views: bool = False
    """Whether its results are views of its first operand."""
    reads_local: bool = False
    """Whether the callback may put `copy_for_reading` in the place of a local tensor."""
    size: int = 0
    """The bytes that its results take together."""
    may_fail: bool = True
    settings: tuple[Callable[[], Any], ...] = ()
    """The getters of the global settings that decide its kernel, such as TF32."""
    counts_writes: bool = False
    """Whether the callback must raise the versions of the written tensors, since torch will not."""


class RemoteCallbacks(NamedTuple):
    """What the callbacks of remote tensors need from Python."""

    tensor_class: type
    make_tensor: "Callable[..., Tensor]"
    forbid_pointer: "Callable[[Tensor], None]"
    place_and_run: Callable[[Overload, tuple[Any, ...], dict[str, Any] | None], Any]
    """Takes each ATen op that cannot be queued as it stands."""
    in_inference_mode: Callable[[], bool]
    default_dtype: Callable[[], Any]
    functions: dict[Any, bool]
    """The functions that may have a plan, and whether each may have one while grad mode is on."""
    conditions: tuple[Callable[[], Any], ...]
    """The hashes of their results are part of the key of a function's plan."""
    catch_remote: Callable[..., Any]
    no_torch_function: Callable[..., Any]
    """The values of `__torch_function__` for a tensor that is visible, and for one that is not."""
    current_task: Callable[[], int]
    python_function: type
    bind_method: type
    without_dispatch: Callable[[], object]
    """Turns `__torch_dispatch__` off for as long as its result lives."""
    as_strided: "Callable[..., Tensor]"
    as_subclass: "Callable[..., Tensor]"
    count_writes: "Callable[[tuple[Tensor]], None]"
    """Raises the tensors' versions."""
    autocasts: Callable[[], bool]
    autocast_dtype: Callable[[], Any]
    """While autocast is on, its dtype is part of the key of a function's plan too."""


class TensorProxy(Protocol):
    """A handle's `proxy`: the client's side of a server or a worker."""

    def make_plan(
        self, op: Overload, args: tuple[Any, ...], kwargs: dict[str, Any] | None, /
    ) -> RemoteOpPlan | Callable[..., Any] | None:
        """Plans every call with this geometry, for every proxy of this class. A function is called
        in the op's place, and with None the call goes to `place_and_run`."""

    def plan_call(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None, /
    ) -> RemoteOpPlan | Callable[..., Any] | None:
        """The same for a function that was caught above autograd. With None, it runs as ops."""

    def send_setting(self, getter: Callable[[], Any], value: Any, /) -> None:
        """Queues a setting's new value, and notes it in the queue's `sent_settings`."""

    def make_room(self, op_name: str, size: int, /) -> None:
        """Frees enough of the session's memory for so many bytes, or raises."""

    def check_write(self, memory: "_C.Memory", /) -> None:
        """May refuse an op that writes to memory with a local alias."""

    def copy_for_reading(self, tensor: "Tensor", /) -> "Tensor | None":
        """A local or a remote copy. With None, the op goes to `place_and_run`."""

    def stream(self) -> None:
        """Takes the queue, and sends it."""


class OpBatch(NamedTuple):
    """The ops that were taken from a queue. The numbers are those of handles."""

    program: "_C.Program"
    inputs: "list[int | Tensor]"
    kept: list[int]
    """For each output of the program."""
    released: tuple[int, ...]
    """The handles that have died."""
    writes: bool
    first_op: int
    """How many ops the queue has had before these."""


class HandleOp(NamedTuple):
    """An op as a HandleTable runs it."""

    function: Callable[..., Any]
    check: OpCheck | None
    written: dict[int, str]
    """The position and the name of each argument that it may write to."""
    is_view: bool
    orders: tuple[tuple[int, ...] | None, ...]
    """The layouts that the client has given its results. With none, they stay as they come."""


class TableCallbacks(Protocol):
    """What a HandleTable asks in the rare cases."""

    def arrange(self, result: Any, orders: tuple[tuple[int, ...] | None, ...], /) -> Any:
        """An op's results, laid out as the client expects."""

    def before_write(self, weight: "ServedWeight", /) -> bool:
        """May refuse a write. Returns whether to report the later writes of this batch too."""

    def refuse_missing(self) -> None:
        """Raises for an op that reads a handle which the table lacks."""

    def refuse_memory(self, size: int, /) -> None:
        """Raises for an op that needs so many bytes, which is past the limit."""


class HeldValue(Protocol):
    """A value in a HandleTable that is no tensor, so that no op takes it by mistake."""

    @property
    def stored(self) -> "Tensor":
        """The tensor whose memory is counted for it."""


class ServedWeight(Protocol):
    _served_place: int


# The modules that the extension imports when it first needs them. tools/check_contract_types.py
# has mypy check them.


class ZstdModule(Protocol):
    def compress(self, raw: memoryview, width: int, /) -> tuple[bytes, bool]: ...

    def decompress(self, stored: memoryview, target: memoryview, width: int, /) -> None: ...


class DevicesModule(Protocol):
    def find_queue(self, device: "torch.device", needs_kernels: bool, /) -> CudaQueue | None: ...
