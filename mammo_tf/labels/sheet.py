"""Parsing of CSV files and workbooks into rows of text."""

import csv
import datetime
import functools
import io
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import charset_normalizer
from python_calamine import CalamineError, CalamineWorkbook

from mammo_tf.errors import ImageError, InputError, join_truncated
from mammo_tf.reading.workers import get_reader_pool

MAX_SHEET_BYTES = 200 * 2**20
_MAX_WIDE_SHEET_BYTES = 2**30
MAX_ROWS = 2_000_000
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
SHEET_SUFFIXES = (".csv", ".tsv", *WORKBOOK_SUFFIXES)
_SEPARATORS = ",;\t|"
_MAX_HEADER_LINE = 30
_LABEL_HEADER_ADVICE = (
    "a column such as image, patient_id or label. "
    "Add one, or name its columns with --column and --label-column"
)

Lines = Iterable[tuple[int, list[str]]]


@functools.lru_cache(maxsize=1024)
def to_column_key(name: str) -> str:
    """Remove case and punctuation from `name`, so that `Patient ID` and `patient_id` are one column."""
    return re.sub(r"[\W_]+", "", name.casefold())


@dataclass(frozen=True, slots=True)
class Row:
    """One row of a sheet, with its `location` for error messages."""

    location: str
    cells: dict[str, str]

    def __getitem__(self, column: str) -> str:
        return self.cells.get(to_column_key(column), "")

    def create_error(self, column: str, rule: str) -> InputError:
        """Create an error that names this row, the value in `column` and the violated `rule`."""
        return InputError(f"{self.location}: {column} is {self[column]!r}, but {rule}.")

    def get_number(self, column: str) -> float:
        """Parse the cell in `column` as a number, accepting a decimal comma."""
        try:
            return float(self[column].replace(",", ".").removesuffix("mm"))
        except ValueError:
            raise self.create_error(column, "it must be a number") from None


@dataclass(frozen=True)
class Sheet:
    """The header and rows of a spreadsheet, as text."""

    name: str
    columns: list[str]
    rows: list[Row]

    def has_column(self, column: str) -> bool:
        """Return whether `column` exists, ignoring case and punctuation."""
        return to_column_key(column) in map(to_column_key, self.columns)

    def create_column_error(self, description: str, advice: str = "") -> InputError:
        """Create an error for the missing column `description` that lists the existing columns."""
        columns = join_truncated(self.columns, 20)
        return InputError(f"{self.name} has no column {description}. Its columns are {columns}.{advice}")

    def require_columns(self, columns: Iterable[str]) -> None:
        """Raise an InputError if any of `columns` is missing."""
        if missing := [repr(column) for column in columns if not self.has_column(column)]:
            raise self.create_column_error(" or ".join(missing))


def check_file_size(path: Path, description: str, max_bytes: int = MAX_SHEET_BYTES) -> None:
    """Raise an InputError if `path` exceeds `max_bytes`, the limit for files of `description`."""
    if path.stat().st_size > max_bytes:
        raise InputError(f"{path} is larger than {max_bytes // 2**20} MiB, the limit for {description}.")


def read_sheet(
    path: Path,
    known_columns: Collection[str],
    header_advice: str = _LABEL_HEADER_ADVICE,
    *,
    only_known: bool = False,
) -> Sheet:
    """Read the CSV file or workbook at `path`.

    The header is the line with most `known_columns`, over all worksheets and separators. With
    `only_known`, other columns are ignored and the file size limit is higher.
    """
    known_keys = set(map(to_column_key, known_columns))
    max_bytes = _MAX_WIDE_SHEET_BYTES if only_known else MAX_SHEET_BYTES
    candidates = [
        (len(known_keys & set(map(to_column_key, cells))), len(cells), name, line_number, cells, lines)
        for name, head, lines in _iterate_tables(path, max_bytes)
        for line_number, cells in head
        if any(cells)
    ]
    if not candidates:
        raise InputError(f"{path} is empty.")
    score, _, name, header_line, header, lines = max(candidates, key=lambda candidate: candidate[:2])
    if not score or (score == 1 and any(re.search(r"\d{4}", cell) for cell in header)):
        # The first line may hold patient data, so the message does not quote it.
        raise InputError(f"{path} has no header that names {header_advice}.")
    if ties := {candidate[2] for candidate in candidates if candidate[0] == score} - {name}:
        raise InputError(f"Both {name} and {min(ties)} look like the labels. Save the right one by itself.")
    keys = [to_column_key(column) for column in header]
    if only_known:
        keys = [key if key in known_keys else "" for key in keys]
    if duplicates := [text for text, key in zip(header, keys, strict=True) if key and keys.count(key) > 1]:
        raise InputError(f"{name} has several columns named {duplicates[0]!r}. Keep one.")
    rows, short_name = [], path.name + name.removeprefix(str(path))
    for line_number, cells in lines:
        if line_number > header_line and any(cells) and cells != header:
            location = f"{short_name}, line {line_number}"
            if any(cells[len(keys) :]):
                raise InputError(
                    f"{location} has more cells than the header. Quote cells that hold the separator."
                )
            rows.append(Row(location, dict(zip(keys, cells, strict=False))))
    if not rows:
        raise InputError(f"{name} has no rows below its header.")
    return Sheet(name, [column for column in header if column], rows)


def _iterate_tables(path: Path, max_bytes: int) -> Iterator[tuple[str, Lines, Lines]]:
    """Yield the name, the first lines and all lines of each worksheet, or for each CSV separator."""
    if not path.is_file():
        raise InputError(f"There is no sheet at {path}.")
    check_file_size(path, "a sheet", max_bytes)
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        readers = get_reader_pool()  # a small file can decompress to any size
        worksheets = readers.call(_read_worksheets, path.absolute())
        if isinstance(worksheets, ImageError):
            raise InputError(f"{path} cannot be read as a workbook. Save it again, or as CSV.")
        for title, table in worksheets.items():
            name = f"{path} ({title})" if len(worksheets) > 1 else str(path)
            yield name, enumerate(table[:_MAX_HEADER_LINE], start=1), enumerate(table, start=1)
        return
    match = charset_normalizer.from_path(path, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if match is None:
        raise InputError(f"{path} is not a text sheet. Save it as CSV in UTF-8.")
    text = re.sub(r'" +(?=[,;\t|\r\n])', '"', str(match))  # the strict reader rejects these spaces
    if max(text.count("\n"), text.count("\r")) > MAX_ROWS:
        raise InputError(f"{path} has more than {MAX_ROWS:,} lines, the limit for a sheet.")
    for separator in _SEPARATORS:
        head = itertools.islice(_parse_csv_lines(path, text[:100_000], separator), _MAX_HEADER_LINE)
        yield str(path), head, _parse_csv_lines(path, text, separator, strict=True)


def _parse_csv_lines(path: Path, text: str, separator: str, *, strict: bool = False) -> Lines:
    """Yield the numbered lines of CSV `text`. Unless `strict`, an unclosed quote consumes all later rows."""
    stream = io.StringIO(text, newline=None)
    lines = csv.reader(stream, delimiter=separator, skipinitialspace=True, strict=strict)
    try:
        for line in lines:
            yield lines.line_num, [_to_text(cell) for cell in line]
    except csv.Error as error:
        location = f"{path}, line {lines.line_num}"
        raise InputError(f"{location} is not valid CSV: {error}. Check its quotes.") from error


def _read_worksheets(path: Path) -> dict[str, list[list[str]]]:
    try:
        workbook = CalamineWorkbook.from_path(path)
        sheets = map(workbook.get_sheet_by_name, workbook.sheet_names)
        tables = {sheet.name: sheet.to_python(skip_empty_area=False) for sheet in sheets}
    except (CalamineError, OSError, MemoryError) as error:
        raise ImageError(str(error)) from error
    return {name: [[_to_text(cell) for cell in line] for line in table] for name, table in tables.items()}


def _to_text(cell: object) -> str:
    if isinstance(cell, float) and cell.is_integer():
        return str(int(Decimal(repr(cell))))  # int(cell) would add spurious digits above 2**53
    if isinstance(cell, datetime.date):
        return f"{cell:%Y-%m-%d}"
    return " ".join(str(cell).split())
