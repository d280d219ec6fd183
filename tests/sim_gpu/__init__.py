"""Simulated GPUs under a real CUDA build of PyTorch. README.md says what they can and cannot show."""

import functools
import hashlib
import os
import subprocess
import sysconfig
from pathlib import Path

SOURCES = Path(__file__).with_name("src")
BUILDS = Path(__file__).parents[2] / "build"
# From the wheels that come with torch, and from nvidia-cuda-crt.
HEADERS = Path(sysconfig.get_path("purelib"), "nvidia/cu13/include")


def environment(gpus, state):
    """The variables that put a command on a machine with that many GPUs. Commands that share `state` share it."""
    folder = _build()
    return {
        "SIM_GPUS": str(gpus),
        "SIM_GPU_STATE": str(state),
        "LD_PRELOAD": str(folder / "libcuda.so.1"),
        "LD_LIBRARY_PATH": str(folder),
        "TRITON_LIBCUDA_PATH": str(folder),
        "TORCH_CUDNN_V8_API_DISABLED": "1",  # only cuDNN's older calls are simulated
    }


@functools.cache
def _build():
    """One library stands for the runtime, the driver, cuBLAS, cuDNN, NCCL and NVML."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(SOURCES.iterdir()))).hexdigest()[:12]
    folder = BUILDS / f"sim-gpu-{digest}"
    if not (folder / "libcuda.so.1").exists():
        if not (HEADERS / "crt").is_dir():
            raise SystemExit(
                "The simulated GPUs need a CUDA 13 build of torch and nvidia-cuda-crt: run `make test-cuda`."
            )
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / f"{os.getpid()}.so"
        options = ["-std=c++17", "-O2", "-shared", "-fPIC", "-pthread", "-Wl,-Bsymbolic,-soname,libcuda.so.1"]
        subprocess.run(["c++", *options, f"-I{HEADERS}", "-o", draft, *SOURCES.glob("*.cc"), "-ldl"], check=True)
        for name in ("libcuda.so", "libnvidia-ml.so.1"):
            (folder / name).unlink(missing_ok=True)
            (folder / name).symlink_to("libcuda.so.1")
        draft.replace(folder / "libcuda.so.1")
    return folder
