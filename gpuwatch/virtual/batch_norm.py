"""The five steps of SyncBatchNorm, for which torch has only CUDA kernels."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .operations import compute, rule


def _kernel_for(name: str) -> Callable[[Callable[..., Any]], None]:
    def register(kernel: Callable[..., Any]) -> None:
        rule(name)(lambda call: compute(dataclasses.replace(call, function=kernel)))

    return register


def _widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float))


def _all_but_channels(values: Tensor) -> list[int]:
    return [0, *range(2, values.dim())]


def _by_channel(vector: Tensor, values: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (values.dim() - 2))


@_kernel_for("batch_norm_stats")
def _local_statistics(values: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_widened(values), _all_but_channels(values), correction=0)
    return mean, (variance + eps).rsqrt()


@_kernel_for("batch_norm_gather_stats_with_counts")
def _combine_statistics(
    values: Tensor,
    means: Tensor,
    inverse_stds: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    counts = _widened(counts)
    total = counts.sum()
    shares = (counts / total).unsqueeze(1)
    mean = (shares * means).sum(0)
    variance = (shares * (inverse_stds**-2 - eps + (means - mean) ** 2)).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean.to(running_mean.dtype), momentum)
    if running_variance is not None:
        running_variance.lerp_((variance * total / (total - 1)).to(running_variance.dtype), momentum)
    return mean, (variance + eps).rsqrt()


@_kernel_for("batch_norm_elemt")
def _normalize(
    values: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, inverse_std: Tensor, eps: float
) -> Tensor:
    scale = inverse_std if weight is None else inverse_std * weight
    result = (values - _by_channel(mean, values)) * _by_channel(scale, values)
    return (result if bias is None else result + _by_channel(bias, values)).to(values.dtype)


@_kernel_for("batch_norm_backward_reduce")
def _gradient_sums(
    gradient: Tensor, values: Tensor, mean: Tensor, inverse_std: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    plain_sum = _widened(gradient).sum(_all_but_channels(values))
    centred_sum = (gradient * (values - _by_channel(mean, values))).sum(_all_but_channels(values))
    return plain_sum, centred_sum, centred_sum * inverse_std, plain_sum.clone()


@_kernel_for("batch_norm_backward_elemt")
def _input_gradient(
    gradient: Tensor,
    values: Tensor,
    mean: Tensor,
    inverse_std: Tensor,
    weight: Tensor | None,
    plain_sum: Tensor,
    centred_sum: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    through_mean = _by_channel(plain_sum / total, values)
    through_variance = (values - _by_channel(mean, values)) * _by_channel(inverse_std**2 * centred_sum / total, values)
    scale = inverse_std if weight is None else inverse_std * weight
    return ((gradient - through_mean - through_variance) * _by_channel(scale, values)).to(values.dtype)
