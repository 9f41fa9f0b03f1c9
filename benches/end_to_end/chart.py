"""Renders the wall times of s3unpack and of the fastest baseline as an SVG bar chart."""

from dataclasses import dataclass
from html import escape

from testbed import Measurement

ResultsByTool = dict[str, Measurement]
# The key of s3unpack in a ResultsByTool. Every other key is a baseline.
S3UNPACK = "s3unpack"

CHART_WIDTH = 760
LEFT_MARGIN = 100
TOP_MARGIN = 48
ROW_HEIGHT = 46
BAR_HEIGHT = 16
MAX_BAR_WIDTH = 460
S3UNPACK_COLOR = "#0969da"
BASELINE_COLOR = "#afb8c1"


@dataclass
class ChartRow:
    workload_name: str
    s3unpack_wall_s: float
    baseline_name: str
    baseline_wall_s: float


def build_rows(results_by_workload: dict[str, ResultsByTool]) -> list[ChartRow]:
    """Returns a row for each workload that has results for s3unpack and for at least one baseline."""
    rows = []
    for workload_name, results in results_by_workload.items():
        baseline_times = [(result.wall_s, tool) for tool, result in results.items() if tool != S3UNPACK]
        if baseline_times and S3UNPACK in results:
            baseline_wall_s, baseline_name = min(baseline_times)
            rows.append(ChartRow(workload_name, results[S3UNPACK].wall_s, baseline_name, baseline_wall_s))
    return rows


def render_bar(y: int, wall_s: float, max_wall_s: float, color: str, label: str) -> list[str]:
    width = MAX_BAR_WIDTH * wall_s / max_wall_s
    return [
        f'<rect x="{LEFT_MARGIN}" y="{y}" width="{width:.1f}" height="{BAR_HEIGHT}" fill="{color}"/>',
        f'<text x="{LEFT_MARGIN + width + 6:.1f}" y="{y + 12}">{wall_s:.2f} s, {escape(label)}</text>',
    ]


def render_chart(title: str, results_by_workload: dict[str, ResultsByTool]) -> str:
    rows = build_rows(results_by_workload)
    max_wall_s = max((max(row.s3unpack_wall_s, row.baseline_wall_s) for row in rows), default=1)
    height = TOP_MARGIN + ROW_HEIGHT * len(rows)
    elements = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{CHART_WIDTH}" height="{height}"'
        f' viewBox="0 0 {CHART_WIDTH} {height}" font-family="sans-serif" font-size="12" fill="#1f2328">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="12" y="26" font-size="15" font-weight="bold">{escape(title)}</text>',
    ]
    for index, row in enumerate(rows):
        y = TOP_MARGIN + ROW_HEIGHT * index
        label_position = f'x="{LEFT_MARGIN - 10}" y="{y + BAR_HEIGHT + 4}"'
        elements.append(f'<text {label_position} text-anchor="end" font-size="13">{row.workload_name}</text>')
        s3unpack_label = f"{S3UNPACK} ({row.baseline_wall_s / row.s3unpack_wall_s:.1f}x)"
        elements += render_bar(y, row.s3unpack_wall_s, max_wall_s, S3UNPACK_COLOR, s3unpack_label)
        elements += render_bar(y + BAR_HEIGHT + 1, row.baseline_wall_s, max_wall_s, BASELINE_COLOR, row.baseline_name)
    return "\n".join([*elements, "</svg>\n"])
