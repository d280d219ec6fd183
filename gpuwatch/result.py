"""A run, as a program or a notebook sees it."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpuwatch.errors import GpuwatchError
from gpuwatch.recording.folder import FINDINGS_JSON, REPORT_HTML, replace_file

if TYPE_CHECKING:
    from pandas import DataFrame

    from gpuwatch.analysis.diagnosis import Diagnosis, Finding
    from gpuwatch.analysis.recorded.job import Job


class Run:
    """What was found in one run. While the run goes on, each question is answered from what is recorded so far."""

    def __init__(
        self, path: Path, ignore: Iterable[str] = (), live: bool | None = None, last: float | None = None
    ) -> None:
        self.path, self._last = path, last
        self._ignore = known_ids(ignore)
        self._window: tuple[float, float] | None = None
        self._flush: Callable[[], object] | None = None
        self._live, self._follows = live, True
        self._diagnosis: Diagnosis | None = None
        self._shown_in_cell: int | None = None

    @property
    def diagnosis(self) -> Diagnosis:
        """All that the report shows."""
        if self._diagnosis is None or (self._follows and self._diagnosis.outcome == "running"):
            from gpuwatch.analysis.diagnose import diagnose

            self._diagnosis = diagnose(self._job(), self._ignore)
        return self._diagnosis

    @property
    def findings(self) -> list[Finding]:
        """Most important first."""
        return self.diagnosis.findings

    @property
    def report_path(self) -> Path:
        """The HTML report, which is written now if it is not there yet."""
        if not (self.path / REPORT_HTML).exists():
            self.write_report()
        return self.path / REPORT_HTML

    @property
    def tables(self) -> dict[str, DataFrame]:
        """The findings, the devices and the raw readings, by name."""
        from gpuwatch.analysis.views.dataframes import tables

        return tables(self._job(), self.diagnosis)

    def write_report(self) -> None:
        """Writes report.html and findings.json."""
        from gpuwatch.report.formats.json import render_json
        from gpuwatch.report.html import render_html

        diagnosis = self.diagnosis
        replace_file(self.path / FINDINGS_JSON, render_json(diagnosis))
        replace_file(self.path / REPORT_HTML, render_html(diagnosis))

    def __repr__(self) -> str:
        return f"<gpuwatch.Run {self.path}>"

    def _repr_html_(self) -> str:
        from gpuwatch.report.html import render_inline

        return render_inline(self.diagnosis)

    def _ipython_display_(self) -> None:
        """Once for each cell: stop() shows the result, and may also be the cell's last expression."""
        ipython: Any = sys.modules["IPython"]
        cell = ipython.get_ipython().execution_count
        if self._flush:
            print(f"gpuwatch is recording to {self.path}.")
        elif cell != self._shown_in_cell:
            self._shown_in_cell = cell
            ipython.display.display({"text/html": self._repr_html_(), "text/plain": self.diagnosis.headline}, raw=True)

    def _job(self) -> Job:
        from gpuwatch.analysis.recorded.job import Job
        from gpuwatch.recording.reader import read_run

        if self._flush:
            self._flush()
        return Job(read_run(self.path, self._last), self._live, self._window)


def load(
    path: str | os.PathLike[str],
    ignore: Iterable[str] = (),
    *,
    last: float | None = None,
    window: tuple[float, float] | None = None,
) -> Run:
    """Opens a saved run: finished, crashed, or as far as it has come. It needs no GPU and no torch.

    With `last`, only that many seconds at the run's end are judged. With `window`, only the time between
    those two moments is, in seconds from the run's start.
    """
    run = Run(Path(path).expanduser(), ignore, last=last)
    run._follows, run._window = False, window
    is_pair = isinstance(window, (tuple, list)) and len(window) == 2 and all(isinstance(each, Real) for each in window)
    if window is not None and not (is_pair and 0 <= window[0] < window[1]):
        raise GpuwatchError(f"window takes a start and a later end, in seconds, and not {window}")
    try:
        _ = run.diagnosis  # so that a bad path fails here
    except (LookupError, ValueError, ArithmeticError, MemoryError, RecursionError) as error:
        raise GpuwatchError(f"{path} is damaged, or has met a bug in gpuwatch: {error!r}") from error
    return run


def known_ids(names: Iterable[str]) -> frozenset[str]:
    """Each name may be several ids with commas between them."""
    ids = frozenset(part.strip() for name in ([names] if isinstance(names, str) else names) for part in name.split(","))
    for id in sorted(ids):
        # Imported only if there is an id to check, since this may run inside the training process.
        from difflib import get_close_matches

        from gpuwatch.analysis.rules.registry import all_rules

        if id not in all_rules():
            hint = "".join(f": did you mean {close}?" for close in get_close_matches(id, all_rules(), n=1))
            raise GpuwatchError(f"there is no finding {id!r} to ignore{hint}")
    return ids
