"""Rules for the operations whose operands or results need not share a device."""

from typing import Any

import torch
from torch import Tensor

from .driver import HOST, label
from .operations import Call, common_device, compute, rule
from .tags import index_of, place, tensors_in

_ACROSS_DEVICES = ("copy_", "_foreach_copy_", "set_", "data.__set__", "backward", "broadcast_tensors")
_ON_METADATA = ("is_same_size", "is_set_to", "result_type", "_has_compatible_shallow_copy_type")
# The general rule would do for these too, but they are called too often for its cost.
_FREQUENT_METHODS = (
    *("size", "dim", "numel", "stride", "item", "tolist", "__len__", "__hash__", "element_size", "data_ptr"),
    *("is_contiguous", "is_complex", "is_floating_point", "untyped_storage", "_set_grad_enabled"),
)
_FREQUENT_PROPERTIES = (
    *("shape", "dtype", "ndim", "layout", "data", "requires_grad", "grad_fn"),
    *("is_leaf", "is_sparse", "is_nested", "is_meta"),
)

rule(*_ACROSS_DEVICES, *_ON_METADATA, *_FREQUENT_METHODS)(Call.run)
rule(*(f"{name}.__get__" for name in _FREQUENT_PROPERTIES))(Call.run)


@rule("record_stream")
def _record_stream(call: Call) -> None:
    """There is no cached memory to protect."""


@rule("view_as", "expand_as", "reshape_as", "resize_as_", "tensor_split", "ctc_loss", "_nested_view_from_jagged")
def _follow_first(call: Call) -> Any:
    first, *others = call.operands()
    return compute(call, unchecked=[other for other in others if other is not first])


@rule("__getitem__", "__setitem__", "index_put", "index_put_")
def _index(call: Call) -> Any:
    tensor, value = call.args[0], call.argument(2, "values")
    index = index_of(tensor)
    keys = [key for key in tensors_in(call.args[1:2]) if key.dim() or key.dtype == torch.bool]
    if any(index_of(key) not in (HOST, index) for key in keys):
        raise RuntimeError(
            f"indices should be either on cpu or on the same device as the indexed tensor ({label(index)})"
        )
    if keys and isinstance(value, Tensor) and value.dim():  # with plain slices it is a copy_, which may cross devices
        common_device(call.name, [tensor, value])
    return place(call.run(), index)


@rule("_pack_padded_sequence", "_pad_packed_sequence")
def _pack(call: Call) -> tuple[Tensor, Tensor]:
    data, lengths = call.args[:2]
    if index_of(lengths) != HOST:
        raise RuntimeError(
            f"'lengths' argument should be a 1D CPU int64 tensor, but got 1D {label(index_of(lengths))} Long tensor"
        )
    result, sizes = call.run()
    return place(result, index_of(data)), sizes


@rule("lstm", "gru", "rnn_tanh", "rnn_relu")
def _recurrent(call: Call) -> Any:
    """A packed sequence's batch sizes stay on the CPU."""
    packed = isinstance(call.args[1], Tensor) and call.args[1].dtype == torch.int64
    return compute(call, unchecked=call.args[1:2] if packed else ())
