"""Results as Markdown."""

from itertools import groupby

from contenders import CONTENDERS
from model import BASELINES, OURS, PLAIN, Target
from results import BASELINE_LIMIT, Results


def markdown(results: Results) -> str:
    notes = list(dict.fromkeys(f"Measured on {run.date}: {run.machine}." for run in results.runs))
    if results.runs[0].quick:
        notes.append("**Quick mode: the inputs are tiny, whatever the titles say, and the figures mean nothing.**")
    notes.append("A cell is the median, with the least and the greatest. Slow rows have fewer rounds.")
    sections = {
        "Figures": figures(results),
        "Targets": targets(results),
        "Against the baseline": comparisons(results),
        "Memory and requests": costs(results),
    }
    return "\n\n".join([*notes, *(f"## {title}\n\n{text}" for title, text in sections.items() if text)]) + "\n"


def figures(results: Results) -> str:
    """A table for each set of contenders. Where the plain directory has a figure, the others are ratios to it."""
    units = results.units()
    columns = {row: tuple(name for name in CONTENDERS if results.latest(row, name)) for row in units}
    tables = []
    for names in dict.fromkeys(columns.values()):
        lines = []
        for row in (row for row in units if columns[row] == names):
            rounds = sorted({len(run.values[row][name]) for name in names if (run := results.latest(row, name))})
            lines.append([row, "/".join(map(str, rounds)), *(cell(results, row, name, units[row]) for name in names)])
        tables.append(grid(["workload", "rounds", *(CONTENDERS[name].label for name in names)], lines))
    return "\n\n".join(tables)


def cell(results: Results, row: str, name: str, unit: str) -> str:
    ratios = None if name == PLAIN else results.spread(row, name, over=PLAIN)
    return with_range(ratios, "x") if ratios else with_range(results.spread(row, name), f" {unit}")


def with_range(spread: tuple[float, float, float] | None, suffix: str) -> str:
    middle, least, greatest = map(number, spread or ())
    return f"{middle}{suffix}" + ("" if least == greatest else f" ({least}-{greatest})")


def targets(results: Results) -> str:
    verdicts, units = list(results.verdicts()), results.units()
    names = [name for name in OURS if any(verdict.contender == name for verdict in verdicts)]
    lines = []
    for target, group in groupby(verdicts, lambda verdict: verdict.target):
        cells = {each.contender: f"{number(each.figure)}, {'met' if each.met else '**missed**'}" for each in group}
        lines.append([target.row, bound(target, units[target.row]), *(cells.get(name, "") for name in names)])
    table = grid(["workload", "at most", *(CONTENDERS[name].label for name in names)], lines)
    return table and f"{table}\n\n{sum(verdict.met for verdict in verdicts)} of {len(verdicts)} met."


def comparisons(results: Results) -> str:
    verdicts, units, lines = list(results.comparisons()), results.units(), []
    for verdict in verdicts:
        row, ours = verdict.target.row, verdict.contender
        both = [with_range(results.spread(row, name), f" {units[row]}") for name in (BASELINES[ours], ours)]
        ratio = number(verdict.figure)
        lines.append([row, CONTENDERS[ours].label, *both, ratio if verdict.met else f"**{ratio}**"])
    table = grid(["workload", "contender", "baseline", "this build", "ratio"], lines)
    return table and f"{table}\n\n{sum(each.met for each in verdicts)} of {len(verdicts)} are at most {BASELINE_LIMIT}."


def bound(target: Target, unit: str) -> str:
    others = [target.over_contender and CONTENDERS[target.over_contender].label, target.over_row]
    other = ": ".join(filter(None, others))
    return f"{target.limit:.3g} x {other}" if other else f"{target.limit:.4g} {unit}"


def costs(results: Results) -> str:
    lines = []
    for row in results.units():
        for name, contender in CONTENDERS.items():
            if run := results.latest(row, name):
                peak, requests = run.memory_mib.get(row, {}).get(name), run.requests.get(row, {}).get(name, {})
                counts = ", ".join(
                    f"{requests[kind]:,} {kind}" for kind in sorted(requests, key=lambda k: -requests[k])
                )
                if peak or counts:
                    lines.append([row, contender.label, number(peak) if peak else "", counts])
    return grid(["whole mount of", "contender", "peak MiB", "requests"], lines)


def number(value: float) -> str:
    return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f}"


def grid(head: list[str], lines: list[list[str]]) -> str:
    if not lines:
        return ""
    widths = [min(60, max(map(len, column))) for column in zip(head, *lines, strict=True)]
    rule = ["-" * width for width in widths]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in (head, rule, *lines))
