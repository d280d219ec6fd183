"""The entries of a GPU's ledger. An idle cause has the id of the finding that explains it."""

from typing import NamedTuple

from gpuwatch.analysis.timing.activities import LAUNCHING, Activity

BUSY = "busy"
# The phases other than steady training. EARLIER is the time before the part of a long run that was judged.
START_UP, EVALUATION, WIND_DOWN, HANG, EARLIER = "start-up", "evaluation", "wind-down", "hang", "earlier"


class IdleCause(NamedTuple):
    colour: str  # related causes share one
    activities: tuple[Activity, ...]  # idle time in these has this cause, unless the ledger knows a more exact one


IDLE_CAUSES: dict[str, IdleCause] = {}


def _cause(id: str, colour: str, *activities: Activity) -> str:
    IDLE_CAUSES[id] = IdleCause(colour, activities)
    return id


HOST_WORK = _cause("host-work", "rose", Activity.OTHER_PYTHON)
GIL_CONTENTION = _cause("gil-contention", "rose")
INPUT_STARVED = _cause("input-starved", "orange", Activity.DATA_LOADING)
WORKER_RESPAWN = _cause("worker-respawn", "orange")
CPU_LIMITED = _cause("cpu-limited", "orange")
CHECKPOINT_STALL = _cause("checkpoint-stall", "wine", Activity.SAVING)
RECOMPILING = _cause("recompiling", "olive", Activity.COMPILING)
GC_PAUSE = _cause("gc-pause", "olive", Activity.GARBAGE_COLLECTION)
HOST_SYNC = _cause("host-sync", "yellow", Activity.READING_VALUES)
SLOW_COPY = _cause("slow-copy", "yellow", Activity.COPYING)
LAUNCH_BOUND = _cause("launch-bound", "teal", *LAUNCHING)
DEBUG_MODE = _cause("debug-mode", "teal")
COMMUNICATION_BOUND = _cause("communication-bound", "violet", Activity.COMMUNICATION)
WAITING_ON_PEERS = _cause("waiting-on-peers", "violet")
UNEXPLAINED = _cause("unexplained", "grey")
# Another GPU of the same process was working. Reports show the finding about placement in its place.
OTHER_GPU = _cause("other-gpu", "vermilion")

CAUSE_OF = {activity: id for id, cause in IDLE_CAUSES.items() for activity in cause.activities}
CODES = {id: number for number, id in enumerate(IDLE_CAUSES)}  # for arrays that hold a cause for each sample
