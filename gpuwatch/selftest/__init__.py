"""`gpuwatch doctor --test`: checks gpuwatch against this machine's real GPU, where the truth is known."""

from msgspec import Struct


class Check(Struct):
    name: str
    passed: bool
    result: str
