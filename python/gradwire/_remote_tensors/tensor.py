"""The RemoteTensor class, and the parts of a tensor's interface that are not ATen ops."""

import copy
import enum
import itertools
import math
import operator
import threading
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from gradwire import _C, _torch
from gradwire._objects.subclasses import PART_OF
from gradwire._remote_tensors.failures import lost_tensor
from gradwire._replay.checks import last_offset
from gradwire.errors import GraphError

T = TypeVar("T", bound=Tensor)

WRAP_ONLY_THE_FRONT = "wrap only the front, or the local layers, in DistributedDataParallel or FSDP"
GRADIENT_OPS_IN_WORDS = (
    "it can be scaled, clamped, zeroed, and asked for its norm or whether it is finite"
)
OWN_ATTRIBUTES = ("_handle", "_local_copy", "_local_class", _torch.PARAMETER_MARK)
"""The attributes that a tensor has only while it is remote."""

_SMALL_ENTRY_BYTES, _READ_AHEAD_BYTES = 1 << 20, 16 << 20
QUICK_MEMBERS: set[str] = set()
"""The names of torch's methods and attributes for which the class has a `_C.RemoteMethod`."""


class Flag(enum.IntEnum):
    """The bits of a handle's `flags`. Plans depend on them."""

    SEALED = 1
    """A served weight that the client can neither read nor write."""
    GRADIENT = 2
    """The gradient of a sealed weight."""
    BLANK = 4
    """A weight that had no values to move, and has not been loaded yet."""
    LOST = 8
    """The op that was to make it never ran."""
    CONJUGATE = 16
    NEGATIVE = 32


UNREADABLE = Flag.SEALED | Flag.GRADIENT | Flag.BLANK | Flag.LOST
_WHY_UNREADABLE = {
    Flag.SEALED: "this weight is its server's own, so it can be neither read nor written here. For "
    f"that, serve the module with trainable=True. Or {WRAP_ONLY_THE_FRONT}",
    Flag.GRADIENT: f"this gradient is for the server's own optimizer, and {GRADIENT_OPS_IN_WORDS}. "
    "For more, serve the module with trainable=True",
    Flag.BLANK: "this weight had no values when it was offloaded, and has none yet. Call "
    "load_checkpoint or load_state_dict first",
}


class Geometry(NamedTuple):
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Geometry":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.sizes) * self.dtype.itemsize

    @property
    def end(self) -> int:
        """The number of bytes that a storage needs for such a tensor."""
        count = self.offset + 1 + last_offset(self.sizes, self.strides)
        return count * self.dtype.itemsize if all(self.sizes) else 0

    def wrapper_arguments(self) -> tuple[Any, ...]:
        """The arguments of `_torch.make_wrapper`."""
        return RemoteTensor, *self[:3], None, self.dtype, torch.strided, _torch.CPU

    def over(self, storage: torch.UntypedStorage) -> Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset, self.sizes, self.strides)


class _Thread(threading.local):
    is_converting_module = False
    """Whether a module's `.cpu()`, `.to()` or the like is visiting its tensors."""


this_thread = _Thread()


class RemoteTensor(Tensor):
    """A tensor whose values are on a server or a worker."""

    _handle: _C.Handle
    _local_copy: "LocalCopy | None" = None
    """A module's output and an entry of a state dict have one. The client computes from it."""
    _local_class: type | None = None
    """A module's own tensor has one: the class that it would have if it were local."""

    __torch_function__ = property(_C.find_torch_function)
    __torch_dispatch__ = _C.dispatch_remote  # type: ignore[assignment]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Libraries replace a parameter with `type(parameter)(value)`, which gives a local one."""
        return (nn.Parameter if cls is RemoteTensor else cls.__bases__[-1])(*args, **kwargs)

    def __init_subclass__(cls) -> None:
        """The methods that a parameter's own class overrides must not be hidden by quicker ones."""
        for local_class in cls.__mro__[: cls.__mro__.index(Tensor)]:
            for name, member in vars(local_class).items():
                if name in QUICK_MEMBERS and local_class is not RemoteTensor:
                    setattr(cls, name, vars(cls).get(name, member))

    def _check_readable(self, use: str) -> None:
        if self._handle.flags & Flag.LOST:
            raise lost_tensor(use)
        for flag, reason in _WHY_UNREADABLE.items():
            if self._handle.flags & flag:
                raise GraphError(f"{use}: {reason}")

    # Reading.

    def _local_value(self) -> Tensor:
        """The encoder sends this copy. A reply to that message finds this tensor through it."""
        values: Tensor = download([self])[0]
        if not self.is_leaf:
            vars(values)[PART_OF] = self, 0
        return values

    def cpu(self, memory_format: torch.memory_format = torch.preserve_format) -> Tensor:
        """A module says that it is on the CPU, so its own `cpu()` has nothing to do."""
        if this_thread.is_converting_module:
            return self
        values: Tensor = download([self])[0]
        return values.to(memory_format=memory_format)

    def tolist(self) -> Any:
        return fetch([self])[0].tolist()

    # `torch.tensor` calls these for the items of a list, and turns the dispatch callback off first.

    def __float__(self) -> float:
        return float(fetch([self])[0])

    def __complex__(self) -> complex:
        return complex(fetch([self])[0])

    def __index__(self) -> int:
        return operator.index(fetch([self])[0])

    def __bool__(self) -> bool:
        return bool(fetch([self])[0])

    def __format__(self, specification: str) -> str:
        return format(fetch([self])[0], specification) if self.dim() == 0 else repr(self)

    def __repr__(self) -> str:  # type: ignore[override]
        if self._handle.flags & UNREADABLE or self._handle.proxy.ending is not None:
            return f"RemoteTensor(size={tuple(self.shape)}, dtype={self.dtype})"
        return f"RemoteTensor({fetch([self])[0]!r})"

    def bernoulli_(self, p: Any = 0.5, *, generator: torch.Generator | None = None) -> Tensor:
        """Naming the generator tells this draw from dropout's, which a worker makes itself."""
        return super().bernoulli_(p, generator=generator or torch.default_generator)

    # Memory.

    def _lend_memory(self, call: str) -> Tensor:
        """The local copy itself, for code that needs a pointer."""
        # A module that stays local may hold a tied weight, and nothing marks its entries.
        shared = None if self._local_class else self._handle.proxy.entries.get(self._handle.memory)
        if shared is not None and shared.handle is self._handle:
            self._local_copy = shared
        if (copy := self._local_copy) is None:
            raise GraphError(
                f"{call} of a remote tensor: its memory is on the server. Read a copy with .cpu(), "
                "and write with .copy_(). If a library needs an offloaded weight's memory, call "
                "recall() first. A nested (jagged) tensor needs memory too, so pad such a batch"
            )
        self._check_readable(call)
        update_copies([copy])
        copy.is_lent = not self._handle.memory.is_weight
        return copy.view_for(self)

    def data_ptr(self) -> int:
        return self._lend_memory("data_ptr()").data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._lend_memory("untyped_storage()").untyped_storage()

    def apply_(self, *_: Any) -> NoReturn:
        raise GraphError("apply_ and map_ call Python for each element: use them on a .cpu() copy")

    map_ = map2_ = apply_  # type: ignore[assignment]

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        if self._handle.memory.is_weight:
            raise GraphError("a write through DLPack would miss a remote weight: use its .cpu()")
        return self._lend_memory("DLPack").__dlpack__(*args, **kwargs)

    def numpy(self, *, force: bool = False) -> Any:
        """Only an output's array is writable, since a write would not reach the server."""
        is_output = self._local_copy is not None and not self._handle.memory.is_weight
        values = self._lend_memory("numpy()") if is_output else fetch([self])[0]
        array = values.requires_grad_(self.requires_grad).numpy(force=force)
        if not is_output:
            array.flags.writeable = False
        return array

    @property
    def data(self) -> Tensor:
        found: Tensor = _torch.TensorBase.data.__get__(self)
        return found

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, Tensor):
            raise TypeError(f"Variable data has to be a tensor, but got {type(value).__name__}")
        if not value.is_cpu or value.layout != torch.strided:
            raise GraphError(
                f"a remote tensor cannot become a {value.layout} one on {value.device}, as with "
                ".to() or .data =. Its server has chosen its device: move only the local layers, "
                "or call recall() first"
            )
        proxy = self._handle.proxy
        if is_on(proxy, value):
            # `p.data -= x` assigns what it has read.
            if value._handle is not self._handle:  # type: ignore[attr-defined]
                rebind(self, value)
        else:
            with torch.inference_mode(value.is_inference()):
                rebind(self, proxy.upload(value))
            proxy.aliases.watch_values(self._handle.memory, value)

    def _prepare_to_be_data(self) -> None:
        """torch is about to give this wrapper's memory to a local tensor, so it gets the values.

        A weight is refused, since its copy would be meant as a tie, and would not follow it.
        """
        is_odd = self.storage_offset() or 0 in self.stride() or self.is_conj() or self.is_neg()
        if is_odd or self._handle.memory.is_weight:
            raise GraphError(
                "a remote tensor has no memory here to become another's .data: assign its .cpu()"
            )
        (values,) = fetch([self])
        with torch.inference_mode(self.is_inference()), _torch.unobserved():
            memory = values.new_empty_strided(self.shape, self.stride()).copy_(values)
        _torch.TensorBase.data.__set__(self, memory)
        self._handle.proxy.aliases.watch_values(self._handle.memory, memory)

    # Copies.

    def _as_plain(self) -> Tensor:
        plain: Tensor = fetch([self])[0]
        if isinstance(self, nn.Parameter):
            plain = nn.Parameter(plain, self.requires_grad)
        plain.requires_grad_(self.requires_grad).__class__ = self._local_class or type(plain)
        vars(plain).update({key: x for key, x in vars(self).items() if key not in OWN_ATTRIBUTES})
        return plain

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_plain().__reduce_ex__(protocol)

    def __copy__(self) -> Tensor:
        """As in torch, it shares the memory."""
        alias = self.data.requires_grad_(self.requires_grad)
        vars(alias).update({key: x for key, x in vars(self).items() if key != "_local_class"})
        return alias

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """As in torch, a parameter's copy has no attributes, and any other has copies of them."""
        plain = self._as_plain()
        is_parameter = isinstance(plain, nn.Parameter)
        plain.__dict__ = {} if is_parameter else copy.deepcopy(vars(plain), memo)
        plain.grad = None if is_parameter or not self.is_leaf else copy.deepcopy(self.grad, memo)
        return plain


class LocalCopy:
    """The values of one remote tensor, fetched at their first use. That tensor's views share it.

    They are fetched again, into the same memory, once an op has written to the remote tensor.
    """

    def __init__(self, tensor: RemoteTensor) -> None:
        self.handle, self.geometry = tensor._handle, Geometry.of(tensor)
        self.storage: torch.UntypedStorage | None = None
        self.is_lent = False
        """Whether other code has a pointer to it, and may so have newer values than the server."""
        self._stored_version: tuple[int, int] | None = None

    def _remote_version(self) -> tuple[int, int]:
        return self.handle.memory.version, self.handle.proxy.change_count

    @property
    def is_current(self) -> bool:
        return self._stored_version == self._remote_version()

    def mark_current(self) -> None:
        self._stored_version = self._remote_version()

    def store(self, values: Tensor) -> None:
        own, lazy = self.geometry._replace(offset=0), self.handle.flags
        is_plain = not (values.is_conj() or values.is_neg())
        is_whole = Geometry.of(values) == own and values.untyped_storage().nbytes() == own.end
        if self.storage is None and is_whole and is_plain:
            self.storage = values.untyped_storage()
        else:
            self.storage = torch.UntypedStorage(own.end) if self.storage is None else self.storage
            target = with_lazy_flags(own.over(self.storage), lazy)
            without_repeats(target).copy_(values[_first_of_repeats(target)])
        self.mark_current()

    def view_for(self, tensor: RemoteTensor) -> Tensor:
        assert self.storage is not None
        wanted, start = Geometry.of(tensor), self.geometry.offset * self.geometry.dtype.itemsize
        offset = max(wanted.offset - start // tensor.itemsize, 0)
        wanted = wanted._replace(offset=offset)
        if wanted.end > self.storage.nbytes():
            raise GraphError("this view of a remote tensor reaches past its copy: use .cpu()")
        with _torch.unobserved(), _torch.outside_inference():
            view = wanted.over(self.storage)
        return with_lazy_flags(view, tensor._handle.flags)


def _first_of_repeats(tensor: Tensor) -> tuple[slice, ...]:
    return tuple(slice(None if step else 1) for step in tensor.stride())


def without_repeats(tensor: Tensor) -> Tensor:
    """An expanded tensor, with one element in each dimension that repeats."""
    return tensor if all(tensor.stride()) else tensor[_first_of_repeats(tensor)]


def lazy_flags(tensor: Tensor) -> int:
    return Flag.CONJUGATE * tensor.is_conj() | Flag.NEGATIVE * tensor.is_neg()


def with_lazy_flags(tensor: T, flags: int) -> T:
    """Marks a new tensor as a conjugate or a negative view, if the flags say so."""
    if flags & (Flag.CONJUGATE | Flag.NEGATIVE):
        _torch.set_conjugate(tensor, bool(flags & Flag.CONJUGATE))
        _torch.set_negative(tensor, bool(flags & Flag.NEGATIVE))
    return tensor


def make_remote(handle: _C.Handle, geometry: Geometry) -> RemoteTensor:
    """For a tensor that the server has."""
    tensor: RemoteTensor = _torch.make_wrapper(*geometry.wrapper_arguments())
    handle.attach(with_lazy_flags(tensor, handle.flags))
    return tensor


def is_on(proxy: object, tensor: object) -> bool:
    return isinstance(tensor, RemoteTensor) and tensor._handle.proxy is proxy


def is_blank(value: object) -> bool:
    """Whether it is an offloaded weight that waits to be loaded."""
    return isinstance(value, RemoteTensor) and bool(value._handle.flags & Flag.BLANK)


def rebind(tensor: Any, value: Any) -> None:
    """Makes a remote tensor another name for `value`, as an assignment to `.data` does."""
    is_weight = tensor._local_class is not None
    if is_weight:
        tensor._handle.proxy.before_replacing_weight()
        value._handle.memory.is_weight = True
    _torch.TensorBase.data.__set__(tensor, value)
    tensor._handle, tensor._local_copy = value._handle, None if is_weight else value._local_copy


def in_parts(items: list[Any], sizes: list[int], most: int) -> list[list[Any]]:
    """Divides items into runs whose sizes add up to at most `most`. A larger item is alone."""
    parts: list[list[Any]] = []
    total = 0
    for item, size in zip(items, sizes, strict=True):
        if not parts or total + size > most:
            parts.append([])
            total = 0
        parts[-1].append(item)
        total += size
    return parts


def _read(wanted: list[tuple[_C.Handle, Geometry]]) -> list[Tensor]:
    """Takes one round trip to each server, unless that would pass the limit on a message."""
    found: dict[int, Tensor] = {}
    for proxy in dict.fromkeys(handle.proxy for handle, _ in wanted):
        places = [at for at, (handle, _) in enumerate(wanted) if handle.proxy is proxy]
        sizes = [wanted[at][1].nbytes for at in places]
        for part in in_parts(places, sizes, proxy.settings.limits.message_bytes // 2):
            found.update(zip(part, proxy.fetch([wanted[at][0].number for at in part]), strict=True))
    for at, (_, geometry) in enumerate(wanted):
        if (found[at].shape, found[at].dtype) != (geometry.sizes, geometry.dtype):
            raise GraphError(
                f"torch's meta kernel gave {geometry.dtype} of size {list(geometry.sizes)} for a "
                f"remote tensor, and the server made {found[at].dtype} of {list(found[at].shape)}"
            )
    return [found[at] for at in range(len(wanted))]


def _read_ahead(wanted: list[LocalCopy]) -> list[LocalCopy]:
    """A saver reads a state dict one entry at a time, so its small entries are fetched together."""
    entries = wanted[0].handle.proxy.entries
    if entries.get(wanted[0].handle.memory) is not wanted[0]:
        return []
    known = set(wanted)
    others = (each for each in entries.values() if each.storage is None and each not in known)
    readable = (each for each in others if not each.handle.flags & UNREADABLE)
    small = [each for each in readable if each.geometry.nbytes <= _SMALL_ENTRY_BYTES]
    ends = itertools.accumulate(each.geometry.nbytes for each in small)
    return [each for each, end in zip(small, ends, strict=True) if end <= _READ_AHEAD_BYTES]


def update_copies(copies: Iterable[LocalCopy], others: Sequence[RemoteTensor] = ()) -> list[Tensor]:
    """Returns the values of `others`, which come in the same round trip."""
    stale = [each for each in dict.fromkeys(copies) if not each.is_current]
    stale += _read_ahead(stale) if stale else []
    wanted = [(each.handle, each.geometry) for each in stale]
    found = _read(wanted + [(each._handle, Geometry.of(each)) for each in others])
    with _torch.unobserved(), _torch.outside_inference():
        for each, values in zip(stale, found, strict=False):
            each.store(values)
    return found[len(stale) :]


def _reads_copy(tensor: RemoteTensor) -> bool:
    """A copy is filled only if most of it is wanted. A large weight's would double its memory."""
    if (copy := tensor._local_copy) is None or copy.is_current:
        return copy is not None
    is_large_weight = tensor._handle.memory.is_weight and tensor.nbytes > _SMALL_ENTRY_BYTES
    return 2 * tensor.nbytes > copy.geometry.nbytes and not is_large_weight


def fetch(tensors: Sequence[Any], use: str = "reading a remote tensor") -> list[Any]:
    """The list with a new local tensor in place of each remote one. It has no history."""
    remote = [each for each in tensors if isinstance(each, RemoteTensor)]
    for tensor in remote:
        tensor._check_readable(use)
    cached: dict[int, Any] = {id(each): each._local_copy for each in remote if _reads_copy(each)}
    values = iter(update_copies(cached.values(), [x for x in remote if id(x) not in cached]))

    def local(tensor: RemoteTensor) -> Tensor:
        return cached[id(tensor)].view_for(tensor).clone() if id(tensor) in cached else next(values)

    with _torch.unobserved():
        return [local(each) if isinstance(each, RemoteTensor) else each for each in tensors]


class _Download(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: RemoteTensor, values: list[Tensor]) -> Tensor:
        ctx.proxy = tensor._handle.proxy
        ctx.set_materialize_grads(False)
        return values[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return upload_gradient(ctx.proxy, gradient), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Any:
        return fetch([tangent])[0]


class _Upload(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, proxy: Any) -> Any:
        return proxy.upload(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return download([gradient])[0], None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return tangent


def upload_gradient(proxy: Any, gradient: Tensor | None) -> Tensor | None:
    """A remote tensor's gradient goes to its server at once. Otherwise the sums along a residual
    path would be made on the client, at a round trip each."""
    # A sparse or a batched gradient has no storage, and goes with the op that reads it.
    if gradient is None or not _torch.has_storage(gradient) or is_on(proxy, gradient):
        return gradient
    uploaded: Tensor = _Upload.apply(gradient, proxy)
    return uploaded


def download(tensors: Sequence[Any]) -> list[Any]:
    """As `fetch`, but gradients find their way back through the copies."""
    if torch.compiler.is_compiling():
        return torch.compiler.disable(download)(tensors)  # type: ignore[no-any-return]
    remote = {id(each): each for each in tensors if isinstance(each, RemoteTensor)}
    copies = dict(zip(remote, fetch(list(remote.values())), strict=True))
    for key, tensor in remote.items():
        if (tensor.requires_grad and torch.is_grad_enabled()) or _torch.in_forward_mode():
            copies[key] = _Download.apply(tensor, [copies[key]])
    return [copies.get(id(each), each) for each in tensors]


_torch.never_compile(download)
_torch.never_compile(fetch)
