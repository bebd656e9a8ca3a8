"""Results as Markdown."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from .results import EFFORTS, PEERS, TFLITE_CONVERTER, Calibration, Conversion, Part

BEGIN, END = "<!-- scripts/bench --write rewrites from here -->", "<!-- to here -->"
CHART = "benchmarks.svg"
USABLE_DB = 10


def figure(value: float) -> str:
    """Three significant digits, or all the whole ones."""
    decimals = max(0, 2 - math.floor(math.log10(abs(float(f"{value:.3g}")) or 1)))
    return f"{value:,.{decimals}f}"


@dataclass
class Measure:
    field: str
    title: str
    show: Callable[[float], str]
    # Whether the first value is worse than the second, by enough to matter.
    is_worse: Callable[[float, float], bool]

    def of(self, row: Conversion) -> float | None:
        return getattr(row, self.field)


def cost(field: str, title: str, unit: str, per_unit: float, margin: float) -> Measure:
    return Measure(field, title, lambda value: f"{figure(value / per_unit)} {unit}", lambda a, b: a > b * (1 + margin))


TIME = cost("seconds", "Time", "s", 1, 0.05)
MEMORY = cost("peak_bytes", "Peak memory", "MB", 1e6, 0.05)
SQNR = Measure("sqnr", "SQNR", lambda value: f"{value:.1f} dB", lambda a, b: a < b - 0.1)
MEASURES = [
    TIME,
    MEMORY,
    SQNR,
    cost("file_bytes", "Size", "kB", 1e3, 0.01),
    cost("latency", "Latency", "ms", 1e-3, 0.05),
]


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [heads, ["---"] * len(heads), *rows])


def by_model(rows: list[Conversion]) -> dict[str, dict[str, Conversion]]:
    models: dict[str, dict[str, Conversion]] = {}
    for row in rows:
        models.setdefault(row.model, {})[row.tool] = row
    return models


def tool_name(tool: str) -> str:
    return f"`{tool}`" if tool.startswith("quantize") else tool


def cell(row: Conversion, measure: Measure) -> str:
    if (value := measure.of(row)) is None:
        return "fails"
    if measure is TIME and row.last_step_seconds is not None:
        return f"{measure.show(value)} ({figure(row.last_step_seconds)} alone)"
    return measure.show(value)


def conversion_table(rows: list[Conversion]) -> str:
    lines = [
        ["" if index else f"{row.model}, {row.format}", tool_name(row.tool), *(cell(row, each) for each in MEASURES)]
        for tools in by_model(rows).values()
        for index, row in enumerate(tools.values())
    ]
    return table(["Model", "Tool", *(each.title for each in MEASURES)], lines)


def summary(rows: list[Conversion]) -> str:
    """Each effort against TFLiteConverter, over the models on which both work."""
    lines = []
    for tool in EFFORTS.values():
        speeds, memories, gains = [], [], []
        for tools in by_model(rows).values():
            ours, theirs = tools.get(tool), tools[TFLITE_CONVERTER]
            if ours and not ours.failure and not theirs.failure:
                speeds.append(getattr(theirs, TIME.field) / getattr(ours, TIME.field))
                memories.append(100 * getattr(ours, MEMORY.field) / getattr(theirs, MEMORY.field))
                gains.append(getattr(ours, SQNR.field) - getattr(theirs, SQNR.field))
        if speeds:
            spreads = [
                f"{statistics.geometric_mean(speeds):.1f} ({min(speeds):.1f} to {max(speeds):.1f})",
                f"{statistics.geometric_mean(memories):.0f}% ({min(memories):.0f} to {max(memories):.0f})",
                f"{statistics.mean(gains):+.1f} dB ({min(gains):+.1f} to {max(gains):+.1f})",
            ]
            lines.append([tool_name(tool), str(len(speeds)), *spreads])
    return table([f"Against {TFLITE_CONVERTER}", "Models", "Times as fast", "Share of its memory", "SQNR"], lines)


def losses(rows: list[Conversion]) -> list[str]:
    """Every measure on which one of our runs is behind the best peer whose model works, and every ruined model."""
    lines = []
    for model, tools in by_model(rows).items():
        peers = [row for row in tools.values() if row.tool in PEERS and not row.failure]
        for ours in (row for row in tools.values() if row.tool not in PEERS):
            behind = [ours.failure] if ours.failure else [loss(ours, peers, each) for each in MEASURES if peers]
            if ours.sqnr is not None and ours.sqnr < USABLE_DB:
                behind.append(f"at {SQNR.show(ours.sqnr)}, the model is of no use")
            if text := "; ".join(filter(None, behind)):
                lines.append(f"- {model}, {tool_name(ours.tool)}: {text}.")
    return lines


def loss(ours: Conversion, peers: list[Conversion], measure: Measure) -> str:
    best = (max if measure is SQNR else min)(peers, key=lambda row: getattr(row, measure.field))
    mine, theirs = getattr(ours, measure.field), getattr(best, measure.field)
    if not measure.is_worse(mine, theirs):
        return ""
    name = measure.title if measure is SQNR else measure.title.lower()
    return f"{name} {measure.show(mine)} against {best.tool}'s {measure.show(theirs)}"


def failures(rows: list[Conversion]) -> list[str]:
    """One block that lists them, or none."""
    lines = [f"- {row.model}: {tool_name(row.tool)} {row.failure}" for row in rows if row.failure]
    return ["\n".join(lines)] if lines else []


def conversion_section(rows: list[Conversion]) -> list[str]:
    return [
        f"![Each tool's time and SQNR on each model]({CHART})",
        summary(rows),
        conversion_table(rows),
        *failures(rows),
        "### Where we lose",
        "\n".join(losses(rows)) or "On none of these models.",
    ]


def calibration_section(rows: list[Calibration]) -> list[str]:
    lines = [
        [row.model, str(row.threads), *(f"{figure(1e3 * s)} ms" for s in (row.ours, row.xnnpack))]
        + [f"{row.ours / row.xnnpack:.2f}"]
        for row in rows
    ]
    slower = [row.model for row in rows if TIME.is_worse(row.ours, row.xnnpack)]
    return [
        table(["Model", "Threads", "One calibration sample", "One XNNPACK float inference", "Ratio"], lines),
        *([f"We are slower than XNNPACK on {', '.join(slower)}."] if slower else []),
    ]


def figures(parts: dict[str, Part]) -> str:
    blocks, previous = [], None
    for name, part in parts.items():
        blocks.append(f"## {name.capitalize()}")
        blocks.append(f"From `{part.command}`, on {'the same machine' if part.setup == previous else part.setup}.")
        blocks += conversion_section(part.conversions) if part.conversions else []
        blocks += calibration_section(part.calibrations) if part.calibrations else []
        blocks += [part.markdown.strip()] if part.markdown else []
        previous = part.setup
    return "\n\n".join(blocks)


def with_figures(page: str, text: str) -> str:
    return f"{page[: page.index(BEGIN)]}{BEGIN}\n\n{text}\n\n{page[page.index(END) :]}"
