"""A bar chart as SVG. It has no background, and its colours show on light and on dark pages."""

from html import escape

OURS, OTHERS, TEXT = "#2f81f7", "#8c959f", "#747d87"
FONT = "Helvetica, Arial, DejaVu Sans, sans-serif"
WIDTH, ROW, BAR = 640, 26, 18
BARS_START, LONGEST_BAR = 180, 380


def bar_chart(title, panels, unit, ours):
    """Panels of named values, by heading, all on one scale from zero. `ours` are coloured."""
    scale = LONGEST_BAR / (max(max(values.values()) for values in panels.values()) or 1)
    lines, top = [f'<text y="18" font-size="17" font-weight="bold">{escape(title)}</text>'], 12
    for heading, values in panels.items():
        top += ROW + 8
        lines.append(f'<text x="{BARS_START}" y="{top + 2}" font-weight="bold">{heading}</text>')
        top -= ROW - 12
        for name, value in values.items():
            top += ROW
            colour, label = OURS if name in ours else OTHERS, escape(name.replace("`", ""))
            length, baseline = value * scale, top + 14
            lines += [
                f'<text x="{BARS_START - 10}" y="{baseline}" text-anchor="end">{label}</text>',
                f'<rect x="{BARS_START}" y="{top}" width="{length:.1f}" height="{BAR}" '
                f'fill="{colour}"/>',
                f'<text x="{BARS_START + length + 8:.1f}" y="{baseline}">{value:.1f} {unit}</text>',
            ]
        top += 12
    height = top + 12
    start = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        f'viewBox="0 0 {WIDTH} {height}" role="img" font-family="{FONT}" font-size="14" '
        f'fill="{TEXT}">'
    )
    return "\n".join([start, f"<title>{escape(title)}</title>", *lines, "</svg>\n"])
