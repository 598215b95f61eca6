"""Moves modules to a worker, and back."""

import weakref
from collections.abc import Iterable
from typing import Any, NoReturn, Self, Unpack

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from gradwire import _C, _torch
from gradwire._offload import nonpersistent_buffers, recall, shared_memory, weights
from gradwire._offload.hooks import ModuleHooks, hooks_on
from gradwire._offload.proxy import WorkerProxy
from gradwire._remote_tensors.failures import lost_tensor
from gradwire._remote_tensors.tensor import RemoteTensor, is_on
from gradwire._sessions.children.process import ChildProcess
from gradwire._transport.address import AddressLike, parse_address
from gradwire._transport.settings import ConnectionOptions, Settings, settings_for_ops
from gradwire.errors import GraphError, LimitError, LinkError


class Offload:
    """What `offload` returns. As a context manager, it closes."""

    def __init__(self, modules: list[nn.Module], worker: WorkerProxy) -> None:
        self._roots, self._worker = modules, worker
        self._hooks: ModuleHooks | None = None
        weakref.finalize(self, worker.uploads.close)

    def _start(self, copies: list[tuple[Tensor, Tensor]]) -> None:
        self._hooks = ModuleHooks(self, self._worker, self._roots)
        weights.replace_contents(copies)

    @property
    def sent_bytes(self) -> int:
        return self._worker.sent_bytes

    @property
    def received_bytes(self) -> int:
        return self._worker.received_bytes

    @property
    def round_trips(self) -> int:
        """How often this process has waited for the worker."""
        return self._worker.round_trips

    def recall(self) -> None:
        """Brings every tensor back and ends the session, after which the modules are ordinary ones.

        If the worker cannot be reached, nothing changes, and it can be called again.
        """
        if self._hooks is None:
            return self._worker.close()
        failure = None
        try:
            self._worker.wait()
            self._worker.aliases.check_local_writes()
        except (GraphError, LimitError) as error:
            failure = error  # The weights are worth having all the same.
        self._worker.aliases.clear()
        weights.uninterrupted(self._end, recall.fetch_all(self._worker))
        if names := [
            name for name, x in _tensors_of(self._roots).items() if is_on(self._worker, x)
        ]:
            raise lost_tensor(f"{', '.join(names)} could not be recalled") from failure
        nonpersistent_buffers.drop_copies(nn.ModuleList(self._roots))
        if failure is not None:
            raise failure

    def close(self, discard: bool = False) -> None:
        """Recalls, since the worker may have the only copy of trained weights.

        With `discard`, the modules have no values until they are offloaded again and loaded.
        """
        if discard:
            self._end([])
        else:
            self.recall()

    def _end(self, copies: list[tuple[RemoteTensor, Tensor]]) -> None:
        recall.replace_contents(self._worker, copies)
        if self._hooks is not None:
            self._hooks.remove()
            self._hooks = None
        self._worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        # A second attempt would take another timeout, and hide the first error.
        if not (isinstance(error, LinkError) and self._worker.is_unreachable):
            self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Offload belongs to the process that made it, and cannot be copied")

    def __repr__(self) -> str:
        state = ", closed" if self._hooks is None else ""
        return f"Offload({len(self._roots)} modules, {self._worker.peer!r}{state})"


def offload(
    modules: nn.Module | Iterable[nn.Module],
    address: AddressLike | None = None,
    *,
    synchronous: bool = False,
    **options: Unpack[ConnectionOptions],
) -> Offload:
    """Moves a module, or modules that run one after another, to the `worker` at `address`.

    Their parameters and buffers live there, and the ops that their code issues run there. What is
    computed from the last module's results runs here. With no address, it starts a worker on this
    machine. With `synchronous`, each op is waited for, so one that fails raises where it is called.
    """
    roots = _listed(modules)
    settings = settings_for_ops(options)
    earlier = _earlier_offloads(roots)
    _check_holders(roots)
    _check_movable(_tensors_of(roots))
    aliases = shared_memory.find_aliases(_tensors_of(roots))
    worker = _connect(address, settings, synchronous, options)
    made = Offload(roots, worker)
    try:
        for each in earlier:
            each.close(discard=True)
        nonpersistent_buffers.keep_copies(nn.ModuleList(roots))
        named: dict[str, Any] = _tensors_of(roots)
        moving = [
            each for each in named.values() if weights.can_move(each) or weights.is_lost(each)
        ]
        copies = weights.copy_to(worker, moving, shares=address is not None)
        weights.uninterrupted(made._start, copies)
        while copies:
            weights.page_out_if_mapped(copies.pop()[1])  # It has the old contents now.
        for name, alias in aliases:
            worker.aliases.watch_version(named[name]._handle.memory, alias, name)
        _C.trim_heap()
        return made
    except BaseException:
        made.recall()  # After Ctrl-C, say, the worker may have the only copy of the weights.
        raise


def _listed(modules: object) -> list[nn.Module]:
    if isinstance(modules, nn.Module) and not isinstance(modules, nn.ModuleList):
        return [modules]
    roots: list[Any] = list(modules) if isinstance(modules, Iterable) else [modules]
    if strangers := [each for each in roots if not isinstance(each, nn.Module)]:
        raise TypeError(f"offload takes modules, not a {type(strangers[0]).__name__}")
    if not roots:
        raise ValueError("offload was given no modules")
    return roots


def _tensors_of(roots: list[nn.Module]) -> dict[str, Tensor]:
    """Each once, under its first name."""
    whole = roots[0] if len(roots) == 1 else nn.ModuleList(roots)
    return {**dict(whole.named_parameters()), **dict(whole.named_buffers())}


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


def _check_holders(roots: list[nn.Module]) -> None:
    """These hold their tensors in C++, and would go on with the local ones."""
    for module in nn.ModuleList(roots).modules():
        if isinstance(module, torch.jit.ScriptModule) and _tensors_of([module]):
            raise GraphError("a TorchScript module's weights cannot move: keep that layer local")
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        wrappers = _torch.live_instances(DistributedDataParallel)
        wrapped = {id(each) for wrapper in wrappers for each in wrapper.parameters()}
        if any(id(each) in wrapped for each in _tensors_of(roots).values()):
            raise GraphError(
                "these layers are in a DistributedDataParallel, which would stop averaging their "
                "gradients: wrap only the layers that stay local"
            )


def _check_movable(tensors: dict[str, Tensor]) -> None:
    """A buffer of an odd kind stays local, and a tied weight on the worker that has it."""
    for name, tensor in tensors.items():
        if is_lazy(tensor):
            raise GraphError(f"{name} is not initialized yet: run the model once before offload")
        if not (tensor.is_cpu or tensor.is_meta):
            raise GraphError(f"{name} is on {tensor.device}: offload takes modules on the CPU")
        is_on_worker = (
            isinstance(tensor, RemoteTensor) and type(tensor._handle.proxy) is WorkerProxy
        )
        is_odd = not (weights.can_move(tensor) or is_on_worker)
        if is_odd and isinstance(tensor, nn.Parameter):
            raise GraphError(
                f"{name} is a {type(tensor).__name__} with the layout {tensor.layout}, and a "
                "worker holds only plain dense tensors: keep its layer local"
            )


def _connect(
    address: AddressLike | None, settings: Settings, synchronous: bool, options: ConnectionOptions
) -> WorkerProxy:
    if address is not None:
        return WorkerProxy(parse_address(address), settings, synchronous)
    # Only this user can open its socket, so it has no use for these.
    local_settings = settings_for_ops(options | {"token": None, "tls": None})
    local = ChildProcess(
        "the worker on this machine",
        "gradwire._offload.worker.child",
        [torch.get_num_threads(), settings.timeout],
        timeout=settings.timeout,
    )
    try:
        worker = WorkerProxy(local.address, local_settings, synchronous)
    except BaseException:
        local.close()
        raise
    worker.after_close = local.close
    return worker
