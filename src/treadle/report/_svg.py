"""Draws a chart as inline SVG, so that a report needs no plotting library."""

import math
from collections.abc import Callable, Sequence
from html import escape

from treadle.report._charts import Chart

_WIDTH, _HEIGHT = 340, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 324, 44, 186
_MAX_DOTS = 30


def draw(chart: Chart) -> str:
    steps = [step for line in chart.lines for step in line.steps]
    values = [value for line in chart.lines for value in line.values]
    x_ticks = [tick for tick in _ticks(0, max(*steps, 1)) if tick <= max(steps) and tick % 1 == 0]
    x = _scale(0, max(*steps, 1), _LEFT, _RIGHT, float)
    if chart.is_logarithmic:
        y_ticks = _log_ticks(min(values), max(values))
    else:
        y_ticks = _ticks(min(*values, 0) if chart.from_zero else min(values), max(values))
    y = _scale(y_ticks[0], y_ticks[-1], _BOTTOM, _TOP, math.log if chart.is_logarithmic else float)

    title = escape(chart.title)
    legend = "".join(
        f'<tspan dx="{12 * bool(index)}" fill="{line.colour}">&#9679; {escape(line.name)}</tspan>'
        for index, line in enumerate(chart.lines)
    )
    parts = [
        f'<text x="{_LEFT}" y="14" font-size="13" font-weight="600">{title}</text>',
        f'<text x="{_LEFT}" y="31">{legend}</text>',
        f'<text x="{_RIGHT}" y="{_HEIGHT - 4}" text-anchor="end" opacity=".6">step</text>',
    ]
    for tick in y_ticks:
        parts += [
            f'<path d="M{_LEFT} {y(tick)}H{_RIGHT}" stroke="currentColor" opacity=".12"/>',
            _label(tick, _LEFT - 6, y(tick) + 4, "end"),
        ]
    parts += [_label(tick, x(tick), _BOTTOM + 16, "middle") for tick in x_ticks]
    for line in chart.lines:
        points = [(x(step), y(value)) for step, value in zip(line.steps, line.values, strict=True)]
        path = " ".join(f"{a},{b}" for a, b in points)
        parts.append(
            f'<polyline points="{path}" fill="none" stroke="{line.colour}" stroke-width="1.6"/>'
        )
        if len(points) <= _MAX_DOTS:
            parts += [
                f'<circle cx="{a}" cy="{b}" r="2.3" fill="{line.colour}"/>' for a, b in points
            ]
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}" role="img" aria-label="{title}" '
        f'font-family="system-ui,sans-serif" font-size="11" fill="currentColor">'
        f"{''.join(parts)}</svg>"
    )


def _label(value: float, x: float, y: float, anchor: str) -> str:
    large = abs(value) >= 1e4 and value % 100 == 0 and abs(value) < 1e9
    text = f"{value / 1000:g}k" if large else f"{value:.5g}"
    return f'<text x="{x}" y="{y:.1f}" text-anchor="{anchor}" opacity=".6">{text}</text>'


def _scale(
    low: float, high: float, start: int, end: int, warp: Callable[[float], float]
) -> Callable[[float], float]:
    span = warp(high) - warp(low)
    return lambda value: round(start + (warp(value) - warp(low)) / span * (end - start), 1)


def _ticks(low: float, high: float) -> Sequence[float]:
    """A few round numbers that enclose the range."""
    if math.isclose(low, high, rel_tol=1e-4, abs_tol=1e-30):
        margin = abs(high) / 10 if abs(high) > 1e-30 else 1.0
        low, high = low - margin * (low != 0), high + margin
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = next(power * digit for digit in (1, 2, 5, 10, 20) if power * digit * 5 >= high - low)
    return [index * gap for index in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def _log_ticks(low: float, high: float) -> Sequence[float]:
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    if last - first > 3:
        stride = math.ceil((last - first) / 6)
        return [10.0**power for power in range(first, last + stride, stride)]
    ticks = [digit * 10.0**power for power in range(first - 1, last + 1) for digit in (1, 2, 5)]
    start = max(tick for tick in ticks if tick <= low)
    end = min(tick for tick in ticks if tick >= high)
    return [tick for tick in ticks if start <= tick <= end]
