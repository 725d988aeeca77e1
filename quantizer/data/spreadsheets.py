"""CSV files as spreadsheets save them: any separator, titles and a header, decimal commas."""

import csv
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from tflite_quantizer.data.listing import open_text
from tflite_quantizer.utils.errors import DataError
from tflite_quantizer.utils.text import quoted

Row = tuple[int, list[str]]
"""The number of a line, and its cells."""

SEPARATORS = "\t;|, "  # A comma beside one of the first three is part of a number.
HEAD = 1000  # The rows from which the layout is told.
_TRUTHS = {"true": "1", "false": "0"}
_SPELLING = str.maketrans({"\N{MINUS SIGN}": "-"} | dict.fromkeys(" '\xa0\u202f"))
# For each decimal mark: a number with it, whose thousands the other mark may set apart.
_NUMBERS = {
    mark: re.compile(
        rf"[-+]?(\d*|[1-9]\d?\d?(\{other}\d{{3}})+)(\{mark}\d*)?(?<=[\d\{mark}])(e[-+]?\d+)?%?"
    )
    for mark, other in (".,", ",.")
}


@dataclass(frozen=True)
class Sheet:
    path: Path
    separator: str
    decimal_mark: str
    first_line: int
    names: dict[int, str]  # Of the columns that hold values. Without a header, "1", "2" and so on.

    def rows(self) -> Iterator[Row]:
        header = [name.casefold() for name in self.names.values()]
        for line, cells in _rows(self.path, self.separator):
            own = [cells[at] if at < len(cells) else "" for at in self.names]
            if len(cells) > max(self.names) + 1 and line >= self.first_line:
                raise DataError(f"line {line} has more cells than the others")
            is_repeat = not own[0].isdecimal() and [cell.casefold() for cell in own] == header
            if line >= self.first_line and not is_repeat:  # Joined files repeat their header.
                yield line, own

    def holds_numbers(self, column: int) -> bool:
        some = (cells[column] for _, cells in islice(self.rows(), HEAD))
        return any(_number(cell, self.decimal_mark) is not None for cell in some)

    def number(self, cell: str, line: int, column: str) -> float:
        if (value := _number(cell, self.decimal_mark)) is None:
            what = f"holds {quoted(cell)}, which is no number" if cell else "is empty"
            raise DataError(f"in line {line}, the column {quoted(column)} {what}")
        return value


def _number(cell: str, mark: str) -> float | None:
    plain = _TRUTHS.get(plain := cell.lower().translate(_SPELLING), plain)
    if not _NUMBERS[mark].fullmatch(plain):
        return None
    digits = plain.replace(",."[mark == ","], "").replace(",", ".").removesuffix("%")
    return float(digits) / (100 if plain.endswith("%") else 1) if digits.strip("+-.") else None


def _rows(path: Path, separator: str) -> Iterator[Row]:
    """Those that are not empty, without the empty cells at their ends."""
    with open_text(path) as file:
        reader = csv.reader(file, delimiter=separator, skipinitialspace=True)
        try:
            for row in reader:
                cells = [cell.strip() for cell in row]
                cells = cells[cells[:1] == ["#"] and separator == " " :]  # As NumPy marks a header.
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    yield reader.line_num, cells
        except csv.Error as error:
            raise DataError(f"line {reader.line_num} is not CSV: {error}") from None


def _width(rows: Sequence[Row]) -> int:
    return statistics.median_high(len(cells) for _, cells in rows) if rows else 0


def _holds_values(cells: Sequence[str], width: int) -> bool:
    numbers = sum(any(_number(cell, mark) is not None for mark in _NUMBERS) for cell in cells)
    return numbers > 0 and 2 * numbers >= width - 1 and 2 * len(cells) > width


def _counts_columns(cells: Sequence[str]) -> bool:
    """pandas calls columns without a name 0, 1, 2 and so on, beside an index and labels."""
    numbers = [cell for cell in cells if cell.isdecimal()]
    return len(numbers) > max(2, len(cells) - 3) and numbers == [*map(str, range(len(numbers)))]


def read_sheet(path: Path) -> Sheet:
    for separator in (*SEPARATORS, ","):  # Without any, the table has one column.
        if (width := _width(head := list(islice(_rows(path, separator), HEAD)))) > 1:
            break
    first = next((at for at, (_, cells) in enumerate(head) if _holds_values(cells, width)), None)
    if first is None:
        raise DataError("it holds no rows of numbers")
    first += len(head) > first + 1 and _counts_columns(head[first][1])
    width = _width(body := head[first:])
    filled = sorted({at for _, cells in body for at, cell in enumerate(cells[:width]) if cell})
    # Titles are narrower than a header, and units come below it.
    header = next((c for _, c in head[:first] if 2 * sum(map(bool, c)) > len(filled)), None)
    if header is None:
        names = {at: str(number) for number, at in enumerate(filled, 1)}
    else:
        names = {at: name.lstrip("# ") for at, name in enumerate(header) if name}
        # A first column without a name is the index that pandas and R write.
        names |= {at: str(at + 1) for at in filled[1:] if at not in names}
    return Sheet(path, separator, _decimal_mark(body), body[0][0], dict(sorted(names.items())))


def _decimal_mark(rows: Sequence[Row]) -> str:
    """The one with which more cells are numbers. Without any comma it is the point."""
    cells = [(line, cell) for line, own in rows for cell in own]
    if not (commas := [(n, c) for n, c in cells if "," in c and _holds_values([c], 1)]):
        return "."
    point, comma = (sum(_number(cell, mark) is not None for _, cell in cells) for mark in ".,")
    if point == comma:
        line, cell = commas[0]
        raise DataError(
            f"in line {line}, the comma of {quoted(cell)} may be a decimal one or may set "
            "thousands apart; save the numbers with decimal points and without such commas"
        )
    return "." if point > comma else ","
