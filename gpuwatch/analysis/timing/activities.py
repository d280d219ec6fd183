"""Works out from a stack what the host was doing."""

import ast
import re
from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache

from gpuwatch.recording.facts import Frame


class Activity(IntEnum):
    OTHER_PYTHON = 0
    FORWARD = 1
    BACKWARD = 2
    OPTIMIZER = 3
    DATA_LOADING = 4
    SAVING = 5
    COMPILING = 6
    GARBAGE_COLLECTION = 7
    COPYING = 8
    READING_VALUES = 9
    COMMUNICATION = 10
    FRAMEWORK = 11  # a training framework's own loop

    @property
    def label(self) -> str:
        return "other Python" if self == Activity.OTHER_PYTHON else self.name.lower().replace("_", " ")


A = Activity
LAUNCHING = (A.FORWARD, A.BACKWARD, A.OPTIMIZER, A.FRAMEWORK)
_INCLUDES_ITS_CALLEES = (A.COMPILING, A.DATA_LOADING, A.SAVING, A.COMMUNICATION)

# Library frames, as "path:function". The first match counts.
_LIBRARY = [
    (re.compile(pattern), activity)
    for pattern, activity in (
        (r"torch/_dynamo/convert_frame|torch/_inductor/(compile_fx|codecache|async_compile)", A.COMPILING),
        (r"torch/_inductor/cudagraph_trees.py:(\w+\.)?(record_function|run_eager)$", A.COMPILING),
        (r"torch/utils/data/|/torchdata/|/webdataset/|/utilities/combined_loader|/loops/fetchers", A.DATA_LOADING),
        (r"torch/serialization.py:_?(legacy_)?save|/safetensors/.*:save|torch/distributed/checkpoint/", A.SAVING),
        (r":(\w+\.)?_?(save_checkpoint|save_pretrained|save_state|save_model)$", A.SAVING),
        (r"torch/distributed/distributed_c10d|parallel/distributed.py:.*(_sync_|_broadcast_)", A.COMMUNICATION),
        (
            r"torch/_tensor_str|torch/_tensor.py:.*__(format|array|contains)__|torch/cuda/.*synchronize",
            A.READING_VALUES,
        ),
        (r"nn/modules/module.py:(Module\.)?_apply|:send_to_device|:move_data_to_device", A.COPYING),
        (r"torch/autograd/(__init__|graph).py:(backward|grad|_engine_run_backward)", A.BACKWARD),
        (r"torch/optim/|torch/nn/utils/clip_grad|torch/amp/grad_scaler", A.OPTIMIZER),
        (r"nn/modules/module.py:.*_call_impl|torch/nn/parallel/|torch/_inductor/|/torchinductor_", A.FORWARD),
    )
]
# Parts of torch that launch no kernels for the model.
_HOUSEKEEPING = re.compile(
    r"torch/(serialization|hub|cuda/memory|accelerator/memory).py|torch/(profiler|onnx|utils/tensorboard)/|state_dict$"
)
_HOST_LIBRARIES = re.compile(
    r"/(numpy|scipy|sklearn|pandas|matplotlib|PIL|cv2|wandb|tensorboardX?|mlflow|tqdm|logging|json|requests)/"
)
_FRAMEWORKS = re.compile(
    r"/(transformers|accelerate|lightning|pytorch_lightning|lightning_fabric|lightning_utilities)/"
)
_HOST_CALL = re.compile(r"(np|numpy|scipy|cv2|time|os|json|math|re|random|gc)\.|(print|sleep|sorted|open)$")
_READS = re.compile(r".*\.(item|tolist|numpy|nonzero|unique|masked_select|synchronize|equal|allclose)$")
_CONVERTS = re.compile(r"(float|int|bool)$")
_COPIES = re.compile(r".*\.(to|cuda|cpu|copy_|type_as)$")
_TENSOR_CALL = re.compile(
    r"(torch|F|nn)\.(?!load|save|tensor|as_tensor|from_numpy)|.*\.(mean|sum|square|pow|abs|exp|log_softmax|softmax|"
    r"view|reshape|permute|flatten|squeeze|unsqueeze|repeat|contiguous|argmax|float|half|detach|clone|relu|sigmoid|"
    r"matmul|backward|zero_grad|replay|(add|sub|mul|div|lerp|clamp|zero|addcmul)_)$"
)


def classify(stack: Sequence[Frame]) -> tuple[Activity, Activity]:
    """Returns two activities: one for a sample that came on time, and one for a sample that waited for the GIL.

    Tensor operations release the GIL and pure Python does not, which tells `float(loss)` from `float("1")`.
    """
    inside, user_code_below = None, False
    for frame in stack:
        activity = None if frame.user else _library_activity(frame.file, frame.function)
        if activity in _INCLUDES_ITS_CALLEES or activity in (A.READING_VALUES, A.COPYING):
            return activity, activity
        inside, user_code_below = (activity, False) if activity else (inside, user_code_below or frame.user)
    if not stack or any(not frame.user and _is_housekeeping(frame.file, frame.function) for frame in stack):
        return A.OTHER_PYTHON, A.OTHER_PYTHON
    if inside == A.OPTIMIZER and user_code_below and _FRAMEWORKS.search(" ".join(_path(f.file) for f in stack)):
        inside = None  # Lightning runs the user's whole step as the optimizer's closure
    leaf = stack[-1]
    if leaf.function.endswith("Tensor.__iter__") and len(stack) > 1:
        leaf = stack[-2]
    return _classify_leaf(leaf, inside)


def calling_frame(stack: Sequence[Frame]) -> Frame | None:
    """The user's innermost line outside any loader, compiler or save: a line of the loop, not of the dataset."""
    found = None
    for frame in stack:
        if frame.user:
            found = frame
        elif _library_activity(frame.file, frame.function) in _INCLUDES_ITS_CALLEES:
            break
    return found


def copies_to_host(frame: Frame) -> bool:
    return bool(re.search(r"\.cpu\(|[\"']cpu[\"']", frame.code))


def runs_the_model(stack: Sequence[Frame]) -> bool:
    return any(not frame.user and _library_activity(frame.file, frame.function) in LAUNCHING for frame in stack)


@lru_cache(maxsize=65536)
def _classify_leaf(leaf: Frame, inside: Activity | None) -> tuple[Activity, Activity]:
    path, called = _path(leaf.file), _called(leaf.code, leaf.whole_line)

    def calls(pattern: re.Pattern[str]) -> bool:
        return any(map(pattern.match, called))

    if not leaf.user and _HOST_LIBRARIES.search(path):
        return A.OTHER_PYTHON, A.OTHER_PYTHON
    if calls(_READS):
        return A.READING_VALUES, A.READING_VALUES
    if calls(_COPIES) or (any(name.endswith("tensor") for name in called) and "device" in leaf.code):
        return A.COPYING, A.COPYING
    if not leaf.user:
        known = A.FORWARD if "/torch/" in path else A.FRAMEWORK if _FRAMEWORKS.search(path) else A.OTHER_PYTHON
        return inside or known, inside or known
    if leaf.tests_truth or calls(_CONVERTS):
        return A.READING_VALUES, A.OTHER_PYTHON
    if calls(_HOST_CALL):
        return A.OTHER_PYTHON, A.OTHER_PYTHON
    return inside or (A.FORWARD if calls(_TENSOR_CALL) else A.OTHER_PYTHON), A.OTHER_PYTHON


@lru_cache(maxsize=65536)
def _library_activity(file: str, function: str) -> Activity | None:
    place = f"{_path(file)}:{function}"
    return next((activity for pattern, activity in _LIBRARY if pattern.search(place)), None)


@lru_cache(maxsize=65536)
def _is_housekeeping(file: str, function: str) -> bool:
    return bool(_HOUSEKEEPING.search(f"{_path(file)}:{function}"))


def _path(file: str) -> str:
    return "/" + file.replace("\\", "/")


def _called(code: str, whole_line: bool) -> list[str]:
    """The name being called; for a whole line, every name that it calls."""
    if not whole_line:
        try:
            node = ast.parse(code, mode="eval").body
        except (SyntaxError, ValueError, RecursionError):
            pass
        else:
            code = ast.unparse(node.func) + "(" if isinstance(node, ast.Call) else ""
            return re.findall(r"([\w.]+)\($", code)
    return re.findall(r"([\w.]+)\(", code)
