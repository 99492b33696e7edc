"""Tables as text, and as HTML in which every entry stays text."""

import html
from collections.abc import Iterable, Sequence

type Table = Sequence[Sequence[str]]  # each row starts with its label

_CELL_WIDTH = 12


def as_text(table: Table, label_width: int = 0) -> list[str]:
    """Its lines."""
    label_width = max(label_width, *(len(row[0]) for row in table))
    widths = [max(_CELL_WIDTH, len(title)) for title in table[0][1:]]
    return [
        label.ljust(label_width)
        + "".join(f"  {c:>{w}}" for c, w in zip(cells, widths, strict=True))
        for label, *cells in table
    ]


def as_html(table: Table, titled: bool = True) -> str:
    """One table. Without titles, its entries are words, and so are set to the left."""

    def row(cells: Iterable[str], tag: str) -> str:
        sides = "left", "right" if titled else "left"
        return "".join(
            f'<{tag} style="text-align: {sides[k > 0]}">{html.escape(cell)}</{tag}>'
            for k, cell in enumerate(cells)
        )

    rows = (row(cells, "th" if titled and not k else "td") for k, cells in enumerate(table))
    return f"<table>{''.join(f'<tr>{cells}</tr>' for cells in rows)}</table>"
