"""The samples of a run, and the ways of showing them."""

import json
import os
import platform
from collections.abc import Mapping
from statistics import median

from contenders import PLAIN


class Results:
    def __init__(self, contenders: list[str]) -> None:
        self.others = [name for name in contenders if name != PLAIN]
        # Seconds by row, then by contender, one for each round.
        self.samples: dict[str, dict[str, list[float]]] = {}

    def add(self, contender: str, seconds_by_row: Mapping[str, float]) -> None:
        for row, seconds in seconds_by_row.items():
            self.samples.setdefault(row, {}).setdefault(contender, []).append(seconds)

    def table(self) -> str:
        """Markdown. A cell is the median with the least and the greatest; beside plain, as ratios to its median."""
        lines = [["workload", "plain, ms", *(f"{name}, ratio" for name in self.others)]]
        for row, samples in self.samples.items():
            plain = samples[PLAIN]
            lines.append([row, cell(plain, 0.001), *(cell(samples[name], median(plain)) for name in self.others)])
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)

    def comparison(self, row: str, other_row: str) -> str:
        lines = [f"{row} against {other_row}:"]
        for name in self.others:
            one, other = (median(self.samples[title][name]) * 1000 for title in (row, other_row))
            lines.append(f"- {name}: {one:.1f} ms / {other:.1f} ms = {one / other:.2f}")
        return "\n".join(lines)

    def as_json(self) -> str:
        machine = {"kernel": platform.release(), "cores": os.cpu_count(), "root": os.geteuid() == 0}
        return json.dumps({"machine": machine, "seconds": self.samples}, indent=2) + "\n"


def cell(samples: list[float], unit: float) -> str:
    middle, least, greatest = (value / unit for value in (median(samples), min(samples), max(samples)))
    digits = 2 if middle < 10 else 1 if middle < 100 else 0
    return f"{middle:.{digits}f} ({least:.{digits}f}-{greatest:.{digits}f})"
