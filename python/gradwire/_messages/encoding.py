"""From an object to a sealed message, ready to be written."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn
from torch.autograd import forward_ad

from gradwire import _C, _torch
from gradwire._contract import Reduce, ReducedObject
from gradwire._format import codecs, files, signing
from gradwire._messages import receipts
from gradwire._objects import attributes, naming, registry, sending, state_dicts, views
from gradwire.errors import GraphError

if TYPE_CHECKING:
    from gradwire._capture.recorder.record import Record

_DIFFERENTIABLE = _C.TENSOR_REQUIRES_GRAD | _C.TENSOR_HISTORY


class Outgoing(NamedTuple):
    """A sealed message. It borrows its tensors' memory, so write it before they change."""

    encoder: _C.Encoder
    size: int
    targets: dict[int, Tensor]
    """By row: the tensors that the reader may have gradients for."""
    key: signing.Key | None

    def to_bytes(self) -> bytes:
        return self.encoder.to_bytes(signing.signer(self.key))

    def write(self, file: Any) -> None:
        self.encoder.write(file, signing.signer(self.key))

    def save(self, file: files.File, *, durable: bool = False) -> None:
        with files.writing(file, durable=durable) as opened:
            self.write(opened)


def _check_options(record: object, weights: str, hooks: str, codec: str | None) -> None:
    if record is not None:
        from gradwire._capture.recorder.record import Record, StoredRecord

        if not isinstance(record, Record) or isinstance(record, StoredRecord):
            raise TypeError(f"record must be what `with record() as ...` yields, not {record!r}")
    if weights not in ("embed", "ref"):
        raise ValueError(f'weights must be "embed" or "ref", not {weights!r}')
    if hooks not in ("error", "drop"):
        raise ValueError(f'hooks must be "error" or "drop", not {hooks!r}')
    if codec is not None:
        codecs.check(codec)


def _omitting_stage_grads(encoder: _C.Encoder, reduce: Reduce, value: Any) -> Any:
    """As `reduce`, but leaves out a stage's gradients, which would disclose the last batch."""
    reduced = reduce(value)
    if type(reduced) is ReducedObject and reduced.kind == "stage":
        encoder.omit_grads(reduced.contents["tensors"].values())
    return reduced


def _start(
    obj: Any, graph: bool, grads: bool | None, weights: list[Tensor], keeps_gaps: bool
) -> _C.Encoder:
    sends_grads = True if grads is None else grads
    encoder = _C.Encoder(sends_grads, keeps_gaps)
    if weights:
        encoder.omit_grads(weights)
    reduce = registry.reducer(graph, sends_grads)
    if grads is None:
        reduce = partial(_omitting_stage_grads, encoder, reduce)
    sending.add_object(encoder, obj, reduce)
    if encoder.roots_share():
        views.link_views(encoder)
    return encoder


def _check_leaf_hooks(encoder: _C.Encoder, name_of: Callable[[Tensor], str | None]) -> None:
    for leaf in encoder.tensors(_C.TENSOR_REQUIRES_GRAD).values():
        if _torch.leaf_hooks(leaf) or _torch.post_accumulate_hooks(leaf):
            from gradwire._capture.hooks import check_leaf

            check_leaf(leaf, name_of)


def _check_tangents(encoder: _C.Encoder) -> None:
    for tensor in encoder.tensors(0).values():
        if forward_ad.unpack_dual(tensor).tangent is not None:
            raise GraphError("a forward-mode tangent cannot travel; send what unpack_dual returns")


def encode(
    obj: Any,
    *,
    record: "Record | None" = None,
    graph: bool = True,
    model: nn.Module | None = None,
    names: Mapping[str, Tensor] | None = None,
    weights: str = "embed",
    grads: bool | None = None,
    hooks: str = "error",
    codec: str | None = None,
    key: signing.Key | None = None,
    replies: bool = True,
    keeps_gaps: bool = False,
    set_aside: Callable[[_C.Encoder], None] | None = None,
) -> Outgoing:
    """The options are those of `dumps`. Without `replies`, `dumps_grads` cannot answer it.

    `keeps_gaps` is for tensors that a run goes on computing with: kernels round by whether there
    are gaps, so a view that is made compact keeps narrow ones even if it needs no gradient.
    `set_aside` may leave out the values of tensors that travel another way.
    """
    _check_options(record, weights, hooks, codec)
    named = {} if model is None and names is None else naming.collect_names(model, names)
    by_reference = weights == "ref"
    if by_reference and model is None and names is None:
        raise GraphError('weights="ref" needs model= or names= to say which tensors are weights')
    omitted = [item.tensor for item in named.values() if item.is_weight] if by_reference else []
    with _torch.unobserved():
        encoder = _start(obj, graph, grads, omitted, keeps_gaps)
        if _torch.in_forward_mode() and not _torch.below_autograd():
            _check_tangents(encoder)
        if graph and encoder.tensors(_C.TENSOR_HISTORY):
            from gradwire._capture.lifter.lifter import write_graph

            for use_record in (True, False):
                if write_graph(
                    encoder,
                    record,
                    use_record=use_record,
                    drops_hooks=hooks == "drop",
                    name_of=naming.NameFinder(named),
                    model=model,
                ):
                    break
                encoder = _start(obj, graph, grads, omitted, keeps_gaps)
        if grads and replies:
            state_dicts.add_gradients(encoder, obj, named)
        targets = encoder.tensors(_DIFFERENTIABLE)
        message_id = _C.NO_ID
        if targets:
            if graph and hooks == "error":
                _check_leaf_hooks(encoder, naming.NameFinder(named))
            if replies:
                message_id = receipts.issue(targets, encoder.tensors(0))
        attributes.add_grad_dtypes(encoder)
        # This may add weights that the graph holds and no gradient reaches.
        if named:
            naming.name_leaves(encoder, named, by_reference)
        if encoder.tensors_with_attributes():
            attributes.add_attributes(encoder, omitted)
        if set_aside is not None:
            set_aside(encoder)
        number = codecs.number_of(codecs.lossless_part(codec) if graph else codec) if codec else 0
        return Outgoing(encoder, encoder.seal(message_id, key is not None, number), targets, key)


_torch.never_compile(encode)
