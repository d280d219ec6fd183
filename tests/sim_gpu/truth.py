"""What the simulated GPUs really did, read from their state file. `Machine` in src/machine.h is its layout."""

import numpy as np

KINDS = ("kernel", "copy", "traffic", "peer_wait")
BINS, NANOSECONDS_PER_BIN, NVML_PERIOD = 3_600_000, 1e6, 0.2


def shares(state, gpu, spans):
    """How a GPU spent the spans, which are pairs of time.monotonic(). The shares add up to 1.

    Work that overlaps counts once, for the first of KINDS: a GPU that computes while it waits for a peer is computing.
    """
    started, stride = np.fromfile(state, np.int64, 2).tolist()
    spent = np.memmap(state, np.uint32, "r", offset=16 + gpu * stride, shape=(BINS, len(KINDS)))
    edges = ((np.array(list(spans)) * 1e9 - started) / NANOSECONDS_PER_BIN).astype(int)
    chosen = np.concatenate([spent[first:last] for first, last in edges])
    filled = np.minimum(chosen.cumsum(axis=1) / NANOSECONDS_PER_BIN, 1).mean(axis=0)
    return dict(zip((*KINDS, "idle"), np.diff([0, *filled, 1]).tolist(), strict=True))


def busy_error(state, run):
    """In points, on the worst GPU: `busy_share` against the truth of the same steady time. Copies may count or not."""
    tables = run.tables
    # NVML's first sample is one period after the simulated machine started, which aligns the two clocks.
    zero = int(np.fromfile(state, np.int64, 1)[0]) / 1e9 + NVML_PERIOD - tables["utilization"]["time"].min()
    errors = []
    for gpu in run.diagnosis.devices:
        samples = tables["probes"][tables["probes"]["rank"] == gpu.ranks[0]] if gpu.ranks else tables["probes"]
        steady = samples["phase"] == "steady"
        spans = samples[steady].groupby((~steady).cumsum()[steady])["time"].agg(["min", "max"])
        spans = spans[spans["max"] - spans["min"] > 0.01].to_numpy() + zero
        if gpu.busy_share is not None and len(spans):
            true = shares(state, gpu.card_index, spans)
            nearest = np.clip(gpu.busy_share, true["kernel"], true["kernel"] + true["copy"])
            errors.append(100 * float(gpu.busy_share - nearest))
    return max(errors, key=abs)
