"""Checks for the ops whose kernels trust their arguments, and would crash on wrong ones.

A check takes an op's arguments by their names in its schema, and raises ValueError. It only reads,
so a valid op runs as it would have, and makes the same node. An op that is given its results runs
no kernel, and its unsaved arguments are stand-ins: there, what its backward will read is checked.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

Check = Callable[..., None]

_MAX_MODE = 2

asserts_on_device = ContextVar("asserts_on_device", default=False)
"""Whether an accelerator checks its own values, so that nothing waits for it. A failure then comes
later, as that device's assertion."""


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _within(name: str, values: Tensor, low: float, high: float) -> None:
    """Both ends are included."""
    if not values.numel() or values.is_meta:
        return
    problem = f"its {name} are not all from {low} to {high}"
    least, most = torch.aminmax(values.detach())
    if asserts_on_device.get() and not values.is_cpu:
        torch.ops.aten._assert_async.msg((least >= low) & (most <= high), problem)
    else:
        _require(low <= least.item() <= most.item() <= high, problem)


def _sized(count: int, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.numel() != count:
            raise ValueError(f"its {name} has {tensor.numel()} elements, and needs {count}")


def _shaped(shape: Sequence[int], **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.shape != tuple(shape):
            raise ValueError(f"its {name} has shape {list(tensor.shape)}, and needs {list(shape)}")


def last_offset(sizes: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie between a tensor's first element and its last."""
    return sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))


def _view(
    self: Tensor, size: list[int], stride: list[int], storage_offset: int | None = None, **_: Any
) -> None:
    """The rest of the input's storage may be the reader's own memory."""
    start = 0 if storage_offset is None else storage_offset - self.storage_offset()
    _require(min([0, *size, *stride]) == 0, "its view has a negative size or stride")
    last = last_offset(self.shape, self.stride()) if self.numel() else -1
    inside = start >= 0 and start + last_offset(size, stride) <= last
    _require(inside or 0 in size, "its view reaches outside of its input")


def relative_view(self: Tensor, storage_offset: int, **others: Any) -> None:
    _view(self, storage_offset=int(self.storage_offset()) + storage_offset, **others)


def _indexing(self: Tensor, indices: list[Tensor | None], **_: Any) -> None:
    dimension = 0
    for index in indices:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            dimension += index.dim()
            continue
        if index is not None:
            _within("indices", index, -self.size(dimension), self.size(dimension) - 1)
        dimension += 1


def _pooling(rank: int, grad_output: Tensor, self: Tensor, indices: Tensor, **_: Any) -> None:
    _shaped((*self.shape[:-rank], *indices.shape[-rank:]), output=grad_output, index=indices)
    _within("pooling indices", indices, 0, prod(self.shape[-rank:]) - 1)


def _given_pooling(rank: int, self: Tensor, results: Sequence[Tensor], **_: Any) -> None:
    _pooling(rank, results[0], self, results[1])


def _pooling_samples(random_samples: Tensor, **_: Any) -> None:
    _within("random samples", random_samples, 0, 1)


def _embedding(grad: Tensor, indices: Tensor, num_weights: int, **_: Any) -> None:
    _shaped((*indices.shape, grad.size(-1)), output=grad)
    _within("indices", indices, 0, num_weights - 1)


def _dense_embedding(grad_output: Tensor, **arguments: Any) -> None:
    _embedding(grad_output, **arguments)


def _given_embedding(weight: Tensor, indices: Tensor, results: Tensor, **_: Any) -> None:
    _embedding(results, indices, weight.size(0))


def _offsets(offsets: Tensor, count: int) -> None:
    _within("offsets", offsets, 0, count)
    _within("steps between offsets", offsets.diff(), 0, count)


def _bags(weight: Tensor, indices: Tensor, offsets: Tensor, **_: Any) -> None:
    _within("indices", indices, 0, weight.size(0) - 1)
    _offsets(offsets, indices.numel())


def _bags_backward(
    grad: Tensor, indices: Tensor, offset2bag: Tensor, mode: int, **others: Any
) -> None:
    rows = others["num_weights"] if "num_weights" in others else others["weight"].size(0)
    _within("indices", indices, 0, rows - 1)
    _sized(indices.numel(), per_sample_weights=others.get("per_sample_weights"))
    if "offsets" in others:
        _offsets(others["offsets"], indices.numel())
        # A last offset may end the last bag, and then it lies past all indices.
        _within("spare offsets", others["offsets"][grad.size(0) :], *[indices.numel()] * 2)
    if offset2bag.numel() or "offsets" not in others:
        _sized(indices.numel(), offset2bag=offset2bag)
        _within("bag numbers", offset2bag, 0, grad.size(0) - 1)
    if mode and "bag_size" in others:
        _require(others["bag_size"].numel() >= grad.size(0), "it lacks the sizes of some bags")
    if mode == _MAX_MODE and "maximum_indices" in others:
        _shaped(grad.shape, maximum_indices=others["maximum_indices"])
        _within("indices of maxima", others["maximum_indices"], -1, rows - 1)


def _given_bags(results: Sequence[Tensor], **arguments: Any) -> None:
    output, bags, sizes, maxima = results
    _bags_backward(output, offset2bag=bags, bag_size=sizes, maximum_indices=maxima, **arguments)


def _segments(data: Tensor, axis: int, lengths: Any, offsets: Any, **_: Any) -> None:
    if lengths is not None:
        _within("lengths", lengths, 0, data.size(axis))
        _within("total lengths", lengths.sum(-1), 0, data.size(axis))
    if offsets is not None:
        _offsets(offsets, data.size(axis))


def _batch_norm(input: Tensor, training: bool = True, **others: Any) -> None:
    """Some overloads lack some of these arguments."""
    statistics = {name: others.get(name) for name in ("running_mean", "running_var")}
    _sized(input.size(1), weight=others.get("weight"), bias=others.get("bias"), **statistics)
    has_statistics = all(tensor is not None for tensor in statistics.values())
    _require(training or has_statistics, "outside training, it needs running statistics")


def _batch_norm_backward(grad_out: Tensor, input: Tensor, **others: Any) -> None:
    training = others.get("train", others.get("update"))
    _batch_norm(input, bool(training), **others)
    _shaped(input.shape, output=grad_out)
    if training:
        saved = {name: tensor for name, tensor in others.items() if name.startswith("save_")}
        _require(all(tensor is not None for tensor in saved.values()), "it lacks saved statistics")
        _sized(input.size(1), **saved)


def _given_batch_norm(results: Sequence[Tensor], training: bool = True, **others: Any) -> None:
    others.update(bias=None, save_mean=results[1], save_invstd=results[2])
    _batch_norm_backward(results[0], train=training, **others)


def _layer_norm_backward(grad_out: Tensor, input: Tensor, **others: Any) -> None:
    _shaped(input.shape, output=grad_out)
    rows = prod(input.shape[: input.dim() - len(others["normalized_shape"])])
    _sized(rows, mean=others.get("mean"), rstd=others["rstd"])


def _given_layer_norm(results: Sequence[Tensor], **arguments: Any) -> None:
    mean = results[1] if len(results) > 2 else None
    _layer_norm_backward(results[0], mean=mean, rstd=results[-1], **arguments)


def _weight_norm(v: Tensor, g: Tensor, dim: int, results: Any, **_: Any) -> None:
    _sized(v.size(dim), g=g)
    if results is not None:
        _shaped(v.shape, output=results[0])
        _sized(v.size(dim), norm=results[1])


def _given_attention(query: Tensor, key: Tensor, value: Tensor, results: Any, **_: Any) -> None:
    _shaped(query.shape, output=results[0])
    _shaped(query.shape[:-1], logsumexp=results[1])
    _shaped((query.size(0), key.size(1), key.size(2), query.size(3)), key=key, value=value)


def _given_likelihood(self: Tensor, target: Tensor, ignore_index: int, **others: Any) -> None:
    _within("targets", target[target != ignore_index], 0, self.size(1) - 1)
    _sized(self.size(1), weight=others["weight"])


def _table(*rows: tuple[str, Check]) -> dict[str, Check]:
    return {f"aten::{name}": check for names, check in rows for name in names.split()}


_POOLS = "max_pool{0}d_with_indices{1} adaptive_max_pool{0}d{1} fractional_max_pool{0}d{1}"
_UNSAFE_INDEXING = "_unsafe_index.Tensor _unsafe_index_put"
_NORMS = """native_batch_norm _native_batch_norm_legit _native_batch_norm_legit.no_stats
    _native_batch_norm_legit_functional _batch_norm_with_update _batch_norm_with_update_functional
    cudnn_batch_norm miopen_batch_norm"""
_FROZEN_NORMS = "_native_batch_norm_legit_no_training _batch_norm_no_update"

COMPUTED = _table(
    ("as_strided as_strided_ as_strided_copy as_strided_scatter", _view),
    ("_reshape_alias _reshape_alias_copy", _view),
    (f"{_UNSAFE_INDEXING} _index_put_impl _index_put_impl_", _indexing),
    *((_POOLS.format(rank, "_backward"), partial(_pooling, rank)) for rank in (2, 3)),
    ("fractional_max_pool2d fractional_max_pool3d", _pooling_samples),
    ("embedding_backward embedding_sparse_backward", _embedding),
    ("embedding_dense_backward", _dense_embedding),
    ("embedding_bag embedding_bag.padding_idx _embedding_bag _embedding_bag_forward_only", _bags),
    ("_embedding_bag_backward _embedding_bag_per_sample_weights_backward", _bags_backward),
    ("_embedding_bag_dense_backward _embedding_bag_sparse_backward", _bags_backward),
    ("segment_reduce _segment_reduce_backward", _segments),
    (f"{_NORMS} batch_norm_update_stats", _batch_norm),
    (_FROZEN_NORMS, partial(_batch_norm, training=False)),
    ("native_batch_norm_backward batch_norm_backward", _batch_norm_backward),
    ("native_layer_norm_backward _fused_rms_norm_backward", _layer_norm_backward),
    ("_weight_norm_interface", _weight_norm),
) | {"gw::as_strided": relative_view}

GIVEN = _table(
    # Being composite, this runs its kernels whatever it is given.
    ("embedding_bag embedding_bag.padding_idx", _bags),
    (_UNSAFE_INDEXING, _indexing),
    *((_POOLS.format(rank, ""), partial(_given_pooling, rank)) for rank in (2, 3)),
    ("embedding", _given_embedding),
    ("_embedding_bag", _given_bags),
    ("segment_reduce", _segments),
    (_NORMS, _given_batch_norm),
    (_FROZEN_NORMS, partial(_given_batch_norm, training=False)),
    ("native_layer_norm _fused_rms_norm", _given_layer_norm),
    ("_weight_norm_interface", _weight_norm),
    ("_scaled_dot_product_flash_attention_for_cpu", _given_attention),
    ("nll_loss2d_forward", _given_likelihood),
)
