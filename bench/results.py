"""The samples of one or more runs, as stored in JSON. A ratio is only ever taken within one run."""

import json
import os
import platform
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from datetime import date
from itertools import product
from pathlib import Path
from statistics import median

from host import BenchError
from model import BASELINES, OURS, Job, Sample, Target

VERSION = 1
# No figure may be more than so many times the baseline's.
BASELINE_LIMIT = 1.1


@dataclass
class Run:
    machine: str
    date: str
    quick: bool
    units: dict[str, str] = field(default_factory=dict)
    # By row, then by contender, one for each round.
    values: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    # By the first row of each job, then by contender: the highest peak, and the last round's counts.
    memory_mib: dict[str, dict[str, float]] = field(default_factory=dict)
    requests: dict[str, dict[str, dict[str, int]]] = field(default_factory=dict)

    @classmethod
    def begin(cls, quick: bool, filesystem: str) -> "Run":
        models = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
        processor = models[0].partition(": ")[2] if models else platform.machine()
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / (1 << 30)
        user = "as root" if os.geteuid() == 0 else "as an ordinary user"
        hardware = f"{len(os.sched_getaffinity(0))} cores ({processor}), {memory:.0f} GiB"
        return cls(f"{hardware}, Linux {platform.release()}, {filesystem}, {user}", date.today().isoformat(), quick)

    def add(self, job: Job, contender: str, sample: Sample) -> None:
        for row in job.rows:
            self.units[row.title] = row.unit
            cells = self.values.setdefault(row.title, {})
            if (value := row.read(sample)) is not None:
                cells.setdefault(contender, []).append(value)
        title = job.rows[0].title
        if sample.memory_mib is not None:
            peaks = self.memory_mib.setdefault(title, {})
            peaks[contender] = max(peaks.get(contender, 0), sample.memory_mib)
        if sample.requests:
            self.requests.setdefault(title, {})[contender] = sample.requests

    def median(self, row: str, contender: str) -> float | None:
        values = self.values.get(row, {}).get(contender)
        return median(values) if values else None


@dataclass(frozen=True)
class Verdict:
    target: Target
    contender: str
    figure: float
    met: bool


@dataclass(frozen=True)
class Results:
    """Where several runs have a figure, the last counts."""

    runs: Sequence[Run]
    targets: Sequence[Target]

    def __post_init__(self) -> None:
        if len({run.quick for run in self.runs}) > 1:
            raise BenchError("a quick run cannot be merged with a real one; leave it out")

    def units(self) -> dict[str, str]:
        return {row: unit for run in self.runs for row, unit in run.units.items() if run.values[row]}

    def latest(self, row: str, contender: str) -> Run | None:
        return next((run for run in reversed(self.runs) if run.median(row, contender) is not None), None)

    def spread(self, row: str, contender: str, over: str | None = None) -> tuple[float, float, float] | None:
        """The median, the least and the greatest, as ratios to the median of `over` if that is given."""
        run = self.latest(row, contender)
        if not run or not (unit := run.median(row, over) if over else 1):
            return None
        values = run.values[row][contender]
        return median(values) / unit, min(values) / unit, max(values) / unit

    def verdict(self, target: Target, contender: str) -> Verdict | None:
        run = self.latest(target.row, contender)
        if not run:
            return None
        unit: float | None = 1
        if target.over_row or target.over_contender:
            unit = run.median(target.over_row or target.row, target.over_contender or contender)
        if not unit:
            return None
        figure = median(run.values[target.row][contender]) / unit
        return Verdict(target, contender, figure, figure <= target.limit)

    def verdicts(self) -> Iterator[Verdict]:
        return filter(None, (self.verdict(target, contender) for target in self.targets for contender in OURS))

    def comparisons(self) -> Iterator[Verdict]:
        """Each figure as a ratio to the baseline's, where the run had one."""
        for row, (ours, baseline) in product(self.units(), BASELINES.items()):
            if verdict := self.verdict(Target(row, BASELINE_LIMIT, over_contender=baseline), ours):
                yield verdict

    def as_json(self) -> str:
        runs, verdicts = list(map(asdict, self.runs)), list(map(asdict, [*self.verdicts(), *self.comparisons()]))
        return json.dumps({"version": VERSION, "runs": runs, "verdicts": verdicts}, indent=1) + "\n"


def load_runs(path: Path) -> list[Run]:
    try:
        stored = json.loads(path.read_text())
        if stored["version"] != VERSION:
            raise ValueError(f"its version is {stored['version']}, not {VERSION}")
        return [Run(**run) for run in stored["runs"]]
    except (ValueError, KeyError, TypeError) as error:
        raise BenchError(f"{path} is not a results.json that this benchmark wrote: {error}") from None
