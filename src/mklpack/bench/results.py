"""Times, and the ratios and means that are drawn from them. A ratio above 1 means faster."""

from __future__ import annotations

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from mklpack.bench.cases import Case
from mklpack.bench.entrants import Entrant
from mklpack.bench.suites import Comparison


@dataclass
class Row:
    case: Case
    entrant: Entrant
    threads: int
    error: float | None = None
    rounds: list[float] = field(default_factory=list)  # seconds a call, in each round
    failure: str | None = None

    @property
    def seconds(self) -> float:
        return statistics.median(self.rounds)

    @property
    def spread(self) -> float | None:
        """The interquartile range of the rounds, as a share of their median. One round has none."""
        if len(self.rounds) < 2:
            return None
        low, high = np.percentile(self.rounds, [25, 75])
        return float(high - low) / self.seconds

    @property
    def flops_per_second(self) -> float | None:
        flops = self.case.flops()
        return flops and flops / self.seconds


@dataclass(frozen=True)
class Summary:
    title: str
    against: str
    entrant: Entrant
    threads: int
    ratios: dict[Case, float]
    cases: int  # asked for; one without a ratio failed, or had no rival

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(self.ratios.values())

    @property
    def worst_case(self) -> Case:
        return min(self.ratios, key=self.ratios.__getitem__)


class Results:
    def __init__(self, peaks: dict[int, float]) -> None:
        self.peaks = peaks  # FLOP/s, by thread count
        self.rows: dict[Case, list[Row]] = {}

    def fastest(self, case: Case, entrants: Iterable[Entrant], threads: int) -> float | None:
        wanted = set(entrants)
        rows = [row for row in self.rows[case] if row.entrant in wanted and row.threads == threads]
        return min((row.seconds for row in rows if row.failure is None), default=None)

    def baseline(self, case: Case, threads: int) -> Row | None:
        """The fastest peer in float32. torch.compile is measured against PyTorch, as mklpack is."""
        timed = [row for row in self.rows[case] if row.threads == threads and row.failure is None]
        peers = [row for row in timed if not row.entrant.is_ours and not row.entrant.precision]
        peers = [row for row in peers if row.entrant.runtime != "compile"]
        return min(peers, key=lambda row: row.seconds, default=None)

    def share_of_peak(self, row: Row) -> float | None:
        speed = row.flops_per_second
        return speed and speed / self.peaks[row.threads]

    def ratio_to_peers(self, row: Row) -> float | None:
        """Only an int8 row is held against an int8 peer, and none that leaves out the case's option."""
        if row.entrant.runs(row.case) != row.case:
            return None
        peers = [
            other.entrant
            for other in self.rows[row.case]
            if not other.entrant.is_ours
            and (other.entrant.precision != "int8" or row.entrant.precision == "int8")
        ]
        best = self.fastest(row.case, peers, row.threads)
        return best and best / row.seconds

    def summaries(self, comparisons: list[Comparison], backends: list[str]) -> list[Summary]:
        """One for each comparison, backend and thread count; then what each further thread count gains."""
        found = []
        for comparison in comparisons:
            for backend in backends:
                ours = Entrant(backend, comparison.variant)
                for threads in self.peaks:
                    times = {
                        case: self.fastest(case, comparison.rivals(case, backend), threads)
                        for case in comparison.cases
                    }
                    found.append(
                        self._summary(comparison.title, comparison.against.title, ours, threads, times)
                    )

        fewest, *more = self.peaks
        against = f"{fewest} thread{'s' * (fewest > 1)}"
        cases: dict[Entrant, dict[Case, None]] = {}
        for case, rows in self.rows.items():
            for row in rows:
                if row.entrant.is_ours:
                    cases.setdefault(row.entrant, {})[case] = None
        for ours in cases:
            times = {case: self.fastest(case, [ours], fewest) for case in cases[ours]}
            found += [self._summary("every case", against, ours, threads, times) for threads in more]
        return [summary for summary in found if summary.ratios]

    def _summary(
        self, title: str, against: str, ours: Entrant, threads: int, theirs: dict[Case, float | None]
    ) -> Summary:
        ratios = {
            case: their_time / our_time
            for case, their_time in theirs.items()
            if their_time and (our_time := self.fastest(case, [ours], threads))
        }
        return Summary(title, against, ours, threads, ratios, len(theirs))
