"""The extension module. It is internal: the public API is what `gradwire` itself exports."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, final

import torch
from torch import Tensor

from gradwire.limits import Limits

@final
class Encoder:
    """One message on its way out. Tensors are known by their rows in its table."""

    def __new__(cls, grads: bool) -> Encoder: ...
    def omit_grads(self, tensors: Iterable[Tensor], /) -> None: ...
    def add_object(self, obj: Any, reduce: Callable[[Any], Any], path: list[Any], /) -> None:
        """After a failure, `path` holds the keys that lead to the culprit, the innermost first."""
    def add_notes(self, notes: Any, /) -> None:
        """Plain values for the optional section that readers may skip."""
    def tensors(self, flags: int, /) -> dict[int, Tensor]:
        """Those with any of the flags, or with 0, those of the object and their `.grad`s."""
    def roots_share(self) -> bool:
        """False if no two tensors of the object share a storage."""
    def add_base(self, base: Tensor, /) -> int: ...
    def leave_out(self, row: int, /) -> None:
        """Sends the place of a strided tensor, and not its values."""
    def link_view(self, row: int, base: int, frozen: bool, /) -> None: ...
    def find_leaf(self, tensor: Tensor, /) -> int | None:
        """Its row, if the object holds it or the graph uses its memory."""
    def add_name(self, row: int, name: str, flags: int, digest: bytes, /) -> None: ...
    def seal(self, message_id: bytes, signed: bool, codec: int, /) -> int:
        """Ends the adding, and returns the message's size."""
    def to_bytes(self, signer: Any, /) -> bytes: ...
    def write(self, file: Any, signer: Any, /) -> None: ...

@final
class Message:
    """A message whose header and metadata are verified. Its data can be read once."""

    def __new__(cls, source: Any, limits: Limits, size: int = -1) -> Message:
        """`source` is a buffer, or has `readinto` and, if `size` is given, that many bytes."""
    @property
    def limits(self) -> Limits: ...
    @property
    def id(self) -> bytes: ...
    @property
    def route(self) -> str | None:
        """How its graph was made: "lifted" or "recorded"."""
    @property
    def counts(self) -> tuple[int, int, int]:
        """Of its storages, its tensors and its graph's ops."""
    def verify(self) -> None:
        """Checks the data, and keeps none of it."""
    def read_tensors(self, everything: bool, context: Any, mapped: bool, /) -> list[Any]:
        """Plain tensors by row. None for those that are sparse, by reference or not needed."""
    def read_plain_cut(self, context: Any, join: Any, /) -> tuple[Any] | None:
        """The object, or None, with nothing read, if it is no plain cut. `join` is as for
        `decoding.decode`; with None, nothing requires grad."""
    def flagged(self, everything: bool, /) -> list[tuple[Any, ...]]:
        """`tables.FlaggedRow`s."""
    def tensor(self, row: int, /) -> tuple[Any, ...]:
        """A `tables.TensorRow`."""
    def storage(self, index: int, /) -> tuple[int, str, list[tuple[str, int, int, int]]]:
        """Its size, its device, and each block's role, codec, size and stored size."""
    def names(self) -> list[tuple[Any, ...]]:
        """`tables.NameRow`s."""
    def replay(
        self, tensors: list[Any], context: Any, ends: list[int] | None = None, /
    ) -> dict[int, Any]:
        """Runs the graph, and returns what takes the place of each root.

        `ends` gets autograd's next sequence number after each op.
        """
    def decode_object(self, tensors: list[Any], context: Any, /) -> Any: ...
    def listing(self, section: int, make: Callable[[str, Any], Any], /) -> Any:
        """The object, the notes or the graph as plain data, or None. See `list_program`."""

@final
class Frame:
    """A frame of a link, as received."""

    def __new__(cls, items: tuple[int, int, int, bytes, Any], /) -> Frame: ...
    @property
    def kind(self) -> int: ...
    @property
    def flags(self) -> int: ...
    @property
    def number(self) -> int: ...
    @property
    def fields(self) -> bytes: ...
    @property
    def body(self) -> Any:
        """A `frames.Source`, or the size of a large body that has yet to be read."""

@final
class Channel:
    """Link frames over a socket's descriptor or, with -1, over `stream`; see `streams.Stream`.

    One thread may send while another receives.
    """

    def __init__(
        self, stream: Any, descriptor: int, timeout: float, max_body_size: int
    ) -> None: ...
    def send(self, kind: int, flags: int, number: int, fields: bytes, body: bytes | int, /) -> None:
        """The body is bytes, or a size for `write` to fill."""
    def write(self, buffer: Any, /) -> int: ...
    def receive(self, seconds: float, /) -> Frame | None:
        """What `send` took, or None if no frame began. A large body is a size, for `readinto`."""
    def readinto(self, buffer: Any, /) -> int: ...
    def set_max_body_size(self, size: int, /) -> None: ...
    def close(self) -> None:
        """Ends the waits of other threads, and closes the stream after the last of them."""

class Value:
    """A program's parameter or result, by number."""

    def __new__(cls, index: int) -> Value: ...
    @property
    def index(self) -> int: ...

@final
class Program:
    """A verified op record, with its ops resolved through a `replay.context.LoadContext`."""

    def __new__(
        cls, parameter_count: int, ops: Iterable[tuple[Any, ...]], outputs: Any, context: Any
    ) -> Program:
        """An op is (name, args, kwargs, result count), and optionally its flags."""
    @property
    def encoded(self) -> bytes: ...
    @property
    def parameter_count(self) -> int: ...
    def run(self, parameters: Sequence[Any], /) -> Any: ...
    def __deepcopy__(self, memo: Any, /) -> Program: ...

class Journal:
    """Every op of a pass, with its shapes and its module call. See csrc/binding/journal.h."""

    def __init__(
        self, modules: list[Any], values: bool, key: str, detach: Any, in_task: Any, reduce: Any, /
    ) -> None: ...
    @property
    def calls(self) -> list[tuple[int, int, list[int], list[int], int]]:
        """Each one's module, parent, input values, output values, and the ops before it."""
    @property
    def shapes(self) -> list[tuple[str, tuple[int, ...] | None]]: ...
    def enter(self, module: Any, args: Any, /) -> None: ...
    def leave(self, module: Any, args: Any, kwargs: Any, output: Any = None, /) -> None: ...
    def flush(self) -> None:
        """Marks the nodes that have been made since the latest op began."""
    def stop(self) -> None: ...
    def tensor(self, value: int, /) -> Tensor | None:
        """None once it is gone."""
    def value_shapes(self) -> list[int]:
        """Each value's index in `shapes`, or -1 for a result that is no tensor."""
    def ops(self) -> list[tuple[Any, int, int, int, int, int]]:
        """Each one's overload, call, kind, first result, result count and written base."""
    def arguments(self, make: Callable[[str, Any], Any], /) -> list[list[Any]]:
        """Each op's terms, as `list_program` gives them."""

class Recorder:
    """A dispatch mode that logs ops. With `tracing`, it logs a function of some parameters."""

    journal: Journal | None
    def __init__(self, policy: Any, tracing: bool) -> None: ...
    @property
    def problem(self) -> BaseException | None:
        """Why the log is of no use."""
    def __torch_dispatch__(self, func: Any, types: Any, args: Any, kwargs: Any = ..., /) -> Any: ...
    def stop(self) -> None: ...
    def spoil(self, reason: str, /) -> None: ...
    def add_parameter(self, tensor: Tensor, /) -> None: ...
    def is_traced(self, tensors: Any, /) -> bool:
        """Whether any of them depends on a parameter."""
    def to_program(self, outputs: Any, context: Any, /) -> tuple[Program, list[Tensor]]:
        """The program takes the parameters, and then the constants returned with it."""

@final
class Operand:
    """A tensor in a lifted node's op. See csrc/binding/graph.h."""

    def __new__(cls, *, edge: int = -1, output: int = -1) -> Operand: ...
    @property
    def edge(self) -> int: ...
    @property
    def output(self) -> int: ...
    value: Tensor | None
    sizes: Sequence[int] | None
    strides: tuple[int, ...] | None
    dtype: torch.dtype | None

@final
class Handle:
    """A server's tensor, which is released when this dies."""

    @property
    def server(self) -> Any: ...
    @property
    def number(self) -> int: ...
    @property
    def access(self) -> int: ...
    @property
    def is_weight(self) -> bool: ...

@final
class OpQueue:
    """The ops that wait to be sent to one server. See csrc/binding/remote/remote.h."""

    @property
    def op_count(self) -> int: ...
    @property
    def released_count(self) -> int: ...
    @property
    def writes(self) -> bool: ...
    def reserve(self, count: int, /) -> int:
        """The first of so many new numbers for handles."""
    def handle(self, server: object, number: int, access: int, /) -> Handle:
        """For a tensor that the server has, or is about to make."""
    def take(
        self, context: Any, /
    ) -> tuple[Program, list[int | Tensor], list[int], tuple[int, ...], list[int]]:
        """The ops, their inputs, the handles of their outputs, the handles that have died, and
        the outputs that are single numbers."""

def dispatch_remote(func: Any, types: Any, args: Any, kwargs: Any = ..., /) -> Any: ...
def queue_op(queue: OpQueue, server: object, func: Any, args: Any, kwargs: Any, /) -> Any:
    """The op's result, or NotImplemented if it has no plan. Tensors at home are not copied."""

def set_remote_policy(
    *,
    tensor_class: type[Tensor],
    make_tensor: Callable[..., Tensor],
    make_plan: Callable[[Any, Any, Any], Any],
    route: Callable[[Any, Any, Any], Any],
    in_inference_mode: Callable[[], bool],
) -> None: ...
def write_graph(
    encoder: Encoder, policy: Any, recorder: Recorder | None, sources: list[Any] | None, /
) -> str | None:
    """Adds the graph under the encoder's tensors, or says why the recorder will not do.

    `sources` gets, for each op written, its node, its index in the recorder's journal, or None.
    """

def list_program(encoded: bytes, make: Callable[[str, Any], Any], /) -> Any:
    """A program as plain data: (parameter count, [(name, flags, result count, terms)], [outputs]).

    An op's terms are its arguments, and then its keywords and given results if it has them. Dtypes,
    layouts and devices are their names. The rest is what `make` returns for ("tensor", row),
    ("value", index), ("program", listing) or ("object", (kind, payload)).
    """

def write_plain_cut(
    obj: Any, reduce: Any, most_bytes: int, /
) -> tuple[bytes | Encoder, int, dict[int, Tensor]] | None:
    """The message, its size and its differentiable tensors by row; None if it is no plain cut."""

def call_given(overload: Any, args: tuple[Any, ...], results: Any, /) -> Any:
    """Makes an op's autograd node over results that are already known."""

def read_header(data: Any, /) -> tuple[int, bool, tuple[int, int]]:
    """A message's size, whether it is signed, and its format version."""

SHALLOW_GRAPH: int

def free_in_steps(node: object, /) -> None:
    """For each node of a walk, past the first SHALLOW_GRAPH. csrc/binding/freeing.h says why."""

def set_node_layout(native: int, python: int, hooks: tuple[int, ...], custom: type, /) -> None: ...
def memory_of(tensor: Tensor, /) -> memoryview: ...
def open_device(driver: bytes, ordinal: int, stream: int, /) -> object:
    """A handle for a GPU whose transfers have passed their check. Otherwise a RuntimeError."""

def load_kernels(device: object, nvrtc: bytes, stream: int, /) -> None:
    """Compiles the codecs' kernels, and raises a RuntimeError unless they pass their check."""

def pack_mask(mask: Tensor, values: Tensor, /) -> None: ...
def expand_mask(values: Tensor, mask: Tensor, one: Tensor, /) -> None: ...
