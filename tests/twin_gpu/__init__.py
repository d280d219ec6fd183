"""Shows one real GPU to PyTorch as several, so that multi-GPU placement can be checked on real CUDA.

Kernels, autograd's threads, the allocator, DataParallel and CUDA's device errors are real. These are not:
- NVML still sees one GPU. Only cuda:0 has its UUID, so the other devices have no readings.
- The devices share one default stream and one chip, so timings say nothing about a single device.
- NCCL is off. DataParallel broadcasts by copying, and DDP needs the gloo backend.
- CUDA_VISIBLE_DEVICES does not select among the devices.

It needs `cc` and a CUDA 13 build of PyTorch, and it changes nothing on the GPU itself.
"""

import functools
import os
import subprocess
from pathlib import Path

HERE = Path(__file__).parent


def environment(gpus):
    """The variables under which a command sees that many devices."""
    return {
        "TWIN_GPUS": str(gpus),
        "LD_PRELOAD": _in_front(build(), "LD_PRELOAD"),
        "PYTHONPATH": _in_front(HERE / "site", "PYTHONPATH"),
        "CASE_BACKEND": "gloo",
    }


@functools.cache
def build():
    library = HERE.parents[1] / "build/twin-gpu.so"
    library.parent.mkdir(exist_ok=True)
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, HERE / "twin.c", "-ldl"], check=True)
    return library


def _in_front(path, variable):
    return os.pathsep.join(filter(None, (str(path), os.environ.get(variable))))
