"""Text formatting for the `summary` methods."""

from collections.abc import Callable, Sequence
from typing import Self


def align_columns(
    rows: Sequence[Sequence[str]], pad: Callable[[str, int], str] = str.rjust
) -> list[str]:
    """Format each row as a line. The first column is left-aligned, and `pad` aligns the others."""
    label_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = []
    for label, *cells in rows:
        padded_cells = map(pad, cells, widths, strict=True)
        lines.append("  ".join([label.ljust(label_width), *padded_cells]).rstrip())
    return lines


class SummaryText(str):
    """The result of a `summary` method, which a prompt or a notebook displays exactly once."""

    is_printed = False

    def print_text(self) -> Self:
        """Print the text, and return it with a `repr` that does not repeat it."""
        print(self)
        self.is_printed = True
        return self

    def __repr__(self) -> str:
        return "<the summary above>" if self.is_printed else str(self)
