"""Moves modules to a worker, and back."""

import collections
import contextlib
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn, Unpack

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from gradwire import _C, _torch
from gradwire._format.inspection.text import size_text, table_lines
from gradwire._offload import nonpersistent_buffers, recall, shared_memory, stored_weights, weights
from gradwire._offload.connecting import Target
from gradwire._offload.hooks import EAGER_BYTES, ModuleHooks, hooks_on
from gradwire._offload.proxy import WorkerProxy
from gradwire._remote_tensors.failures import lost_tensor
from gradwire._remote_tensors.tensor import RemoteTensor, is_blank, is_on, update_copies
from gradwire._sessions import requests
from gradwire._sessions.children.environment import Python
from gradwire._transport.address import AddressLike
from gradwire._transport.settings import ConnectionOptions
from gradwire.errors import GraphError, LimitError, LinkError


class Offload(contextlib.AbstractContextManager["Offload"]):
    """What `offload` returns. As a context manager, it closes.

    Its counts are those of its session, which consecutive calls of `offload` may share.
    """

    def __init__(self, target: Target, worker: WorkerProxy) -> None:
        self._target, self._worker = target, worker
        self._whole: nn.Module = nn.ModuleList()
        self._hooks: ModuleHooks | None = None
        # How many ops the session had had when the modules were in place.
        self._ops_at_start = -1
        self._named_handles: dict[str, int] = {}
        self.resumed = False
        """Whether `name=` found a session, whose weights the modules have taken."""
        weakref.finalize(self, _stop_remembering_uploads, worker)

    def _move(self, whole: nn.Module, given: dict[int, RemoteTensor], fetches: bool) -> None:
        """Moves the modules in `whole`. `fetches` is the `fetch_outputs` of `offload`.

        `given` has new values on the worker for some of their tensors, by those tensors' ids.
        """
        worker, self._whole = self._worker, whole
        aliases = shared_memory.find_aliases(weights.tensors_of(whole))
        nonpersistent_buffers.keep_copies(whole)
        named: dict[str, Any] = weights.tensors_of(whole)
        loaded = [x for x in named.values() if is_on(worker, x) and x._local_class is None]
        shared = set()
        if self._target.address is not None:  # No other client comes to a worker of its own.
            shared = set(map(id, weights.tensors_of(whole, buffers=False).values()))
            weights.share_computed(worker, [*loaded, *given.values()])
        moving = list(filter(weights.will_move, named.values()))
        copies = weights.copy_to(worker, moving, shared, given)
        weights.uninterrupted(self._start, copies, loaded, fetches)
        while copies:
            weights.page_out_if_mapped(copies.pop()[1])  # It has the old contents now.
        for name, alias, original in aliases:
            worker.aliases.watch_version(memory := named[name]._handle.memory, alias, name)
            if id(named[name]) not in given:
                shared_memory.keep_original(memory, alias, original)
        worker.blank_names |= {x._handle.memory: key for key, x in named.items() if is_blank(x)}
        _C.trim_heap()

    def _start(self, copies: list[tuple[Tensor, Tensor]], loaded: list[Any], fetches: bool) -> None:
        self._hooks = ModuleHooks(self, self._worker, _roots_of(self._whole), fetches)
        self._worker.offloads.add(self)
        weights.replace_contents(copies)
        for tensor in loaded:  # These were made on the worker, and only now become weights.
            tensor._local_class = nn.Parameter if isinstance(tensor, nn.Parameter) else Tensor
            tensor._handle.memory.is_weight = True

    def _name_weights(self) -> None:
        """A named session calls it after each wait, since an assignment changes a handle."""
        tensors: dict[str, Any] = stored_weights.saved_tensors(self._whole)
        handles = {
            name: each._handle.number
            for name, each in tensors.items()
            if is_on(self._worker, each) and not is_blank(each)
        }
        if handles != self._named_handles:
            self._named_handles = handles
            self._worker.tell(requests.NameWeights(), handles)

    @property
    def sent_bytes(self) -> int:
        """How many bytes have gone to the worker."""
        return self._worker.sent_bytes

    @property
    def received_bytes(self) -> int:
        """How many bytes have come from the worker."""
        return self._worker.received_bytes

    @property
    def round_trips(self) -> int:
        """How often this process has waited for the worker."""
        return self._worker.round_trips

    @property
    def waits(self) -> collections.Counter[str]:
        """The round trips by `"file:line"`, of the innermost caller outside torch and gradwire."""
        return self._worker.waits.copy()

    def report(self) -> str:
        """A table of round trips and bytes by line, and the session's memory on the worker.

        A line's bytes are all that moved since the previous round trip.
        """
        worker = self._worker
        sent, received = worker.sent_by_line, worker.received_by_line
        rows = [
            (str(count), size_text(sent[line]), size_text(received[line]), line)
            for line, count in self.waits.most_common()
        ]
        used = 0 if worker.ending else worker.queue.used_bytes
        lines = table_lines((">Round trips", ">Sent", ">Received", "Line"), rows)
        memory = f"Memory at {worker.peer}: {size_text(used)} of {size_text(worker.memory_limit)}"
        return "\n".join([*lines, "", memory])

    def _can_share_with(self, target: Target) -> bool:
        is_open = self._hooks is not None and self._worker.ending is None
        is_unused = self._ops_at_start == self._worker.queue.total_op_count
        return is_open and is_unused and self._target == target

    def _others(self) -> list[nn.Module]:
        """The modules of the other Offloads that share its session."""
        return [each._whole for each in self._worker.offloads if each is not self]

    def recall(self) -> None:
        """Brings every tensor back and ends the session, after which the modules are ordinary ones.

        If the worker cannot be reached, nothing changes, and it can be called again.
        """
        if self._hooks is None:
            return self._end([])
        worker, failure = self._worker, None
        try:
            worker.upload_lent_copies()
            worker.wait()
            worker.aliases.check_local_writes()
        except (GraphError, LimitError) as error:
            failure = error  # The weights are worth having all the same.
        tensors = list(worker.live_tensors())
        if self._others():
            # The other outputs stay on the worker, where they may yet be discarded.
            small = [x for x in tensors if x.nbytes <= EAGER_BYTES and not weights.is_lost(x)]
            update_copies([each._local_copy for each in small if each._local_copy is not None])
            tensors = recall.belonging_to(worker, self._whole, [])
        copies = recall.fetch_all(worker, tensors)
        worker.outlives_client = False
        weights.uninterrupted(self._end, copies)
        left = {id(each) for each in tensors if is_on(worker, each)}
        if names := [name for name, x in weights.tensors_of(self._whole).items() if id(x) in left]:
            raise lost_tensor(f"{', '.join(names)} could not be recalled") from failure
        nonpersistent_buffers.drop_copies(self._whole)
        if failure is not None:
            raise failure

    def close(self, discard: bool = False) -> None:
        """Recalls, since the worker may have the only copy of trained weights.

        Args:
            discard: If true, nothing comes back. The modules then have no values until they are
                offloaded again and loaded.
        """
        if not discard:
            return self.recall()
        self._worker.outlives_client = False
        self._discard()

    def _discard(self) -> None:
        if self._hooks is not None and (others := self._others()):
            recall.discard(self._worker, recall.belonging_to(self._worker, self._whole, others))
        self._end([])

    def _end(self, copies: list[tuple[RemoteTensor, Tensor]]) -> None:
        recall.replace_contents(self._worker, copies)
        if self._hooks is not None:
            self._hooks.remove()
            self._hooks = None
        self._worker.offloads.discard(self)
        if not self._worker.offloads:
            self._worker.close()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if error is not None and self._worker.outlives_client:
            return  # The process may be about to end, and a named session is kept for just that.
        # A second attempt would take another timeout, and hide the first error.
        if not (isinstance(error, LinkError) and self._worker.is_unreachable):
            self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Offload belongs to the process that made it, and cannot be copied")

    def __repr__(self) -> str:
        state = ", closed" if self._hooks is None else ""
        return f"Offload({len(_roots_of(self._whole))} modules, {self._worker.peer!r}{state})"


def _stop_remembering_uploads(worker: WorkerProxy) -> None:
    if not list(worker.offloads):
        worker.uploads.close()


def offload(
    modules: nn.Module | Iterable[nn.Module],
    address: AddressLike | None = None,
    *,
    weights: str | os.PathLike[str] | None = None,
    name: str | None = None,
    fetch_outputs: bool = True,
    python: Python = None,
    device: torch.device | str | None = None,
    synchronous: bool = False,
    **options: Unpack[ConnectionOptions],
) -> Offload:
    """Moves modules to a worker. Their tensors live there, and their code's ops run there.

    Args:
        modules: A module, or modules that run one after another.
        address: That of a `worker`, or `"ssh://[user@]host[:port]"`, which starts a worker on that
            machine or joins this user's. With none, it starts a worker on this machine.
        weights: The worker reads the modules' weights from here, by their state dict names. It is
            a safetensors or gradwire file on the worker, a folder of them, or
            `"hf://owner/name"`. The modules may be on the meta device.
        name: Names the session, which the worker then keeps if this process ends without closing
            it. If the worker has such a session, the modules take its weights.
            `Offload.resumed` tells whether it had.
        fetch_outputs: Whether what is computed from the last module's results runs here. If false,
            they stay on the worker, and so do the losses and the sampling.
        python: The interpreter or environment of a worker that this call starts.
        device: The device of a worker that this call starts.
        synchronous: Whether each op is waited for, so that a failing one raises at its own line.
        **options: Those of any connection, such as `token` and `timeout`.
    """
    whole = modules if isinstance(modules, nn.Module) else nn.ModuleList(_listed(modules))
    source = None if weights is None else os.fspath(weights)
    if name is not None and not (isinstance(name, str) and name and address is not None):
        raise ValueError("name= takes some text, and needs an address whose worker can keep it")
    earlier = _earlier_offloads(_listed(_roots_of(whole)))
    _check_holders(whole)
    _check_movable(whole, source is not None)
    with session_for(Target(address, python, device, synchronous, options), name is None) as made:
        for each in earlier:
            each._discard()
        worker = made._worker
        given = {} if name is None else stored_weights.take_over(worker, name, whole)
        made.resumed = bool(given)
        if not given and source is not None:
            given = stored_weights.read(worker, source, whole)
        made._move(whole, given, fetch_outputs)
        if name is not None:
            worker.outlives_client, worker.after_wait = True, weakref.WeakMethod(made._name_weights)
            made._name_weights()
    return made


_latest = threading.local()


@contextlib.contextmanager
def session_for(target: Target, may_share: bool = True) -> Iterator[Offload]:
    """Yields an Offload that has no modules yet. If the block fails, it is undone.

    Calls to one worker that follow each other, with no op in between, are taken to be for one
    model. They share a session, so that a tensor passes between their modules without a wait.
    """
    last: Offload | None = getattr(_latest, "offload", lambda: None)() if may_share else None
    if last is not None and not last._can_share_with(target):
        last = None
    made = Offload(target, target.connect() if last is None else last._worker)
    try:
        if last is None:
            made._worker.start()
        yield made
    except BaseException:
        made.recall()  # After Ctrl-C, say, the worker may have the only copy of the weights.
        raise
    if last is not None and last._hooks is not None:
        last._hooks.is_followed = True
        recall.watch_optimizers()
    if may_share and target.address is not None:
        made._ops_at_start, _latest.offload = made._worker.queue.total_op_count, weakref.ref(made)


def _roots_of(whole: nn.Module) -> list[nn.Module]:
    return list(whole) if isinstance(whole, nn.ModuleList) else [whole]


def _listed(modules: object) -> list[nn.Module]:
    roots: list[Any] = list(modules) if isinstance(modules, Iterable) else [modules]
    if strangers := [each for each in roots if not isinstance(each, nn.Module)]:
        raise TypeError(f"offload takes modules, not a {type(strangers[0]).__name__}")
    if not roots:
        raise ValueError("offload was given no modules")
    return roots


def _earlier_offloads(roots: list[nn.Module]) -> list[Offload]:
    """Those that have lost their worker, and that a new one takes the place of.

    A part of the modules may be on a worker that is well, and then stays there.
    """
    lost = []
    for root in roots:
        for module in root.modules():
            if (hooks := hooks_on(module)) is None:
                continue
            if hooks.worker.ending is not None or hooks.worker.is_unreachable:
                lost.append(hooks.owner)
            elif module is root or all(isinstance(x, RemoteTensor) for x in root.parameters()):
                raise GraphError(
                    f"this {type(root).__name__} is on the worker at {hooks.worker.peer} already: "
                    "call recall() first"
                )
    return lost


def _check_holders(whole: nn.Module) -> None:
    """These hold their tensors in C++, and would go on with the local ones."""
    for module in whole.modules():
        if isinstance(module, torch.jit.ScriptModule) and weights.tensors_of(module):
            raise GraphError("a TorchScript module's weights cannot move: keep that layer local")
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        wrappers = _torch.live_instances(DistributedDataParallel)
        wrapped = {id(each) for wrapper in wrappers for each in wrapper.parameters()}
        if any(id(each) in wrapped for each in whole.parameters()):
            raise GraphError(
                "these layers are in a DistributedDataParallel, which would stop averaging their "
                "gradients: wrap only the layers that stay local"
            )


def _check_movable(whole: nn.Module, is_replaced: bool) -> None:
    """A buffer of an odd kind stays local, and a tied weight on the worker that has it."""
    parameters = weights.tensors_of(whole, buffers=False)
    for name, tensor in weights.tensors_of(whole).items():
        if is_lazy(tensor):
            raise GraphError(f"{name} is not initialized yet: run the model once before offload")
        if not (tensor.is_cpu or tensor.is_meta):
            raise GraphError(f"{name} is on {tensor.device}: offload takes modules on the CPU")
        has_worker = isinstance(tensor, RemoteTensor) and type(tensor._handle.proxy) is WorkerProxy
        if has_worker and is_replaced and not weights.is_lost(tensor):
            raise GraphError(f"{name} is on a worker already, so weights= cannot replace it")
        # Its kernels need pointers, and its scales are attributes that would stay here.
        is_bitsandbytes = type(tensor).__module__.startswith("bitsandbytes")
        if name in parameters and (is_bitsandbytes or not (weights.can_move(tensor) or has_worker)):
            raise GraphError(
                f"{name} is a {type(tensor).__name__} with the layout {tensor.layout}, and a "
                "worker holds only dense tensors and those that are made of them. Keep its layer "
                "local, or if it is quantized, quantize it with torchao"
            )
