"""The facts that a process records. Their tags and their fields' names on disk are part of the format.

Times are seconds since the epoch. `stack` is a row of the `nodes` table. NONE stands for no id.
Where a fact has an `id`, a later one with the same id replaces it.
"""

from typing import Final, Literal

from msgspec import Struct, field

NONE = -1
CPU = -1  # in place of a CUDA index
OTHER_DEVICE = -2  # meta, MPS and the like, or a call with no tensor
COLLECTIVE: Final = "meeting"  # a kind of Series, by its name on disk


class Fact(Struct, tag=True, kw_only=True, omit_defaults=True, gc=False):
    pass


# The process


class ProcessInfo(Fact, tag="Process"):
    """Always the first fact of a file."""

    run_id: str
    role: Literal["launcher", "script"]
    host: str
    pid: int
    started: float
    command: list[str] = []
    directory: str = ""
    environment: dict[str, str] = {}
    versions: dict[str, str] = {}
    virtual_gpus: int = 0
    notebook: bool = False
    cores: int | None = None  # that affinity allows
    first_core: int = 0  # ranks that are pinned apart differ in it
    quota: float | None = None  # cores that the cgroup allows


class Torch(Fact):
    version: str
    cuda: str | None = None
    threads: int | None = None
    rocm: str | None = None
    untested: bool = False  # outside the versions that gpuwatch was tested with


class Ended(Fact):
    time: float
    exit_code: int | None = None
    stopped: bool = False  # by --stop-after, or by a signal that the launcher received


class Raised(Fact):
    """The exception that ended the script. For `sys.exit(1)`, the one that was being handled, if any."""

    time: float
    kind: str
    message: str
    stack: int
    replica_stack: int = NONE


class Killed(Fact):
    """A signal ended a process of the run, as that process's parent was told."""

    time: float
    signal: int
    pid: int | None = None
    loader_worker: bool = False


class Missing(Fact):
    what: str  # a name from sources.py, or a counter of NVML
    why: str
    failed: bool = False  # it should have worked here


# Code


class Source(Fact):
    """One of the user's files, masked. Its text is an outline, whose lines `SourceLines` fill in as they are needed."""

    path: str
    text: str  # with \n after every line
    is_outline: bool = False  # format 1 holds whole files
    newline: str = "\n"  # of a whole file
    ends_in_newline: bool = True
    byte_order_mark: bool = False
    is_utf8: bool = True
    real_path: str = ""  # with no symbolic link in it
    cell: int | None = None  # a notebook's number for it


class SourceLines(Fact):
    path: str
    lines: dict[int, str]  # by number, each with its own line ending


class SourceChanged(Fact):
    """The file was edited after the launch, and before gpuwatch could read it."""

    path: str


class Frame(Fact, frozen=True):  # type: ignore[misc]  # msgspec allows this; dataclasses do not
    """A point in the code. Its id is its position among the file's frames."""

    file: str
    line: int
    function: str
    module: str = ""  # its `__name__`; older recordings lack it
    user: bool = False
    code: str = ""  # the expression being run
    whole_line: bool = False  # `code` is all of its line, as on Python 3.10
    tests_truth: bool = False
    entering: bool = False  # its function has not begun yet

    @property
    def place(self) -> tuple[str, int]:
        """The same for all the expressions of one line."""
        return self.file, self.line


class Operands(Fact):
    """Where the data is that a stack's innermost expression works on, by the variables that it names."""

    id: int  # the stack
    device: Literal["gpu", "cpu", "none"] = "none"  # on which the expression computes
    size: int = 0  # of its largest tensor, in bytes
    on_both_sides: bool = False  # it names a GPU and the host, as a copy between them does
    has_mask_index: bool = False  # it indexes with a boolean tensor, so the size of the result must be read back


class Transfer(Fact):
    """A place that moves data between the host and a GPU. The `transfers` table says how often and how much."""

    id: int
    stack: int
    method: str  # of the tensor: "item", "__bool__", "to" and so on
    to_host: bool
    pinned: bool = False  # the tensor on the host
    non_blocking: bool = False
    repeats_source: bool = False  # it copied the same, unchanged tensor each time


# Modules


class Module(Fact):
    id: int
    parent: int
    name: str
    kind: str
    parameter_bytes: int = 0  # its own, without its children's


class Wrapper(Fact):
    """A DataParallel or DDP. Those built at one line around one module count as one."""

    id: int
    kind: Literal["DataParallel", "DistributedDataParallel"]
    module: int  # the wrapper's own; NONE for the function data_parallel()
    inner: int
    device_ids: list[int]
    stack: int
    dim: int = 0
    parameter_bytes: int = 0
    ranks: str = ""  # DDP's group
    calls: int = 0  # every call, not a sample
    call_stack: int = NONE
    output_device: int = CPU
    gathered_bytes: int = 0
    gathered_shape: list[int] = []


class Argument(Struct, gc=False):
    name: str
    shape: list[int]
    chunks: int


class Split(Fact):
    """DataParallel calls from one line whose arguments fell into the same numbers of chunks."""

    id: int
    wrapper: int
    stack: int
    arguments: list[Argument]
    replicas: int
    calls: int = 0
    training: bool = True


class CallSite(Fact, tag="Site"):
    """Where and how a module was called. The `calls` table counts how often."""

    id: int
    module: int
    device: int
    stack: int  # of the outermost call that it is part of
    shape: list[int] | None = None
    outermost: bool = False
    grad: bool = True
    wrapper: int = NONE  # that it ran inside
    bypassed: int = NONE  # a wrapper that holds it, while it ran inside none
    dropped: bool = False  # that wrapper no longer existed
    mean_input_size: float = 0.0  # in elements, over the observed calls of an outermost site


class Handoff(Fact):
    """Work moved from one GPU to another, outside any wrapper."""

    source: int  # a CallSite
    target: int
    dependent: bool  # the target's input was computed, not fresh data


class UncopiedObject(Fact, tag="Stray"):
    """A tensor or layer that a replica used, but that is on another device."""

    kind: Literal["tensor", "layer", "original"]
    path: str  # how the replica reached it; empty if that was not found
    via: str  # "attribute", "list", "dict", "helper object", "bound method", "closure", "class attribute", "global"
    owner: int  # the Module that holds it
    device: int
    replica_device: int
    stack: int
    target: int = NONE  # the Module reached, for an original
    shape: list[int] | None = None
    is_parameter: bool = False
    crashed: bool = False


# CUDA


class MaskRead(Fact):
    """CUDA read CUDA_VISIBLE_DEVICES, and ignores later changes."""

    time: float
    mask: str | None
    count: int | None
    stack: int  # NONE if it was before the watch began


class MaskChange(Fact):
    id: int
    time: float
    mask: str | None
    stack: int
    for_child: bool = False


class LaunchBlocking(Fact):
    """Whether CUDA_LAUNCH_BLOCKING was on when CUDA started."""

    on: bool


class CudaDevice(Fact, tag="Device"):
    id: int  # the CUDA index
    uuid: str
    name: str
    memory: int


class CudaContext(Fact, tag="Context"):
    time: float
    device: int
    stack: int


class ExplicitDevice(Fact, tag="Choice"):
    """The user's code named a GPU by its index."""

    device: int
    stack: int


# NVML


class Driver(Fact):
    version: str | None = None
    cuda: int | None = None  # 12040 is 12.4


class NoDriver(Fact):
    """NVML could not start."""

    gpus_on_bus: int = field(default=0, name="cards_on_bus")
    problem: Literal["missing", "mismatch", "other"] = "missing"


class NvmlDevice(Fact, tag="Card"):
    id: int  # NVML's index
    uuid: str
    name: str
    memory: int | None = None
    max_clock: int | None = None
    mig: bool = False


class GpuProcess(Struct, gc=False):
    pid: int
    memory: int | None = None
    ours: bool | None = None  # None where the PID is not one of this machine's, as in a container
    kind: Literal["compute", "desktop", "mps-server"] = "compute"


class GpuProcessList(Fact, tag="Tenants"):
    """The compute processes on a GPU, whenever they change."""

    time: float
    nvml_index: int = field(name="card")
    processes: list[GpuProcess] = field(name="tenants")


# Progress


class Series(Fact):
    """A kind of event that the `marks` table counts."""

    id: int
    kind: Literal["step", "marked", "forward", "no-grad", "batch", "epoch", "meeting", "replay"]
    label: str  # the optimizer's or model's class, or a collective's operation and its group's name
    stack: int = NONE
    owner: int = NONE  # a Module for forward and no-grad, a Loader for batch and epoch
    devices: list[int] = []  # of an optimizer's parameters
    parameter_bytes: int = 0
    ranks: str = ""  # of a collective's group: "0-3,8"

    @property
    def operation(self) -> str:
        """Of a collective: "allreduce", "barrier" and so on, or DDP's own "gradients" and "buffers"."""
        return self.label.partition(" ")[0]


class Loader(Fact):
    id: int
    stack: int  # where it was built
    loop_stack: int
    dataset: str = ""
    sampler: str = ""
    batch_size: int | None = None
    workers: int = 0
    persistent: bool = False
    pinned: bool = False
    spawns: bool = False
    iterable: bool = False
    yields_gpu_tensors: bool = False
    built: int = 0  # how many loaders that line has made


class Compile(Fact):
    start: float
    end: float
    stack: int
    reason: str = ""  # Dynamo's, for a recompile
    cuda_graph: bool = False  # Inductor recorded a CUDA graph, and compiled nothing


class HookCoverage(Fact, tag="Observation"):
    """How module calls were seen."""

    id: int = 0
    sampled: bool = False
    compiled: bool = False


# Ranks


class Rank(Fact):
    time: float
    rank: int
    world: int
    backend: str
    stack: int


class BatchChecksum(Fact, tag="Draw"):
    """Checksums of one of the first batches: of its sample indices, and of each tensor in it."""

    loader: int
    number: int
    indices: int
    contents: list[int | None]


class Reductions(Fact):
    """Whether gradients were reduced before an optimizer's steps."""

    id: int  # its Series
    unreduced: int = 0  # the latest steps in a row with no reduction before them
    longest_before: int = 0  # the longest such streak that a reduction ended
    outside_bytes: int = 0  # of trained parameters that no DDP holds, in a process that has one


class TimedCollective(Fact):
    """A kind of wait in the `collective_times` table. Ranks number the waits of one kind alike."""

    id: int
    operation: str
    group: str
    ranks: str


class AllReduceTiming(Fact, tag="Traffic"):
    """DDP's own timing of one backward pass. Only older recordings have it."""

    time: float
    seconds: float
    overlapped: float
    gradient_bytes: int
