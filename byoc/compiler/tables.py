"""Tables for a terminal, whose cells may hold a user's text."""

from collections.abc import Iterable
from typing import Any

from tabulate import tabulate


def one_line(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def table(headers: list[str], rows: Iterable[Iterable[Any]]) -> str:
    cells = [[one_line(str(cell)) for cell in row] for row in rows]
    return tabulate(cells, headers, disable_numparse=True)
