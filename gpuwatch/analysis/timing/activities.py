"""Works out from a stack what the host was doing.

Libraries are known by their modules' names. What a line of other code does is known from a close look at its tensors.
Only where a recording has no such look does the text of the line decide.
"""

import ast
import re
from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache

from gpuwatch.analysis.recorded.stacks import module_of
from gpuwatch.recording.facts import Frame, Operands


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


GIL_HELD = 0.0035  # Python hands the GIL over after 5 ms, so a sample this late found it in use
A = Activity
LAUNCHING = (A.FORWARD, A.BACKWARD, A.OPTIMIZER, A.FRAMEWORK)
INCLUDES_ITS_CALLEES = (A.COMPILING, A.DATA_LOADING, A.SAVING, A.COMMUNICATION)

# Library frames, as "module:function". The first match counts.
_LIBRARY = [
    (re.compile(pattern), activity)
    for pattern, activity in (
        (r"torch\.(_dynamo\.convert_frame|_inductor\.(compile_fx|codecache|async_compile))", A.COMPILING),
        (r"torch\._inductor\.cudagraph_trees:(\w+\.)?(record_function|run_eager)$", A.COMPILING),
        (r"torch\.utils\.data\b|torchdata\b|webdataset\b|.*lightning.*\.(combined_loader|fetchers):", A.DATA_LOADING),
        (r"(queue|multiprocessing\.queues):(\w*Queue\.)?get$", A.DATA_LOADING),
        (r"torch\.serialization:_?(legacy_)?save|safetensors\b.*:save|torch\.distributed\.checkpoint\b", A.SAVING),
        (r".*:(\w+\.)?_?(save_checkpoint|save_pretrained|save_state|save_model)$", A.SAVING),
        (
            r"torch\.distributed\.distributed_c10d:|torch\.nn\.parallel\.distributed:.*_(sync|broadcast)_",
            A.COMMUNICATION,
        ),
        (r"torch\.(_tensor_str:|_tensor:.*__(format|array|contains)__|cuda\b.*synchronize)", A.READING_VALUES),
        (r"torch\.nn\.modules\.module:(Module\.)?_apply|.*:(send_to_device|move_data_to_device)", A.COPYING),
        (r"torch\.autograd(\.graph)?:(backward|grad|_engine_run_backward)", A.BACKWARD),
        (r"torch\.(optim\b|nn\.utils\.clip_grad|amp\.grad_scaler)", A.OPTIMIZER),
        (r"torch\.(nn\.modules\.module:.*_call_impl|nn\.parallel\b|_inductor\b)", A.FORWARD),
    )
]
# Parts of torch that launch no kernels for the model.
_HOUSEKEEPING = re.compile(
    r"torch\.(serialization|hub|cuda\.memory|accelerator\.memory|profiler|onnx|utils\.tensorboard)\b|.*state_dict$"
)
_HOST_LIBRARIES = re.compile(
    r"(numpy|scipy|sklearn|pandas|matplotlib|PIL|cv2|wandb|tensorboardX?|mlflow|tqdm|logging|json|requests)\b"
)
_FRAMEWORKS = re.compile(
    r"(transformers|accelerate|lightning|pytorch_lightning|lightning_fabric|lightning_utilities)\b"
)
_HOST_CALL = re.compile(r"(np|numpy|scipy|cv2|time|os|json|math|re|random|gc)\.|(print|sleep|sorted|open)$")
_READS = re.compile(r".*\.(item|tolist|numpy|nonzero|unique|masked_select|synchronize|equal|allclose)$")
_SYNCS = re.compile(r".*\.(item|tolist|nonzero|argwhere|unique\w*|masked_select|bincount|synchronize|equal|allclose)$")
_WHERE_IS_TRUE = re.compile(r"^torch\.where\([^,]*\)$")  # with one argument, it is nonzero()
_CONVERTS = re.compile(r"(float|int|bool)$")
_COPIES = re.compile(r".*\.(to|cuda|cpu|copy_|type_as)$")
_TENSOR_CALL = re.compile(
    r"(torch|F|nn)\.(?!load|save|tensor|as_tensor|from_numpy)|.*\.(mean|sum|square|pow|abs|exp|log_softmax|softmax|"
    r"view|reshape|permute|flatten|squeeze|unsqueeze|repeat|contiguous|argmax|float|half|detach|clone|relu|sigmoid|"
    r"matmul|backward|zero_grad|replay|(add|sub|mul|div|lerp|clamp|zero|addcmul)_)$"
)


def classify(stack: Sequence[Frame], operands: Operands | None = None) -> tuple[Activity, Activity]:
    """Returns two activities: one for a sample that came on time, and one for a sample that waited for the GIL.

    Tensor operations release the GIL and pure Python does not, which tells `float(loss)` from `float("1")`.
    """
    inside, user_code_below = None, False
    for frame in stack:
        activity = None if frame.user else _library_activity(module_of(frame), frame.function)
        if (
            activity in (A.READING_VALUES, A.COPYING)
            and operands
            and operands.device == "cpu"
            and not operands.on_both_sides
        ):
            return A.OTHER_PYTHON, A.OTHER_PYTHON
        if activity in INCLUDES_ITS_CALLEES or activity in (A.READING_VALUES, A.COPYING):
            return activity, activity
        inside, user_code_below = (activity, False) if activity else (inside, user_code_below or frame.user)
    if not stack or any(not frame.user and _is_housekeeping(module_of(frame), frame.function) for frame in stack):
        return A.OTHER_PYTHON, A.OTHER_PYTHON
    if inside == A.OPTIMIZER and user_code_below and any(not f.user and _FRAMEWORKS.match(module_of(f)) for f in stack):
        inside = None  # Lightning runs the user's whole step as the optimizer's closure
    leaf = stack[-1]
    if operands:
        return _classify_by_operands(leaf, inside, operands)
    if leaf.function.endswith("Tensor.__iter__") and len(stack) > 1:
        leaf = stack[-2]
    return _classify_by_text(leaf, inside)


def calling_frame(stack: Sequence[Frame]) -> Frame | None:
    """The user's innermost line outside any loader, compiler or save: a line of the loop, not of the dataset."""
    found = None
    for frame in stack:
        if frame.user:
            found = frame
        elif _library_activity(module_of(frame), frame.function) in INCLUDES_ITS_CALLEES:
            break
    return found


def copies_to_host(frame: Frame) -> bool:
    return bool(re.search(r"\.cpu\(|[\"']cpu[\"']", frame.code))


def runs_the_model(stack: Sequence[Frame]) -> bool:
    return any(not frame.user and _library_activity(module_of(frame), frame.function) in LAUNCHING for frame in stack)


def _classify_by_operands(leaf: Frame, inside: Activity | None, operands: Operands) -> tuple[Activity, Activity]:
    called, module = _called(leaf.code, leaf.whole_line), "" if leaf.user else module_of(leaf)

    def calls(pattern: re.Pattern[str]) -> bool:
        return any(map(pattern.match, called))

    on_gpu = operands.device == "gpu"
    if operands.on_both_sides and any(name.endswith("tensor") for name in called):
        return A.COPYING, A.OTHER_PYTHON  # while it converts a list, it holds the GIL
    if (operands.on_both_sides and calls(_COPIES)) or any(name.endswith(".pin_memory") for name in called):
        activity = A.COPYING
    elif on_gpu and (
        calls(_SYNCS)
        or _WHERE_IS_TRUE.search(leaf.code)
        or calls(_CONVERTS)
        or leaf.tests_truth
        or operands.has_mask_index
    ):
        activity = A.READING_VALUES
    elif on_gpu:
        activity = inside or A.FORWARD
    elif _HOST_LIBRARIES.match(module) or (operands.device == "cpu" and inside != A.OPTIMIZER):
        activity = A.OTHER_PYTHON
    else:
        activity = inside or _library_default(module)
    return activity, activity


def _library_default(module: str) -> Activity:
    return A.FORWARD if is_torch(module) else A.FRAMEWORK if _FRAMEWORKS.match(module) else A.OTHER_PYTHON


def is_in_data_loader(stack: Sequence[Frame]) -> bool:
    return any(not frame.user and module_of(frame).startswith("torch.utils.data.dataloader") for frame in stack)


def runs_the_loop(module: str) -> bool:
    return is_torch(module) or bool(_FRAMEWORKS.match(module))


def is_torch(module: str) -> bool:
    return module.partition(".")[0] == "torch"


@lru_cache(maxsize=65536)
def _classify_by_text(leaf: Frame, inside: Activity | None) -> tuple[Activity, Activity]:
    module, called = module_of(leaf), _called(leaf.code, leaf.whole_line)

    def calls(pattern: re.Pattern[str]) -> bool:
        return any(map(pattern.match, called))

    if not leaf.user and _HOST_LIBRARIES.match(module):
        return A.OTHER_PYTHON, A.OTHER_PYTHON
    if calls(_READS):
        return A.READING_VALUES, A.READING_VALUES
    if calls(_COPIES) or (any(name.endswith("tensor") for name in called) and "device" in leaf.code):
        return A.COPYING, A.COPYING
    if not leaf.user:
        known = _library_default(module)
        return inside or known, inside or known
    if leaf.tests_truth or calls(_CONVERTS):
        return A.READING_VALUES, A.OTHER_PYTHON
    if calls(_HOST_CALL):
        return A.OTHER_PYTHON, A.OTHER_PYTHON
    return inside or (A.FORWARD if calls(_TENSOR_CALL) else A.OTHER_PYTHON), A.OTHER_PYTHON


@lru_cache(maxsize=65536)
def _library_activity(module: str, function: str) -> Activity | None:
    place = f"{module}:{function}"
    return next((activity for pattern, activity in _LIBRARY if pattern.match(place)), None)


@lru_cache(maxsize=65536)
def _is_housekeeping(module: str, function: str) -> bool:
    return bool(_HOUSEKEEPING.match(f"{module}:{function}"))


@lru_cache(maxsize=65536)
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
