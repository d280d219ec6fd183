"""Made-up diagnoses, one for each kind of run that the reports must handle."""

from __future__ import annotations

import random
from typing import Any

from msgspec.structs import replace

from gpuwatch.analysis.causes import BUSY, EVALUATION, START_UP, UNEXPLAINED, WAITING_ON_PEERS, WIND_DOWN
from gpuwatch.analysis.diagnosis import (
    BusyChange,
    Cell,
    Comparison,
    Crash,
    Diagnosis,
    Finding,
    FlameNode,
    GpuSummary,
    Group,
    Host,
    HostLine,
    HostTime,
    Location,
    ModuleMap,
    ModuleRow,
    Pace,
    RankRow,
    Timeline,
    Track,
)

SECONDS = 60.0
STEADY = (6.0, 58.0)
FACTS = {"Driver": "580.65", "torch": "2.13.0+cu130", "Python": "3.11.9", "CUDA_VISIBLE_DEVICES": "not set"}
PACE = Pace(
    unit="optimizer step", steps=620, seconds=52, step_seconds=0.084, step_seconds_error=0.002, rows_per_step=64
)
HOSTILE = (
    "</script><img src=x onerror=alert(1)><a href='x'>\"<!-- [bold red]%{y} &amp; $a$ | ``` **b** [l](u) "
    "\x1b[2J\x07\r\u202e caf\u00e9\n# " + "long" * 40
)

BYPASS_LINE = Location(
    "train.py",
    88,
    "train_epoch",
    (
        (86, "    for images, _ in loader:"),
        (87, "        images = images.cuda()"),
        (88, "        mean, log_var = model.module.encode(images)"),
        (89, "        loss = elbo(model.module.decode(sample(mean, log_var)), images)"),
        (90, "        loss.backward()"),
    ),
)
LOADER_LINE = replace(BYPASS_LINE, line=86)
DIFF = (
    "--- a/train.py\n+++ b/train.py\n@@ -35,2 +35,2 @@\n dataset = Faces(root)\n"
    "-loader = DataLoader(dataset, batch_size=64)\n+loader = DataLoader(dataset, batch_size=64, num_workers=8)\n"
)
BYPASSED = Finding(
    id="wrapper-bypassed",
    severity="critical",
    devices=["cuda:1"],
    title="DataParallel was bypassed: `model.module.encode()` runs on GPU 0 alone",
    evidence=["All 1,240 submodule calls observed ran on `cuda:0`.", "GPU 1 held 530 MiB and read 0% throughout."],
    fix="Do this work in `forward()` and call `model(...)`.",
    location=BYPASS_LINE,
    share=1.0,
    span=STEADY,
    modules=["DataParallel.module.encoder", "DataParallel.module.decoder.1"],
)
STARVED = Finding(
    id="input-starved",
    severity="warning",
    devices=["cuda:0"],
    title="GPU 0 waits for a DataLoader with no workers",
    evidence=["`Faces.__getitem__` spends most of its time at data.py:21."],
    fix="Pass `num_workers=8`.",
    location=LOADER_LINE,
    share=0.3,
    speedup=1.43,
    diff=DIFF,
    span=(20.0, 30.0),
)
NO_DRIVER = Finding(
    id="cuda-unavailable",
    severity="info",
    devices=[],
    title="This machine has no NVIDIA driver",
    evidence=["NVML could not be loaded."],
    fix="Try `--virtual-gpus 2`.",
    location=None,
)


def timeline(bins: int = 240) -> Timeline:
    times = [(index + 0.5) * SECONDS / bins for index in range(bins)]
    return Timeline(times=times, phases=[(0, STEADY[0], START_UP), (STEADY[1], SECONDS, WIND_DOWN)])


def gpu(index: int, idle: dict[str, float], **changes: Any) -> GpuSummary:
    busy = 1 - sum(idle.values())
    steady = {cause: share * 0.87 for cause, share in {BUSY: busy, **idle}.items()}
    summary = GpuSummary(
        id=f"cuda:{index}",
        label=f"cuda:{index}",
        title=f"GPU {index}",
        host="node0",
        uuid=f"GPU-{index:08x}-1c9e-4b7a-9d52-6f3e8a1b2c4d",
        name="NVIDIA A100-SXM4-40GB",
        cuda_index=index,
        card_index=index,
        state="working" if busy else "idle",
        memory_total=40 * 2**30,
        memory_peak=11 * 2**30 if busy else 530 * 2**20,
        power_mean=60 + 240 * busy,
        clock_mean=1410,
        busy_share=busy,
        idle_by_cause=idle,
        ledger={START_UP: 0.1, WIND_DOWN: 0.03, **steady},
        status=f"busy {busy:.0%}" if busy > 0.8 else f"idle {1 - busy:.0%}",
    )
    return replace(summary, **changes)


def flame(cause: str, seconds: float, leaf: str = "__getitem__ (data.py:21)") -> FlameNode:
    def stack(cause: str, seconds: float, *frames: tuple[str, bool]) -> FlameNode:
        (label, user), *rest = frames
        return FlameNode(label, seconds, cause, user, [stack(cause, seconds * 0.93, *rest)] if rest else [])

    fetch = stack(
        cause, seconds * 0.8, ("train_epoch (train.py:86)", True), ("fetch (fetch.py:52)", False), (leaf, True)
    )
    step = stack(UNEXPLAINED, seconds * 0.2, ("train_epoch (train.py:91)", True), ("step (adam.py:214)", False))
    return FlameNode("all", seconds, cause, False, [fetch, step])


def group(summary: GpuSummary, bins: int = 240, **changes: Any) -> Group:
    noise = random.Random(summary.id)
    steady = [STEADY[0] < time < STEADY[1] for time in timeline(bins).times]
    idle = {
        cause: [on * (share if share == 1 else share * noise.uniform(0.8, 1.2)) for on in steady]
        for cause, share in (summary.idle_by_cause or {}).items()
    }
    busy = [on * 100 * max(0, 1 - sum(shares[index] for shares in idle.values())) for index, on in enumerate(steady)]
    cause, share = max((summary.idle_by_cause or {}).items(), key=lambda entry: entry[1])
    track = Track(
        utilization=[None, None, *busy[2:]],
        utilization_low=[value * noise.uniform(0.8, 1) for value in busy],
        memory=[(summary.memory_peak or 0) / 2**20 * (1 if on else 0.1) for on in steady],
        module_calls=[
            40 * (on and summary.state == "working" and (i < 40 or i % 20 == 0)) for i, on in enumerate(steady)
        ],
        idle=idle,
        stalls=[(22.0, 22.4, cause), (41.0, 41.3, cause)] if 0.2 < share < 1 else [],
    )
    row = Group(
        title=summary.title,
        members=[summary.id],
        typical=summary,
        track=track,
        idle_flame=flame(cause, share * 52, f"work_of_{summary.label} (data.py:21)"),
        idle_modules=[HostLine("VAE.encoder.0", 0.04, "forward"), HostLine("VAE.decoder.1", 0.02, "forward")],
    )
    return replace(row, **changes)


def module_map(columns: list[str], bypassed: bool, layers: int = 3) -> ModuleMap:
    shape = [64 if bypassed else 64 // len(columns), 3, 128, 128]
    cells = {column: Cell(620, 620 * bypassed, shape) for column in (columns[:1] if bypassed else columns)}
    wrapper = "never called" if bypassed else "called 620 times"
    rows = [
        ModuleRow(path="DataParallel", name="DataParallel", kind="DataParallel", depth=0, wrapper=wrapper),
        ModuleRow(path="DataParallel.module", name="module", kind="VAE", depth=1),
    ]
    for half, kind in (("encoder", "Conv2d"), ("decoder", "ConvTranspose2d")):
        path = f"DataParallel.module.{half}"
        rows.append(ModuleRow(path=path, name=half, kind="Sequential", depth=2, cells=cells, location=BYPASS_LINE))
        rows += [ModuleRow(path=f"{path}.{i}", name=str(i), kind=kind, depth=3, cells=cells) for i in range(layers)]
    rows[-1] = replace(rows[-1], name=f"{layers - 1}-{layers + 4}", repeats=6)
    return ModuleMap(columns=columns, rows=rows, note="Every call of the first 20 steps, then a sample.")


def host_time() -> HostTime:
    activities = {"forward": 0.31, "backward": 0.42, "optimizer": 0.07, "data loading": 0.17, "other Python": 0.03}
    lines = [HostLine("train.py:90 `loss.backward()`", 0.42, "backward"), HostLine("train.py:88", 0.31, "forward")]
    return HostTime(activities=activities, lines=lines, flame=flame("data loading", 52))


def broken() -> Diagnosis:
    sentence = "DataParallel was bypassed: train.py:88 calls `model.module.encode()`, which runs on GPU 0 alone."
    summaries = [
        gpu(
            0,
            {"input-starved": 0.3, UNEXPLAINED: 0.04},
            sentence=STARVED.title + ".",
            finding=STARVED.id,
            sentence_is_title=True,
        ),
        gpu(1, {"wrapper-bypassed": 1.0}, sentence=sentence, finding=BYPASSED.id),
    ]
    return Diagnosis(
        command="python train.py --lr 0.1",
        started=1.8e9,
        seconds=SECONDS,
        outcome="finished",
        exit_code=0,
        virtual=False,
        headline="GPU 1 sat idle because train.py:88 bypasses `DataParallel`.",
        findings=[BYPASSED, STARVED],
        devices=summaries,
        groups=[group(summary) for summary in summaries],
        pace=PACE,
        module_map=module_map(["GPU 0", "GPU 1"], bypassed=True),
        timeline=timeline(),
        hosts=[Host(name="node0", facts=FACTS)],
        not_measured=["SM activity: these GPUs have no GPM."],
    )


def healthy() -> Diagnosis:
    summaries = [gpu(index, {UNEXPLAINED: 0.04 + index / 100}) for index in range(2)]
    hidden = unmeasured(
        2,
        label="card:2",
        title="nvidia-smi's GPU 2",
        cuda_index=None,
        state="hidden",
        status="hidden",
        sentence="Left out by the mask.",
    )
    return replace(
        broken(),
        headline="No fault found: both GPUs were busy.",
        findings=[],
        devices=[*summaries, hidden],
        groups=[*map(group, summaries), Group(title=hidden.title, members=[hidden.id], typical=hidden)],
        pace=replace(PACE, step_seconds=0.031),
        module_map=module_map(["GPU 0", "GPU 1"], bypassed=False),
    )


def unmeasured(index: int, **changes: Any) -> GpuSummary:
    blank = dict.fromkeys(["busy_share", "idle_by_cause", "ledger", "power_mean", "clock_mean", "memory_peak"])
    return replace(gpu(index, {}), **(blank | changes))


def dry() -> Diagnosis:
    virtual = {"name": "Virtual GPU", "uuid": None, "card_index": None, "memory_total": None}
    sentence = broken().devices[1].sentence
    summaries = [
        unmeasured(0, status="all the work", memory_peak=90 * 2**20, **virtual),
        unmeasured(1, state="idle", status="no work", sentence=sentence, finding=BYPASSED.id, **virtual),
    ]
    groups = [
        Group(
            title=summary.title,
            members=[summary.id],
            typical=summary,
            track=Track(module_calls=real.track.module_calls),
        )
        for summary, real in zip(summaries, broken().groups, strict=True)
    ]
    return replace(
        broken(),
        virtual=True,
        notes=["This was a dry run on virtual GPUs."],
        findings=[replace(BYPASSED, share=None, evidence=BYPASSED.evidence[:1])],
        devices=summaries,
        groups=groups,
        host_time=host_time(),
        not_measured=["GPU time: this was a dry run."],
    )


def crashed() -> Diagnosis:
    finding = replace(
        BYPASSED,
        id="unregistered-tensor",
        title="`self.filters` is a plain attribute, so it stays on GPU 0",
        fix="Register it with `register_buffer`.",
        share=None,
        explains_crash=True,
    )
    message = "Caught RuntimeError in replica 1 on device 1.\nOriginal Traceback:\n  ...\n  ...\nExpected one device"
    summaries = [unmeasured(index, status="too short") for index in range(2)]
    return replace(
        broken(),
        outcome="crashed",
        exit_code=1,
        headline="The script crashed because `self.filters` is not a buffer.",
        notes=["Too short to judge timing."],
        findings=[finding],
        crash=Crash(kind="RuntimeError", message=message, location=BYPASS_LINE),
        devices=summaries,
        groups=[Group(title=summary.title, members=[summary.id], typical=summary) for summary in summaries],
        pace=None,
        timeline=Timeline(),
    )


def hung() -> Diagnosis:
    finding = replace(BYPASSED, id="hang", title="The script has stood still at train.py:88 for 40 s.", share=None)
    return replace(
        broken(), outcome="stopped", hung=True, headline=finding.title, headline_quotes="finding", findings=[finding]
    )


def cpu_only() -> Diagnosis:
    return replace(
        broken(),
        headline="This run used no GPU.",
        findings=[NO_DRIVER],
        devices=[],
        groups=[],
        host_time=host_time(),
        module_map=module_map(["CPU"], bypassed=False),
        not_measured=["GPU utilization: there is no NVIDIA driver."],
    )


def many_ranks(ranks: int = 64, outliers: int = 1, bins: int = 240, layers: int = 3) -> Diagnosis:
    def of_rank(rank: int) -> GpuSummary:
        late = rank < outliers
        idle = {"host-work" if late else WAITING_ON_PEERS: 0.35, EVALUATION: 0.02, UNEXPLAINED: 0.03}
        sentence = "Writes a plot at train.py:88 on every step." if late else "Waits for rank 0 at each all-reduce."
        host = f"node{rank // 8}"
        place = {"id": f"{host}/cuda:{rank % 8}", "host": host, "ranks": [rank], "title": f"{host} GPU {rank % 8}"}
        return gpu(rank % 8, idle, sentence=sentence, finding="straggler", **place)

    summaries = [of_rank(rank) for rank in range(ranks)]
    others = f"ranks {outliers}-{ranks - 1}"
    groups = [group(late, bins, outlier=True) for late in summaries[:outliers]]
    members = [summary.id for summary in summaries[outliers:]]
    groups.append(group(summaries[-1], bins, title=f"{len(members)} GPUs ({others})", members=members))
    straggler = replace(
        BYPASSED, id="straggler", title="Every rank waits for rank 0", devices=members, share=0.35, speedup=1.5
    )
    return replace(
        broken(),
        command="torchrun --nnodes 8 --nproc-per-node 8 train.py",
        headline=f"{len(members)} GPUs spent 35% of their time waiting for rank 0.",
        findings=[straggler],
        devices=summaries,
        groups=groups,
        ranks=[
            RankRow(title="rank 0", state="finished", steps=620, waiting_share=0.0),
            RankRow(
                title=others, state="finished", steps=620, waiting_share=0.35, activity="backward", location=BYPASS_LINE
            ),
        ],
        module_map=module_map([group.title for group in groups], bypassed=False, layers=layers),
        timeline=timeline(bins),
        hosts=[Host(name=f"node{index}", facts=FACTS) for index in range(ranks // 8)],
    )


def largest() -> Diagnosis:
    return many_ranks(ranks=512, outliers=15, bins=1200, layers=748)


def hostile() -> Diagnosis:
    """Every text that comes from the user tries to be markup."""
    text, prose = HOSTILE, f"{HOSTILE} `<b>code | here</b>`"
    place = Location(text, 2, text, ((1, text), (2, text)))
    summary = gpu(0, {"host-work": 0.4}, title=text, host=text, name=text, uuid=text, status=text, sentence=prose)
    stacks = FlameNode(text, 2, "host-work", True, [FlameNode(text, 1, "host-work", True)])
    lines = [HostLine(text, 0.5, "forward")]
    finding = replace(
        STARVED, title=prose, evidence=[prose], fix=prose, location=place, diff=f"-\t{text}\r\n+x\r\n", modules=[text]
    )
    row = ModuleRow(path=text, name=text, kind=text + "!", depth=0, cells={text: Cell(2, 1, [1])}, location=place)
    return replace(
        broken(),
        command=text,
        headline=prose,
        notes=[prose],
        findings=[finding, finding],
        ignored=[text],
        devices=[summary],
        groups=[group(summary, idle_flame=stacks, idle_modules=lines)],
        crash=Crash(kind=text, message=text, location=place, rank=0),
        host_time=HostTime(activities={"forward": 1.0}, lines=lines, flame=stacks),
        ranks=[RankRow(title=text, state="crashed", activity=text, location=place)],
        module_map=ModuleMap(columns=[text], rows=[row], note=prose),
        hosts=[Host(name=text, facts={text: text})],
        not_measured=[prose],
    )


def empty() -> Diagnosis:
    return Diagnosis(command="true", started=1.8e9, seconds=0, outcome="running", virtual=False, headline="No data.")


RUNS = {run.__name__: run for run in (broken, healthy, crashed, hung, dry, cpu_only, many_ranks, hostile, empty)}


def comparison(before: Diagnosis | None = None, after: Diagnosis | None = None, **changes: Any) -> Comparison:
    before, after = before or broken(), after or healthy()
    pairs = zip(before.devices, after.devices, strict=False)
    fixed = Comparison(
        before=before,
        after=after,
        headline="The fix worked: steps run 2.7 times as fast.",
        fixed=before.findings,
        remaining=[],
        new=after.findings,
        busy=[BusyChange(old.title, old.busy_share, new.busy_share) for old, new in pairs],
        speedup=2.71,
        speedup_range=(2.52, 2.9),
        predicted_speedup=2.4,
        not_comparable=[],
    )
    return replace(fixed, **changes)
