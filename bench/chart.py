"""Results as an SVG: each overlay's time over the plain directory's, as dots on a logarithmic axis.

It paints its own background, so that it reads the same on a light or a dark page.
"""

import math
from html import escape

from contenders import CONTENDERS
from model import FUSE_OVERLAYFS, FUSE_OVERLAYFS_2, OVERLAYFS, PLAIN, ROOT, ROOTLESS
from results import Results

COLOURS = {
    ROOT: "#0072b2",
    ROOTLESS: "#56b4e9",
    FUSE_OVERLAYFS: "#d55e00",
    FUSE_OVERLAYFS_2: "#e69f00",
    OVERLAYFS: "#777777",
}
INK, FAINT = "#222222", "#e2e2e2"
WIDTH, LEFT, RIGHT, TOP, LANE, GAP = 900, 330, 850, 76, 12, 14


def svg(results: Results) -> str:
    spreads = {
        row: {name: spread for name in COLOURS if (spread := results.spread(row, name, over=PLAIN))}
        for row in results.units()
    }
    # Rows that only overlay-run takes part in are drawn only when no row has a peer.
    with_peers = {row: cells for row, cells in spreads.items() if cells.keys() - {ROOT, ROOTLESS}}
    rows = with_peers or {row: cells for row, cells in spreads.items() if cells}
    limits = {t.row: t.limit for t in results.targets if t.over_contender == PLAIN and not t.over_row and t.row in rows}
    values = [1, *limits.values(), *(value for cells in rows.values() for cell in cells.values() for value in cell)]
    low, high = min(values) / 1.2, max(values) * 1.2

    def x(value: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * math.log(value / low) / math.log(high / low), 1)

    marks, y = [], TOP
    for row, cells in rows.items():
        height = LANE * len(cells) + GAP
        marks += [line(16, y, WIDTH - 16, y, FAINT), text(LEFT - 12, y + height / 2 + 4, row.replace("`", ""), "end")]
        if row in limits:
            marks.append(line(x(limits[row]), y + 4, x(limits[row]), y + height - 4, INK, 2))
        for lane, (name, (middle, least, greatest)) in enumerate(cells.items()):
            level = y + (GAP + LANE) / 2 + lane * LANE
            marks += [line(x(least), level, x(greatest), level, COLOURS[name], 2), dot(x(middle), level, name)]
            label = f"{middle:.2f}" if middle < 10 else f"{middle:.0f}"
            marks.append(text(x(greatest) + 8, level + 3.5, label, size=10))
        y += height

    axis = []
    for tick in (digit * 10.0**power for power in range(-3, 6) for digit in (1, 2, 5)):
        if low <= tick <= high:
            colour = "#999999" if tick == 1 else FAINT
            axis += [line(x(tick), TOP, x(tick), y, colour), text(x(tick), y + 18, f"{tick:g}x", "middle")]

    title = "Time as a ratio to the plain directory: median and range, lower is better"
    title += " (quick mode, meaningless)" if results.runs[0].quick else ""
    legend, left = [text(16, 26, title, size=15)], 22
    for name in (name for name in COLOURS if any(name in cells for cells in rows.values())):
        legend += [dot(left, 52, name), text(left + 10, 56, CONTENDERS[name].label)]
        left += 40 + 7 * len(CONTENDERS[name].label)
    if limits:
        legend += [line(left, 44, left, 60, INK, 2), text(left + 10, 56, "target")]

    size = f'width="{WIDTH}" height="{y + 32}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {WIDTH} {y + 32}" font-family="sans-serif">'
    paper = f'<rect {size} rx="8" fill="#ffffff"/>'
    return "\n".join([head, f"<title>{title}</title>", paper, *legend, *axis, *marks, "</svg>\n"])


def line(x1: float, y1: float, x2: float, y2: float, colour: str, width: int = 1) -> str:
    return f'<line x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}" stroke="{colour}" stroke-width="{width}"/>'


def dot(x: float, y: float, contender: str) -> str:
    return f'<circle cx="{x}" cy="{y}" r="4.5" fill="{COLOURS[contender]}"/>'


def text(x: float, y: float, words: str, anchor: str = "start", size: int = 12) -> str:
    return (
        f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" font-size="{size}" fill="{INK}">{escape(words)}</text>'
    )
