"""Every private name of torch that capture depends on.

Each is looked up when a source starts, so a name that torch has changed costs only the sources that use it.
This file imports nothing heavy, because it is also loaded in processes that never train.
"""

from __future__ import annotations

import functools
import operator
import os
import sys
from importlib import import_module

TYPE_CHECKING = False  # importing `typing` here would delay every script
if TYPE_CHECKING:
    from collections.abc import Callable, Container, Iterable
    from types import CodeType, FrameType
    from typing import Any

OLDEST_TESTED, NEWEST_TESTED = (2, 6), (2, 16)


class TorchChangedError(Exception):
    def __init__(self, name: str) -> None:
        super().__init__(f"this version of torch has no `{name}`")


class Private:
    """A function, class or attribute that a module of torch holds."""

    def __init__(self, module: str, path: str) -> None:
        self.module, self.path = module, path

    @property
    def slot(self) -> tuple[Any, str]:
        """Its owner and its name there."""
        *parents, name = self.path.split(".")
        try:
            owner = functools.reduce(getattr, parents, sys.modules.get(self.module) or import_module(self.module))
            getattr(owner, name)
        except (AttributeError, ImportError):
            raise TorchChangedError(f"{self.module}.{self.path}") from None
        return owner, name

    @property
    def value(self) -> Any:
        return getattr(*self.slot)

    @property
    def exists(self) -> bool:
        try:
            return bool(self.slot)
        except TorchChangedError:
            return False

    def require_use_of(self, *names: str) -> None:
        """Checks for local variables and instance attributes, which appear only in the code."""
        functions = vars(self.value).values() if isinstance(self.value, type) else [self.value]
        codes = [each.__code__ for each in functions if hasattr(each, "__code__")]
        _require(f"{self.module}.{self.path}", names, {n for code in codes for n in code.co_names + code.co_varnames})


def _require(owner: str, names: Iterable[str], present: Container[str]) -> None:
    for name in names:
        if name not in present:
            raise TorchChangedError(f"{owner}.{name}")


# Dynamo

SET_EVAL_FRAME = Private("torch", "_C._dynamo.eval_frame.set_eval_frame")
DYNAMO = "torch._dynamo"
COMPILER_FILE = os.path.join("_dynamo", "convert_frame.py")
COMPILE_STARTS = Private("torch._dynamo.callback", "CompilationCallbackHandler.run_start_callbacks")
COMPILE_ENDS = Private("torch._dynamo.callback", "CompilationCallbackHandler.run_end_callbacks")
FRAMES_COMPILED = Private("torch._dynamo.convert_frame", "FRAME_COUNTER")
GUARD_FAILURES = Private("torch._dynamo.utils", "guard_failures")
COMPILED_MODULE_BUILT = Private("torch._dynamo.eval_frame", "OptimizedModule._initialize")
TRACING_STARTS = Private("torch._dynamo.symbolic_convert", "InstructionTranslator.__init__")
EXPORT_STARTS = Private("torch._dynamo.convert_frame", "get_traced_fn")  # only in newer versions
HELPER_MODULES = ("torch._inductor", "torch._dynamo")  # they start processes of their own


def skip_compiling(code: CodeType) -> None:
    def in_eval_frame(name: str) -> Any:
        return Private("torch", f"_C._dynamo.eval_frame.{name}")

    if in_eval_frame("skip_code").exists and not in_eval_frame("set_code_exec_strategy").exists:  # torch 2.6
        return in_eval_frame("skip_code").value(code)
    action, strategy = in_eval_frame("_FrameAction").value, in_eval_frame("_FrameExecStrategy").value
    return in_eval_frame("set_code_exec_strategy").value(code, strategy(action.SKIP, action.DEFAULT))


def records_cuda_graph(callback_arguments: tuple[Any, ...]) -> bool:
    """Older versions do not say why their compile callbacks run."""
    triggers = (getattr(argument, "callback_trigger", None) for argument in callback_arguments)
    return any(getattr(trigger, "name", "") == "CUDAGRAPH_RECORDING" for trigger in triggers)


# Modules

MODULE_CALL = Private("torch.nn", "Module._wrapped_call_impl")
COMPILED_CALL = Private("torch.nn", "Module._compiled_call_impl")
TRACING_STATE = Private("torch", "_C._get_tracing_state")
BACKWARD_PASS_ID = Private("torch", "_C._current_graph_task_id")  # -1 outside a backward pass

submodules: Callable[[Any], dict[str, Any]] = operator.attrgetter("_modules")
own_parameters: Callable[[Any], dict[str, Any]] = operator.attrgetter("_parameters")
own_buffers: Callable[[Any], dict[str, Any]] = operator.attrgetter("_buffers")


def require_module_attributes() -> None:
    replica = Private("torch.nn", "Module._replicate_for_data_parallel").value(sys.modules["torch"].nn.Module())
    _require("torch.nn.Module", ("_modules", "_parameters", "_buffers", "_forward_hooks", "_is_replica"), vars(replica))


def require_module_call() -> None:
    MODULE_CALL.require_use_of("self", "args", "kwargs", COMPILED_CALL.slot[1])


def require_compiled_module() -> None:
    Private("torch._dynamo.eval_frame", "OptimizedModule").require_use_of("_orig_mod")


def is_built_module(thing: object) -> bool:
    """False while its __init__ has not run, or while a pickle has not filled it yet."""
    return "_modules" in getattr(thing, "__dict__", ())


def module_identity(module: Any) -> object:
    """A replica is a shallow copy, so it shares this dict with its original and with no other module."""
    return module.__dict__["_forward_hooks"]


def is_replica(module: Any) -> bool:
    return "_is_replica" in module.__dict__


def uncompiled(module: Any) -> Any:
    """The module inside one that torch.compile returned, or None."""
    return module._modules["_orig_mod"] if "_orig_mod" in module._modules else None  # noqa: SIM401 (TorchScript's has no get)


def module_bookkeeping() -> set[str]:
    """The attributes that torch itself puts on every module or replica."""
    return {*vars(sys.modules["torch"].nn.Module()), "_former_parameters"}


def call_arguments(module_call: FrameType) -> tuple[tuple[Any, ...], dict[str, Any]]:
    names = module_call.f_locals
    return names["args"], names["kwargs"]


# DataParallel

DATA_PARALLEL = "torch.nn.parallel.data_parallel"
PARALLEL_APPLY = "torch.nn.parallel.parallel_apply"
SCATTER, REPLICATE, GATHER = (Private(DATA_PARALLEL, name) for name in ("scatter_kwargs", "replicate", "gather"))
REPLICA_FAILED = Private("torch._utils", "ExceptionWrapper.__init__")


def replica_thread_code() -> CodeType:
    constants = Private(PARALLEL_APPLY, "parallel_apply").value.__code__.co_consts
    for constant in constants:
        if getattr(constant, "co_name", "") == "_worker":
            return constant
    raise TorchChangedError("torch.nn.parallel.parallel_apply: _worker")


# CUDA. A build without CUDA has only the last two.

CUDA_INIT = Private("torch", "_C._cuda_init")
CUDA_DEVICE_COUNT = Private("torch", "_C._cuda_getDeviceCount")
CUDA_SET_DEVICE = Private("torch", "_C._cuda_setDevice")
CUDA_HAS_CONTEXT = Private("torch", "_C._cuda_hasPrimaryContext")
PARSE_TO = Private("torch", "_C._nn._parse_to")


def has_cuda() -> bool:
    """A CUDA build, or any build with virtual GPUs installed."""
    return bool(sys.modules["torch"].version.cuda) or CUDA_INIT.exists


def is_pooled_stream(stream: Any) -> bool:
    """torch never destroys a stream from its own pool. Other code may destroy its streams at any time."""
    return bool(stream.stream_id % 2)


# DataLoader

_LOADERS = "torch.utils.data.dataloader"
ITERATOR_BUILT, ITERATOR_RESET, NEXT_BATCH, NEXT_INDICES = (
    Private(_LOADERS, f"_BaseDataLoaderIter.{name}") for name in ("__init__", "_reset", "__next__", "_next_index")
)


def require_loader_attributes() -> None:
    Private(_LOADERS, "_BaseDataLoaderIter").require_use_of("_num_yielded")
    Private(_LOADERS, "_MultiProcessingDataLoaderIter").require_use_of("_workers")


def batches_yielded(iterator: Any) -> int:
    return iterator._num_yielded


def worker_pids(iterator: Any) -> list[int]:
    return [worker.pid for worker in getattr(iterator, "_workers", ())]


# torch.distributed

_C10D = "torch.distributed.distributed_c10d"
GROUP_JOINED = Private(_C10D, "_update_default_pg")
DDP_PRE_FORWARD = Private("torch.nn.parallel", "DistributedDataParallel._pre_forward")
DDP_SYNC_BUFFERS = Private("torch.nn.parallel", "DistributedDataParallel._sync_buffers")
# backward() calls this just before it runs, so a wrapper here is in no traceback of the backward pass.
BACKWARD_STARTS = Private("torch.autograd", "_make_grads")
AUTOGRAD_ENGINE = Private("torch.autograd", "Variable._execution_engine")
# These are methods of ProcessGroup. The functions of torch.distributed get imported by name, or rewritten by Dynamo.
# Each version of torch has most of them.
COLLECTIVES = """
    allreduce allreduce_coalesced reduce broadcast barrier monitored_barrier scatter
    gather gather_single gather_into_tensor
    allgather allgather_coalesced _allgather_base allgather_into_tensor_coalesced
    all_gather_single all_gather_single_coalesced
    reduce_scatter _reduce_scatter_base reduce_scatter_tensor_coalesced
    reduce_scatter_single reduce_scatter_single_coalesced
    alltoall alltoall_base all_to_all_single
""".split()  # noqa: SIM905
POINT_TO_POINT = ("send", "recv", "recv_anysource")


def group_ranks(group: Any) -> list[int]:
    return list(sys.modules[_C10D]._world.pg_group_ranks.get(group, ()))


def collectives_launched() -> int:
    """Uses the backends' own counts, which include what C++ and compiled code launch."""
    groups = list(sys.modules[_C10D]._world.pg_map)
    backends = {id(each): each for group in groups for each in map(group._get_backend, group._device_types)}
    return sum(backend._get_sequence_number_for_group() for backend in backends.values())


def after_backward(callback: Callable[[], None]) -> None:
    """Only during a backward pass. The callbacks run when its last node has run, in the order of these calls."""
    AUTOGRAD_ENGINE.value.queue_callback(callback)


def autograd_is_compiled() -> bool:
    return bool(getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False))


def changes_of(tensor: Any) -> int | None:
    """How often a tensor was changed in place. One made under inference_mode does not count that."""
    return None if tensor.is_inference() else tensor._version
