"""Translates CUDA autocast into CPU autocast, one operation at a time, so that CPU tensors stay unaffected."""

from collections.abc import Callable
from typing import Any

import torch

# CUDA autocast runs these in float32; CPU autocast leaves them alone.
_FLOAT32 = {
    *("softmax", "log_softmax", "softmin", "softplus", "logsumexp", "layer_norm", "group_norm", "norm", "normalize"),
    *("sum", "prod", "cumsum", "cumprod", "exp", "expm1", "log", "log2", "log10", "log1p"),
    *("pow", "__pow__", "__rpow__", "rsqrt", "reciprocal", "cosine_similarity"),
}
_CASTABLE = (torch.half, torch.bfloat16, torch.float)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_cast(item, dtype) for item in value)
    return value.to(dtype) if isinstance(value, torch.Tensor) and value.dtype in _CASTABLE else value


def run(function: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if name == "binary_cross_entropy":
        raise RuntimeError("torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast.")
    dtype = torch.get_autocast_dtype("cuda")
    if name == "lstm":  # oneDNN has no float16 LSTM on many CPUs
        return _cast(function(*_cast(args, torch.float), **kwargs), dtype)
    if name in _FLOAT32 and kwargs.get("out") is None:
        args = _cast(args, torch.float)
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float):
        return function(*args, **kwargs)
