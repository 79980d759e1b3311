"""Draws speed-ups as a bar chart in SVG."""

from html import escape

ROW_HEIGHT, LEFT, WIDTH, TOP = 22, 110, 560, 52
COLOURS = ("#1f6feb", "#9ec1f7")


def draw_chart(series):
    """`series` maps a title to the speed-up of each workload. Later series are thinner bars over the first."""
    names = list(next(iter(series.values())))
    scale = WIDTH / max(ratio for ratios in series.values() for ratio in ratios.values())
    height, parts = TOP + ROW_HEIGHT * len(names) + 26, []
    for index, (title, ratios) in enumerate(series.items()):
        colour, inset = COLOURS[index % len(COLOURS)], 10 * index
        parts.append(f'<rect x="{LEFT}" y="{10 + 18 * index}" width="11" height="11" fill="{colour}"/>')
        parts.append(f'<text x="{LEFT + 17}" y="{20 + 18 * index}">{escape(title)}</text>')
        for row, ratio in enumerate(ratios.values()):
            top, length = TOP + ROW_HEIGHT * row + inset, ratio * scale
            parts.append(f'<rect x="{LEFT}" y="{top}" width="{length:.0f}" height="{16 - inset}" fill="{colour}"/>')
    for row, name in enumerate(names):
        ratios, line = [each[name] for each in series.values()], TOP + ROW_HEIGHT * row + 13
        parts.append(f'<text x="{LEFT - 8}" y="{line}" text-anchor="end">{escape(name)}</text>')
        label = " / ".join(f"{ratio:.1f}x" for ratio in ratios)
        parts.append(f'<text x="{LEFT + max(ratios) * scale + 6:.0f}" y="{line}">{label}</text>')
    baseline_x = f"{LEFT + scale:.0f}"
    parts.append(f'<path d="M{baseline_x} {TOP - 4}V{height - 24}" stroke="#24292f" stroke-dasharray="3 3"/>')
    parts.append(
        f'<text x="{baseline_x}" y="{height - 9}" text-anchor="middle">the faster of ONNX Runtime and OpenVINO</text>'
    )
    frame = f'width="{LEFT + WIDTH + 90}" height="{height}" font-family="sans-serif" font-size="13" fill="#24292f"'
    background = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', background, *parts, "</svg>", ""])
