"""Draw the README's chart from the first table of docs/benchmarks.md, so that the two agree.

python refimpl/benchmarks/chart.py > docs/speed.svg
"""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/benchmarks.md"
LABELS, PANEL, BAR, ROW, TOP = 130, 240, 180, 24, 62


def first_table():
    """The contenders, and by measure their seconds as printed. A cell may be empty."""
    lines = re.search(r"(^\|.*\n)+", PAGE.read_text(), re.MULTILINE)[0].splitlines()
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    names, *columns = zip(*rows, strict=True)
    return names, dict(zip(header[1:], columns, strict=True))


def text(x, y, content, style=""):
    return f'<text x="{x:.0f}" y="{y}" {style}>{content}</text>'


def chart():
    names, measures = first_table()
    longest = max(float(each) for times in measures.values() for each in times if each)
    width, height = LABELS + PANEL * len(measures), TOP + ROW * len(names) + 8
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}"'
        ' font-family="sans-serif" font-size="13" fill="#222">'
    )
    yield f'<rect width="{width}" height="{height}" fill="#fff"/>'
    yield text(LABELS, 22, "GPT-2 + Adam (1.49 GB) on tmpfs, in seconds. Shorter is better.")
    for row, name in enumerate(names):
        yield text(LABELS - 10, TOP + ROW * row + 13, name, 'text-anchor="end"')
    for column, (measure, times) in enumerate(measures.items()):
        left = LABELS + PANEL * column
        yield text(left, TOP - 10, measure, 'font-weight="bold"')
        for row, (name, time) in enumerate(zip(names, times, strict=True)):
            if not time:
                continue
            top, length = TOP + ROW * row, BAR * float(time) / longest
            colour = "#0b63ce" if name == "anyshard" else "#b4bac2"
            yield f'<rect x="{left}" y="{top}" width="{length:.1f}" height="17" fill="{colour}"/>'
            yield text(left + length + 6, top + 13, time)
    yield "</svg>"


if __name__ == "__main__":
    print(*chart(), sep="\n")
