"""Time and SQNR as an SVG bar chart. It brings its own background, so it reads on dark and light pages."""

from html import escape

from .report import SQNR, TIME, Measure, by_model
from .results import AI_EDGE_QUANTIZER, EFFORTS, TFLITE_CONVERTER, Conversion

COLOURS = {
    EFFORTS["fast"]: "#56b4e9",
    EFFORTS["balanced"]: "#0072b2",
    EFFORTS["best"]: "#003a5c",
    TFLITE_CONVERTER: "#e69f00",
    AI_EDGE_QUANTIZER: "#8c8c8c",
}
WIDTH, MARGIN, TOP, ROW, GAP, LONGEST_BAR = 820, 16, 72, 14, 14, 260
PANELS = [(TIME, 150, "Conversion time (less is better)"), (SQNR, 490, "Output SQNR (more is better)")]


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{attributes}>{escape(words)}</text>'


def box(x: float, y: float, width: float, tool: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="{ROW - 3}" fill="{COLOURS[tool]}"/>'


def legend(rows: list[Conversion]) -> list[str]:
    shapes, x = [], MARGIN
    for tool in dict.fromkeys(row.tool for row in rows):
        shapes += [box(x, MARGIN, ROW - 3, tool), text(x + 16, MARGIN + 10, tool)]
        x += 40 + 6 * len(tool)
    return shapes


def bar(row: Conversion, measure: Measure, greatest: float, x: int, y: int) -> list[str]:
    value = measure.of(row)
    if value is None or row.failure:
        return [text(x, y + 10, f"{row.tool} fails", ' font-size="11" font-style="italic"')]
    length = max(1, LONGEST_BAR * value / greatest)
    return [box(x, y, length, row.tool), text(x + length + 5, y + 10, measure.show(value), ' font-size="11"')]


def draw(rows: list[Conversion]) -> str:
    bold = ' font-weight="bold"'
    shapes = legend(rows) + [text(x, TOP - 14, title, bold) for _, x, title in PANELS]
    y = TOP
    for model, tools in by_model(rows).items():
        name, bracket, note = model.partition(" (")
        shapes.append(text(MARGIN, y + 10, name, bold))
        shapes += [text(MARGIN, y + 10 + ROW, f"({note}")] if bracket else []
        for row in tools.values():
            for measure, x, _ in PANELS:
                greatest = max(1, *(measure.of(each) or 0 for each in rows))
                shapes += bar(row, measure, greatest, x, y)
            y += ROW
        y += GAP
    size = f'width="{WIDTH}" height="{y}"'
    style = 'font-family="Helvetica, Arial, sans-serif" font-size="12" fill="#1f2328"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {WIDTH} {y}" {style}>'
    return "\n".join([opening, f'<rect {size} rx="8" fill="#f6f8fa"/>', *shapes, "</svg>\n"])
