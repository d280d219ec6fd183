"""A random generator for each device, as on CUDA. Each replica uses its own, so dropout is repeatable."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from . import driver
from .driver import HOST
from .frames import hidden

OPERATIONS = {
    *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "random_", "uniform_"),
    *("normal", "normal_", "log_normal_", "bernoulli", "bernoulli_", "binomial", "multinomial", "poisson"),
    *("cauchy_", "exponential_", "geometric_", "_standard_gamma", "_sample_dirichlet", "kaiming_uniform_"),
    *("dropout", "dropout_", "dropout1d", "dropout2d", "dropout3d", "native_dropout", "alpha_dropout"),
    *("feature_dropout", "feature_alpha_dropout", "rrelu", "rrelu_", "gumbel_softmax", "svd_lowrank", "pca_lowrank"),
    *("fractional_max_pool2d", "fractional_max_pool3d", "scaled_dot_product_attention"),
    *("fractional_max_pool2d_with_indices", "fractional_max_pool3d_with_indices", "multi_head_attention_forward"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu"),
}

# One seed gives different numbers on a GPU and on the CPU. Otherwise noise drawn on one would equal the other's data.
_SEED_SALT = 0x9E3779B9

_lock = threading.RLock()


class _AnyGenerator(type(torch._C.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)


class Generator(torch._C.Generator, metaclass=_AnyGenerator):
    """Stands in for torch.Generator. Its instances are CPU generators that report a GPU as their device."""

    _device: torch.device

    @hidden
    def __new__(cls, device: Any = "cpu") -> Any:
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if device.type != "cuda":
            return torch._C.Generator(device)
        generator = super().__new__(cls)
        generator._device = device
        return generator

    def __init__(self, device: Any = "cpu") -> None:
        pass

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._device

    @hidden
    def manual_seed(self, seed: int) -> torch._C.Generator:
        return super().manual_seed(seed ^ _SEED_SALT)

    def initial_seed(self) -> int:
        return super().initial_seed() ^ _SEED_SALT

    def seed(self) -> int:
        return super().seed() ^ _SEED_SALT

    def clone_state(self) -> torch._C.Generator:
        return Generator(self._device).set_state(self.get_state())

    def __reduce__(self) -> tuple[Any, ...]:
        return Generator, (self._device,), super().__reduce__()[2]


def create_default_generators() -> None:
    generators = tuple(Generator(index) for index in range(len(driver.gpus())))
    for generator in generators:
        generator.seed()
    vars(torch.cuda)["default_generators"] = generators


@contextmanager
def using_generator_of(index: int, generator: torch._C.Generator | None) -> Iterator[None]:
    """Lends the device's state to the CPU's generator, since most random operations take no other."""
    if generator is not None:
        wanted = "cpu" if index == HOST else "cuda"
        if generator.device.type != wanted:
            raise RuntimeError(f"Expected a '{wanted}' device type for generator but found '{generator.device.type}'")
    with _lock:
        if index == HOST or generator is not None:
            yield
            return
        host, device = torch.default_generator, torch.cuda.default_generators[index]
        host_state = host.get_state()
        host.set_state(device.get_state())
        try:
            yield
        finally:
            device.set_state(host.get_state())
            host.set_state(host_state)


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


def install() -> None:
    vars(torch)["Generator"] = Generator
    os.register_at_fork(after_in_child=_renew_lock)
