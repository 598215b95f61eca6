"""The extension module. It is internal: the public API is what `gradwire` itself exports.

`_contract` has the objects that it calls back, and the tuples that it takes and gives.
"""

from abc import ABCMeta
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Final, final

import torch
from torch import Tensor
from typing_extensions import Buffer

from gradwire import _contract
from gradwire.limits import Limits

# The format: csrc/container, csrc/message and csrc/record define these.
HEADER_SIZE: Final[int]
NO_ID: Final[bytes]
SIGNATURE_SIZE: Final[int]
CHECKSUM_SIZE: Final[int]
SECTION_OBJECT: Final[int]
SECTION_GRAPH: Final[int]
SECTION_NOTES: Final[int]
TENSOR_REQUIRES_GRAD: Final[int]
TENSOR_HISTORY: Final[int]
TENSOR_PARAMETER: Final[int]
TENSOR_RETAINS_GRAD: Final[int]
TENSOR_FROZEN: Final[int]
TENSOR_CONJUGATE: Final[int]
TENSOR_NEGATIVE: Final[int]
TENSOR_GRAD_DTYPE: Final[int]
TENSOR_HAS_GRAD: Final[int]
TENSOR_COALESCED: Final[int]
NAME_FROM_MODEL: Final[int]
NAME_ALIAS: Final[int]
OP_GIVEN: Final[int]
OP_KEYWORDS: Final[int]

# The flags of an OpTraits: csrc/binding/recorder/op_log.h.
TRAIT_OPAQUE: Final[int]
TRAIT_VIEW: Final[int]
TRAIT_DETACH: Final[int]
TRAIT_INVALIDATES: Final[int]
TRAIT_STATISTICS: Final[int]
TRAIT_READS_DATA: Final[int]
TRAIT_SELECTS: Final[int]
TRAIT_SAVES_RESULT: Final[int]
TRAIT_ALLOCATES: Final[int]
TRAIT_IGNORES_VALUES: Final[int]
TRAIT_WRITES_OUT: Final[int]
TRAIT_LOOKS_UP: Final[int]
TRAIT_MASKS: Final[int]
TRAIT_MIXES: Final[int]
TRAIT_POINTWISE: Final[int]

# The flags of a LiftedOp, and the sources of a NodePlanItem: csrc/binding/lifter/graph.h.
LIFTED_GIVEN: Final[int]
LIFTED_VIEW: Final[int]
LIFTED_IN_PLACE: Final[int]
SOURCE_CONSTANT: Final[int]
SOURCE_FIELD: Final[int]
SOURCE_TENSOR: Final[int]
SOURCE_OPTIONAL_TENSOR: Final[int]
SOURCE_TENSOR_LIST: Final[int]

# The indices that refer to nothing.
NO_ROW: Final[int]
NO_CALL: Final[int]

# The name of each codec and whether it is lossy, by its number: csrc/codecs/codec.h.
CODECS: Final[list[tuple[str, bool]]]

def split_planes(planes: memoryview, elements: memoryview, width: int, /) -> None: ...
def join_planes(elements: memoryview, planes: memoryview, width: int, /) -> None: ...

@final
class Encoder:
    """One message on its way out. Tensors are known by their rows in its table."""

    def __new__(cls, grads: bool, keeps_gaps: bool = False) -> Encoder:
        """`grads` says whether each tensor's `.grad` is sent.

        A view such as `x[:, :2]` has gaps between its elements in memory. If they are wide, it is
        sent with smaller strides. With `keeps_gaps`, a narrow gap then stays in each one's place.
        """
    def omit_grads(self, tensors: Iterable[Tensor], /) -> None: ...
    def add_object(self, obj: Any, reduce: _contract.Reduce, path: list[Any], /) -> None:
        """After a failure, `path` holds the keys that lead to the culprit, the innermost first."""
    def add_notes(self, notes: Any, /) -> None:
        """Plain values for the optional section that readers may skip."""
    def tensors(self, flags: int, /) -> dict[int, Tensor]:
        """Those with any of the flags, or with 0, those of the object and their `.grad`s."""
    def tensors_with_attributes(self) -> dict[int, Tensor]:
        """The roots and leaves that have Python attributes."""
    def add_flags(self, row: int, flags: int, /) -> None:
        """Sets TENSOR_GRAD_DTYPE, or TENSOR_FROZEN for a view that must take no in-place op."""
    def roots_share(self) -> bool:
        """Whether two tensors of the object may share a storage. If False, none do."""
    def loose_rows(self) -> list[int]:
        """The rows that share no byte with another, and use only a small part of the memory that
        they and their neighbours span. Each is sent in a storage of its own."""
    def add_grad(self, row: int, grad: Tensor, /) -> None:
        """Sends `grad` as the row's `.grad`, as a state dict's entry gets its parameter's."""
    def add_base(self, base: Tensor, /) -> int: ...
    def leave_out(self, row: int, /) -> None:
        """Sends a strided tensor's sizes, strides and offset, and not its values. The reader gets
        zeros, to be filled some other way."""
    def link_view(self, row: int, base: int, /) -> None:
        """Says that a row is an autograd view of the row `base`."""
    def find_leaf(self, tensor: Tensor, /) -> int | None:
        """Its row, if the object holds it. If only the graph uses its memory, this adds a row."""
    def add_name(self, row: int, name: str, flags: int, digest: bytes, /) -> None: ...
    def seal(self, message_id: bytes, signed: bool, codec: int, /) -> int:
        """Ends the adding, and returns the message's size."""
    def to_bytes(self, signer: _contract.Signer | None, /) -> bytes: ...
    def write(self, file: _contract.Writable, signer: _contract.Signer | None, /) -> None: ...

@final
class Message:
    """A message whose header and metadata are verified. Its data can be read once."""

    def __new__(
        cls, source: Buffer | _contract.Readable, limits: Limits, size: int = -1
    ) -> Message:
        """`size` is how many bytes a source that is no buffer has, if that is known."""
    limits: Final[Limits]
    id: Final[bytes]
    capture_method: Final[str | None]
    """How its graph was made: "lifted" or "recorded"."""
    counts: Final[_contract.Counts]
    has_notes: Final[bool]
    def verify(self) -> None:
        """Checks the data, and keeps none of it."""
    def trust_data(self) -> None:
        """Spares a buffer's data its check, for a caller that has verified the same bytes."""
    def locate(self, descriptor: int, position: int, /) -> tuple[int, int]:
        """Prepares it to be read by a Column, from its place in a file. Returns the checksums of
        its metadata and of its trailer."""
    def select(self, choose: Callable[[Any], list[bool]], graph: bool, can_seek: bool, /) -> bool:
        """Narrows it to some entries of its dict, and returns whether they need the graph.

        `choose` gets the list of keys, in which `...` stands for each one that is not plain.
        """
    def read_tensors(
        self, everything: bool, context: _contract.LoadCallbacks, mapped: bool, /
    ) -> list[Any]:
        """Plain tensors by row. None for those that are sparse, by reference or not needed."""
    def read_plain_message(
        self,
        context: _contract.LoadCallbacks,
        join: Callable[[dict[int, Tensor]], Mapping[int, Tensor]] | None,
        /,
    ) -> tuple[Any] | None:
        """The object, or None, with nothing read, if it is not plain. `join` is as for
        `decoding.decode`; with None, nothing requires grad."""
    def flagged(self, everything: bool, /) -> list[_contract.FlaggedRow]: ...
    def tensor(self, row: int, /) -> _contract.TensorRow: ...
    def storage(self, index: int, /) -> _contract.StorageRow: ...
    def names(self) -> list[_contract.NameRow]: ...
    def replay(
        self, tensors: list[Any], context: _contract.LoadCallbacks, ends: list[int] | None = None, /
    ) -> dict[int, Any]:
        """Runs the graph, and returns what takes the place of each root.

        `ends` gets autograd's next sequence number after each op.
        """
    def decode_object(self, tensors: list[Any], context: _contract.LoadCallbacks, /) -> Any: ...
    def listing(self, section: int, make: _contract.MakeTerm, /) -> Any:
        """The object, the notes or the graph as plain data, or None. A graph is a ListedProgram."""

@final
class Column:
    """The index of tensors in a file that are joined along their first dimension."""

    def __len__(self) -> int: ...
    def append(self, message: Message, row: int, /) -> None:
        """Adds the rows of a strided tensor in a located message."""
    def read(self, descriptor: int, rows: Sequence[int], target: Tensor, /) -> None:
        """Fills `target` with these rows, verified. Negative ones count from the end."""

@final
class Channel:
    """Link frames over a socket's descriptor or, with -1, over a stream that is a PythonStream.

    One thread may send while another receives. No frame with a body is received until
    `set_max_body_size` has been called.
    """

    def __init__(self, stream: _contract.Closable, descriptor: int, timeout: float) -> None: ...
    def send(self, kind: int, flags: int, number: int, fields: bytes, body: bytes | int, /) -> None:
        """The body is bytes, or a size for `write` to fill."""
    def write(self, buffer: Buffer, /) -> int: ...
    def receive(self, seconds: float, /) -> _contract.Frame | None:
        """What `send` took, or None if no frame began. A large body is a size, for `readinto`."""
    def readinto(self, buffer: Buffer, /) -> int: ...
    def open_rings(self, memory: int, is_creator: bool, /) -> bool: ...
    def use_rings(self, uses: bool, /) -> None: ...
    def set_max_body_size(self, size: int, /) -> None: ...
    def close(self) -> None:
        """Ends the waits of other threads, and closes the stream after the last of them."""

Value: Final[type[_contract.ProgramValue]]

@final
class Program:
    """A verified op record, whose ops are resolved and ready to run."""

    def __new__(
        cls,
        parameter_count: int,
        ops: Iterable[_contract.ProgramOp],
        outputs: Any,
        context: _contract.LoadCallbacks,
    ) -> Program: ...
    encoded: Final[bytes]
    op_count: Final[int]
    parameter_count: Final[int]
    def run(self, parameters: Sequence[Any], /) -> Any: ...
    def resolved_by(self, context: _contract.LoadCallbacks, /) -> Program: ...
    def __deepcopy__(self, memo: Any, /) -> Program: ...

class ModuleTrace(_contract.ModuleTraceCallbacks, metaclass=ABCMeta):
    """Every op of a block, with the module call that ran it. See csrc/binding/modules."""

    call: int
    ops: Final[list[tuple[int, int, int, int, Any]]]
    """For each op: its call, its kind, its first result, how many results a description shows or
    -1 if that leaves the op out, and what the step log's `place` returned."""
    def start(
        self, log: _contract.StepCallbacks, key: str, has_modules: bool, values: bool, /
    ) -> None: ...
    def stop(self) -> None: ...
    def catch_up(self) -> bool:
        """Gives new nodes to the current call. False if it has stopped, or in another thread."""
    def flush(self) -> None:
        """Also marks the nodes of live tensors that no op has read yet."""
    def value_of(self, tensor: Tensor, /) -> int:
        """Its latest value, or -1."""
    def use(self, tensor: Tensor, /) -> int:
        """The same for a module's argument or output, whose node it marks."""
    def tensor(self, value: int, /) -> Tensor | None: ...
    def result_of(self, node: Any, /) -> int:
        """A value that has had this grad_fn, or -1."""
    def forget(self, value: int, tensor: Tensor, /) -> None:
        """A write to the tensor changes this input. Unless the trace knows the tensor as a view of
        it, the input becomes a new one when it is next read."""
    def values(self) -> list[tuple[int, int, bool, bool]]:
        """For each value, the fields of a `steps.ValueRow`."""
    def to_program(self, resolver: _contract.OpResolver, /) -> Program: ...

class Recorder(_contract.RecorderCallbacks, metaclass=ABCMeta):
    """A dispatch mode that logs ops. With `tracing`, it logs a function of some parameters."""

    module_trace: ModuleTrace | None
    def __init__(self, own_ops: _contract.OpResolver, tracing: bool, /) -> None: ...
    problem: Final[BaseException | None]
    """Why the log is of no use."""
    def __torch_dispatch__(
        self, func: _contract.Overload, types: Any, args: Any, kwargs: Any = ..., /
    ) -> Any: ...
    def stop(self) -> None: ...
    def invalidate(self, reason: str, /) -> None: ...
    def add_parameter(self, tensor: Tensor, /) -> None: ...
    def is_traced(self, tensors: Any, /) -> bool:
        """Whether any of them depends on a parameter."""
    def to_program(self, outputs: Any, /) -> _contract.BackwardTrace: ...

@final
class Operand:
    """A tensor in a lifted node's op. See csrc/binding/lifter/graph.h."""

    def __new__(cls, *, edge: int = -1, output: int = -1) -> Operand: ...
    edge: Final[int]
    output: Final[int]
    value: Tensor | None
    sizes: Sequence[int] | None
    strides: tuple[int, ...] | None
    dtype: torch.dtype | None

@final
class Memory:
    """A storage on a server, which the handles of its views share."""

    version: int
    """How many ops have written to it."""
    is_weight: bool
    """Whether a module's parameter or buffer is stored in it."""
    has_local_alias: bool
    """Whether the proxy's `check_write` is called before an op writes to it."""

@final
class Handle:
    """A server's tensor, which is released when this dies."""

    proxy: Final[Any]
    memory: Final[Memory]
    number: Final[int]
    made_by: Final[int]
    """One more than the number of the queued op that makes it, or else 0."""
    flags: int
    def attach(self, tensor: Tensor, /) -> None:
        """Makes this the tensor's `_handle`, and adds the tensor to its queue's `tensors`."""

@final
class OpQueue:
    """The ops that wait to be sent to one server. See csrc/binding/remote/remote.h."""

    catches_calls: bool
    """Whether its tensors have a `__torch_function__`."""
    keeps_fast_paths: bool
    """Whether they have one only where a gradient is needed."""
    sends_calls_whole: bool
    """Whether the server chooses the kernels of attention, norms and the like for itself."""
    sent_settings: Final[dict[Callable[[], Any], Any]]
    """The server's values of the settings that plans name, by their getters."""
    small_uploads: dict[bytes, Tensor] | None
    """What `copy_for_reading` has given for small tensors, by their contents."""
    op_count: Final[int]
    """How many ops are waiting."""
    released_count: Final[int]
    """How many stored tensors have died since the queue was last taken."""
    writes: Final[bool]
    """Whether a waiting op changes a tensor."""
    total_op_count: Final[int]
    """How many ops it has ever had, which is the number of the next one."""
    fallible_op_count: Final[int]
    """What `total_op_count` was after the latest op that may fail."""
    used_bytes: Final[int]
    """The size of all Memory objects that are alive."""
    tensors: Final[list[Callable[[], Any]]]
    """Weak references to every tensor that has had one of its handles."""
    op_counts: Final[dict[int, int]]
    """By thread, `total_op_count` after its last op. Clear it once all ops have run."""
    memory_limit: int
    stream_after: int
    """With so many ops waiting, the callback calls the proxy's `stream`. With 0 it never does."""
    has_written_weights: bool
    def reserve(self, count: int, /) -> int:
        """The first of so many new numbers for handles."""
    def handle(self, proxy: object, number: int, flags: int, memory: Memory | int, /) -> Handle:
        """For a tensor that the server has or is about to make, with its memory or its size."""
    def take(self, resolver: _contract.OpResolver, /) -> _contract.OpBatch: ...
    def cancel(self, first_op: int, make_error: Callable[[], BaseException], /) -> int:
        """Drops the waiting ops, and returns the number of the next op. Each thread that has
        issued an op from `first_op` on gets the error at its next op or `raise_failure`."""
    def raise_failure(self) -> None: ...

@final
class HandleTable:
    """The tensors behind one client's handles. See csrc/binding/remote/handle_table.c."""

    def __new__(cls, memory_limit: int, handle_limit: int, /) -> HandleTable: ...
    tensors: Final[dict[int, Any]]
    memory_limit: int
    def run_batch(
        self,
        callbacks: _contract.TableCallbacks,
        program: Program,
        inputs: list[Any],
        kept: list[int],
        released: tuple[int, ...],
        /,
    ) -> BaseException | None:
        """Runs the ops until one fails, and returns its exception. It empties `inputs`."""
    def run_op(
        self,
        callbacks: _contract.TableCallbacks,
        op: _contract.HandleOp,
        args: Any,
        kwargs: dict[str, Any],
        /,
    ) -> Any:
        """Runs one op with the same checks. `...` stands for a handle that the table lacks."""
    def keep(self, callbacks: _contract.TableCallbacks, number: int, value: Any, /) -> None: ...

@final
class RemoteMethod:
    """A method or a getter of torch's tensors, which does not search for `__torch_function__`."""

    def __new__(cls, function: Callable[..., Any], /) -> RemoteMethod: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def __get__(self, instance: Any, owner: type | None = None, /) -> Any: ...

def find_torch_function(tensor: Any, /) -> Callable[..., Any]:
    """The getter of a remote tensor's `__torch_function__`: `catch_remote`, or else none."""

def catch_remote(func: Any, types: Any, args: Any, kwargs: Any = ..., /) -> Any: ...
def dispatch_remote(
    func: _contract.Overload, types: Any, args: Any, kwargs: Any = ..., /
) -> Any: ...
def queue_op(queue: OpQueue, proxy: object, func: Any, args: Any, kwargs: Any, /) -> Any:
    """The result of an overload or a plan, or else NotImplemented. Local tensors are not copied."""

def set_remote_callbacks(callbacks: _contract.RemoteCallbacks, /) -> None: ...
def write_graph(
    encoder: Encoder,
    callbacks: _contract.LifterCallbacks,
    recorder: Recorder | None,
    sources: dict[int, Any] | None,
    /,
) -> str | None:
    """Adds the graph under the encoder's tensors, or says why the recorder will not do.

    `sources` gets each op's node or its index in the module trace, by the op's number. Its last
    key is the number of ops.
    """

def list_program(encoded: bytes, make: _contract.MakeTerm, /) -> _contract.ListedProgram: ...
def write_plain_message(
    obj: Any, reduce: _contract.Reduce, most_bytes: int, /
) -> _contract.PlainMessage | None:
    """None if it is not plain. See csrc/binding/message/plain_messages.c."""

def call_with_outputs(
    overload: _contract.Overload,
    args: tuple[Any, ...],
    results: Any,
    kwargs: dict[str, Any] = ...,
    /,
) -> Any:
    """Makes an op's autograd node over results that are already known."""

def create_rings(size: int, /) -> int: ...
def read_header(data: Buffer, /) -> _contract.Header: ...

SHALLOW_GRAPH: Final[int]

def free_in_steps(node: _contract.Node, /) -> None:
    """For each node of a walk past SHALLOW_GRAPH. csrc/binding/torch/node_freeing.c says why."""

def set_node_layout(
    native: int, python: int, hooks: tuple[int, ...], sequence: int, custom: type, /
) -> None: ...
def memory_of(tensor: Tensor, /) -> memoryview: ...
def checksum_of(tensor: Tensor, /) -> int: ...
def page_out(tensor: Tensor, /) -> None: ...
def prefer_huge_pages(tensor: Tensor, /) -> None: ...
def trim_heap() -> None: ...
def open_device(driver: bytes, ordinal: int, /) -> tuple[object, int]:
    """A handle for a GPU and its compute capability, such as 90. Or else a RuntimeError."""

KERNEL_SOURCE: Final[str]

def load_kernels(device: object, cubin: bytes, /) -> None:
    """Loads the compiled KERNEL_SOURCE onto a GPU, or raises a RuntimeError."""

def pack_mask(mask: Tensor, values: Tensor, /) -> None: ...
def expand_mask(mask: Tensor, values: Tensor, one: Tensor, /) -> None:
    """Fills `values` with the scalar `one` where the mask has a bit, and with zero elsewhere."""
