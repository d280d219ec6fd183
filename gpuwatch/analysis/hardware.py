"""Matches each process's CUDA devices to the physical cards, by UUID, and gives each card its readings."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from gpuwatch.analysis import words
from gpuwatch.analysis.job import Job
from gpuwatch.analysis.program import Program
from gpuwatch.recording.facts import Card, Context, Device, MaskChange, MaskRead, Tenant, Tenants
from gpuwatch.recording.reader import Table

_LONGEST_SAMPLE = 2.0  # a reading speaks for at most this many seconds before it
_LASTING_SHARE = 0.1


@dataclass(eq=False)
class Board:
    """A physical GPU, a MIG slice or a virtual GPU."""

    host: str
    uuid: str
    name: str
    memory: int | None
    card_index: int | None = None
    max_clock: int | None = None
    mig: bool = False
    number: int | None = None  # its CUDA index, or its card's where the ranks number it differently
    several_hosts: bool = False
    seen_by: dict[Program, int] = field(default_factory=dict)  # with their CUDA index for it
    read_by: list[tuple[Program, int]] = field(default_factory=list)  # with their NVML index for it
    others: list[Tenant] = field(default_factory=list)  # programs outside this run that hold it

    @property
    def label(self) -> str:
        return f"card:{self.card_index}" if self.number is None else f"cuda:{self.number}"

    @property
    def id(self) -> str:
        return f"{self.host}/{self.label}" if self.several_hosts else self.label

    @property
    def title(self) -> str:
        title = f"Card {self.card_index}" if self.number is None else f"GPU {self.number}"
        return f"{self.host} {title}" if self.several_hosts else title

    @property
    def hidden(self) -> bool:
        return not self.seen_by

    @cached_property
    def workers(self) -> list[Program]:
        """The processes whose modules ran on it. Where a process calls none, a context must do as the sign."""
        return [
            program
            for program, index in self.seen_by.items()
            if index in program.work_by_device or (not program.work_by_device and self.context_of(program))
        ]

    @property
    def free(self) -> bool:
        return not (self.hidden or self.workers or self.others)

    def context_of(self, program: Program) -> Context | None:
        return next((each for each in program.log.all(Context) if each.device == self.seen_by.get(program)), None)

    @cached_property
    def module_calls(self) -> int:
        return sum(call.count for p in self.workers for call in p.calls if call.site.device == self.seen_by[p])

    @cached_property
    def readings(self) -> Table:
        return self._rows("readings")

    @cached_property
    def utilization(self) -> tuple[np.ndarray, np.ndarray]:
        """Times and shares: the driver's own samples, or else the polled counter, which aliases."""
        for table in (self._rows("utilization"), self.readings):
            if table and (known := np.isfinite(table["percent"])).any():
                return table["time"][known], table["percent"][known].astype(np.float64) / 100
        return np.zeros(0), np.zeros(0)

    def busy_between(self, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each interval between the edges: the seconds that NVML covers, and how many of them were busy."""
        times, shares = self.utilization
        if len(times) < 2:
            return np.zeros(len(edges) - 1), np.zeros(len(edges) - 1)
        lengths = np.diff(times, prepend=times[0])
        lengths[lengths > _LONGEST_SAMPLE] = 0
        covered, busy = (np.diff(np.interp(edges, times, np.cumsum(v))) for v in (lengths, lengths * shares))
        return covered, busy

    def tensor_peak(self, program: Program) -> float:
        table = program.log.tables["tensors"]
        return float(table["peak"][table["device"] == self.seen_by[program]].max(initial=0)) * 2**20

    @cached_property
    def memory_peak(self) -> int | None:
        if self.readings and np.isfinite(self.readings["memory"]).any():
            return int(np.nanmax(self.readings["memory"]) * 2**20)
        return int(sum(map(self.tensor_peak, self.seen_by))) if any(map(self.context_of, self.seen_by)) else None

    def _rows(self, name: str) -> Table:
        parts = [(p.log.tables[name], p.log.tables[name]["card"] == index) for p, index in self.read_by]
        parts = [(table, rows) for table, rows in parts if rows.any()]
        if not parts:
            return {}
        merged = {column: np.concatenate([table[column][rows] for table, rows in parts]) for column in parts[0][0]}
        order = np.argsort(merged["time"], kind="stable")
        return {column: values[order] for column, values in merged.items()}


class Hardware:
    def __init__(self, job: Job) -> None:
        self._boards: dict[tuple[str, str], Board] = {}
        self._cards: dict[str, list[Board]] = defaultdict(list)
        self._visible: dict[Program, dict[int, Board]] = {}
        for each in job.everyone:
            for index in range(each.process.virtual_gpus):
                self._add_card(each, Card(id=index, uuid=f"GPU-virtual-{index}", name="Virtual GPU"))
            for card in each.log.all(Card):
                self._add_card(each, card).read_by.append((each, card.id))
        for program in job.programs or job.launchers:
            self._visible[program] = self._devices_of(program)
            for index, board in self._visible[program].items():
                board.seen_by[program] = index
        by_host, pids = defaultdict(list), defaultdict(set)
        for board in self._boards.values():
            by_host[board.host].append(board)
        for script in job.scripts:
            pids[script.host].add(script.process.pid)
        for host, boards in by_host.items():
            _number(boards)
            for board in boards:
                board.several_hosts = len(by_host) > 1
                board.others = _others(board, pids[host], job.seconds)
        hosts = {host: order for order, host in enumerate(dict.fromkeys(p.host for p in job.programs + job.everyone))}
        self.boards = sorted(
            self._boards.values(), key=lambda b: (hosts[b.host], b.hidden, b.card_index if b.hidden else b.number)
        )

    def visible(self, program: Program) -> dict[int, Board]:
        """By the process's own CUDA index."""
        return self._visible.get(program, {})

    def used(self, program: Program) -> list[Board]:
        return [board for board in self.visible(program).values() if program in board.workers]

    def cards(self, host: str) -> list[Board]:
        """In nvidia-smi's order."""
        return self._cards.get(host, [])

    def expected(self, program: Program) -> list[Board]:
        """What the process's mask selects, if CUDA numbers the cards as nvidia-smi does."""
        own = [self._boards[program.host, card.uuid] for card in program.log.all(Card)]
        return select(mask_of(program), own or self.cards(program.host))

    def _add_card(self, reader: Program, card: Card) -> Board:
        key = reader.host, card.uuid
        if key not in self._boards:
            self._boards[key] = Board(reader.host, card.uuid, card.name, card.memory, card.id, card.max_clock, card.mig)
            self._cards[reader.host].append(self._boards[key])
        return self._boards[key]

    def _devices_of(self, program: Program) -> dict[int, Board]:
        devices = {}
        for device in program.log.by_id(Device).values():
            unread = Board(program.host, device.uuid, device.name, device.memory)
            board = devices[device.id] = self._boards.setdefault((program.host, device.uuid), unread)
            board.memory = board.memory or device.memory
        return devices or dict(enumerate(self.expected(program)))


def mask_of(program: Program) -> str | None:
    known = program.log.last(MaskRead) or program.log.last(MaskChange)
    return known.mask if known else program.process.environment.get("CUDA_VISIBLE_DEVICES")


def select(mask: str | None, cards: list[Board]) -> list[Board]:
    """As CUDA reads a mask: it stops at the first entry that names no card, and sees none if one repeats."""
    if mask is None:
        return cards
    chosen: list[Board] = []
    for entry in map(str.strip, mask.split(",")):
        named = [card for card in cards if entry.startswith("GPU-") and card.uuid.startswith(entry)]
        matches = cards[int(entry) : int(entry) + 1] if entry.isdecimal() else named
        if len(matches) != 1:
            break
        if matches[0] in chosen:
            return []
        chosen += matches
    return chosen


def titles(boards: Iterable[Board]) -> str:
    """As in "GPU 1" and "GPUs 1-3"."""
    boards = list(boards)
    hosts = {board.host for board in boards}
    if len(hosts) > 1:
        return f"{len(boards)} GPUs on {len(hosts)} hosts"
    if len(boards) == 1 or any(board.number is None for board in boards):
        return words.listing(board.title for board in boards)
    numbers = words.numbered("GPU", (board.number or 0 for board in boards))
    return f"{boards[0].host} {numbers}" if boards and boards[0].several_hosts else numbers


def _number(boards: list[Board]) -> None:
    visible = [board for board in boards if not board.hidden]
    pairs = {(index, board.uuid) for board in visible for index in board.seen_by.values()}
    agreed = len(pairs) == len(visible) == len({index for index, _ in pairs})
    cards_differ = len({board.card_index for board in visible} - {None}) == len(visible)
    for order, board in enumerate(sorted(visible, key=lambda b: min(p.rank or 0 for p in b.seen_by))):
        board.number = next(iter(board.seen_by.values())) if agreed else board.card_index if cards_differ else order


def _others(board: Board, our_pids: set[int], seconds: float) -> list[Tenant]:
    """In a container NVML gives the host's PIDs, so ours are also told by counting our contexts."""
    snapshots = [(p.at(t.time), t) for p, index in board.read_by for t in p.log.all(Tenants) if t.card == index]
    snapshots.sort(key=lambda pair: pair[0])
    contexts = {p.process.pid: p.at(context.time) for p in board.seen_by if (context := board.context_of(p))}
    held_for = 0.0
    worst: list[Tenant] = []
    first_seen: dict[int, float] = {}
    for (time, snapshot), (until, _) in zip(snapshots, [*snapshots[1:], (seconds, None)], strict=False):
        unknown = [each for each in snapshot.tenants if not each.ours and each.pid not in our_pids]
        unmatched = len(contexts.keys() - {each.pid for each in snapshot.tenants})
        if len(unknown) < len(snapshot.tenants):
            unmatched = 0
        first_seen |= {each.pid: time for each in unknown if each.pid not in first_seen}
        # Ours appeared when our contexts did, so those that came longest before or after are the strangers.
        unknown.sort(key=lambda each: min((abs(first_seen[each.pid] - t) for t in contexts.values()), default=0))
        if strangers := unknown[unmatched:]:
            held_for += until - time
            worst = max(worst, strangers, key=lambda tenants: (sum(t.memory or 0 for t in tenants), len(tenants)))
    return worst if held_for > _LASTING_SHARE * seconds else []
