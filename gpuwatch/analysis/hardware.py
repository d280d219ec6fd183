"""Matches each process's CUDA devices to the physical cards, by UUID."""

from __future__ import annotations

from collections import defaultdict

from gpuwatch.analysis.board import Board
from gpuwatch.analysis.job import Job
from gpuwatch.analysis.neighbours import find_neighbours
from gpuwatch.analysis.program import Program
from gpuwatch.device_mask import MASK_VARIABLE, virtual_uuid, visible_cards
from gpuwatch.recording.facts import Card, Device, MaskChange, MaskRead


class Hardware:
    def __init__(self, job: Job) -> None:
        self._boards: dict[tuple[str, str], Board] = {}
        self._cards: dict[str, list[Board]] = defaultdict(list)
        self._visible: dict[Program, dict[int, Board]] = {}
        self._readers: dict[str, list[Program]] = defaultdict(list)
        for each in job.everyone:
            self._readers[each.host] += [each] if each.log.all(Card) else []
            for index in range(each.process.virtual_gpus):
                self._add_card(each, Card(id=index, uuid=virtual_uuid(index), name="Virtual GPU"))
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
                board.others, board.others_work = find_neighbours(board, pids[host], job.seconds)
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
        return select(mask_of(program), self._listed_for(program))

    def _listed_for(self, program: Program) -> list[Board]:
        """Slurm may show each task only its own cards, and NVML then numbers them from 0 in every task."""
        task = program.process.environment.get("SLURM_PROCID")
        readers = [each for each in self._readers[program.host] if each.process.environment.get("SLURM_PROCID") == task]
        reader = program if program.log.all(Card) else readers[0] if readers else None
        cards = [self._boards[program.host, card.uuid] for card in reader.log.all(Card)] if reader else []
        return cards or self.cards(program.host)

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
    return known.mask if known else program.process.environment.get(MASK_VARIABLE)


def select(mask: str | None, cards: list[Board]) -> list[Board]:
    return [cards[position] for position in visible_cards(mask, [card.uuid for card in cards])]


def _number(boards: list[Board]) -> None:
    visible = [board for board in boards if not board.hidden]
    pairs = {(index, board.uuid) for board in visible for index in board.seen_by.values()}
    agreed = len(pairs) == len(visible) == len({index for index, _ in pairs})
    cards_differ = len({board.card_index for board in visible} - {None}) == len(visible)
    for order, board in enumerate(sorted(visible, key=lambda b: min(p.rank or 0 for p in b.seen_by))):
        board.number = next(iter(board.seen_by.values())) if agreed else board.card_index if cards_differ else order
