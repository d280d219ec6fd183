"""The rules, in a folder for each family. Every file here is loaded automatically: see docs/extending.md."""

from gpuwatch.analysis.diagnosis import Finding
from gpuwatch.analysis.gpus.gpu import Gpu, titles
from gpuwatch.analysis.measured_run import MeasuredRun
from gpuwatch.analysis.recorded.modules import Call
from gpuwatch.analysis.recorded.process import Process
from gpuwatch.analysis.rules.registry import Family, Findings, Order, Rule, UnusedGpuRule

__all__ = ["Call", "Family", "Finding", "Findings", "Gpu", "MeasuredRun", "Order", "Process", "Rule", "UnusedGpuRule"]
__all__ += ["titles"]
