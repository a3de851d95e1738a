"""Mapping of label values to classes, with inference of the class order and the positive class."""

import functools
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mammo_tf.errors import InputError, join_truncated, join_words
from mammo_tf.labels.sheet import to_column_key

_POSITIVE_WORDS = ("malignant", "abnormal", "cancer", "lesion", "positive")
_NEGATIVE_WORDS = re.compile(
    rf"normal|benign|negative|healthy|control|none|no|0|(no|non|not|off)[ _-]?({'|'.join(_POSITIVE_WORDS)})"
)
_HEALTHY_COLUMN = re.compile(
    r"b[eé]nig?n|gutartig|(?<!ab)normal|healthy|gesund|unauff|n[eé]gati|control|clear|free|"
    r"(^|is)no[nt]?(cancer|malig|lesion|finding|tumo|abnorm|recall|disease)"
)
_GRADE_COLUMN = re.compile(r"^(label|class|target|result)$|assess|categor|grade|score|acr")
_SCALE_COLUMN = re.compile(r"grade|density|acr|stage|severity|score")
_NEUTRAL_COLUMNS = ("label", "class", "target")
MAX_CLASS_COUNT = 20
_SEVERITY_ORDER = ("normal", "benign", "malignant")
_BIRADS = re.compile(r"(?:bi[\W_]?rads[\W_]*)?(?:([0-6])|(4) ?[abc])")
_EXCLUDED_BIRADS = {"0": "BI-RADS 0 (incomplete)", "6": "BI-RADS 6 (known cancer)"}
MISSING_VALUES = ("", "n/a", "#n/a", "na", "nan", "null", "-", "?")


@dataclass(frozen=True)
class Classes:
    """The names of a task's classes."""

    names: tuple[str, ...]
    ordered: bool
    """Whether `names` is sorted from least to most severe."""

    @property
    def positive(self) -> str | None:
        """The most severe class, or None if the classes have no order."""
        return self.names[-1] if self.ordered else None

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Classes":
        """Read the classes from the `content` of a model card or of metrics.json."""
        return cls(tuple(content["classes"]), ordered=content["positive_class"] is not None)


@functools.lru_cache(maxsize=4096)
def normalize_text(value: str) -> str:
    """Normalize the case, whitespace and number format of the cell text `value`."""
    text = " ".join(unicodedata.normalize("NFKC", value).casefold().split()).rstrip(".\0")
    return re.sub(r"^(\d+)[.,]0+$", r"\1", text)


def parse_birads(value: str) -> str | None:
    """Return the BI-RADS grade in `value` as one digit, or None."""
    match = _BIRADS.fullmatch(normalize_text(value))
    return (match[1] or match[2]) if match else None


class LabelMapper:
    """Maps the `values` of `column` to the classes in `class_values`, or else to one class per value.

    If `all_classes` is false, one class is enough, and a class may be empty if it has no values assigned or
    if every value is mapped.
    """

    def __init__(
        self,
        column: str,
        values: Iterable[str],
        class_values: Mapping[str, Sequence[str]],
        unlisted: str = "",
        *,
        all_classes: bool = True,
    ) -> None:
        distinct_values = {normalize_text(value) for value in values} - set(MISSING_VALUES)
        self._is_birads = _is_birads_column(column, distinct_values)
        self.problems: list[str] = []
        if class_values:
            self.classes = Classes(tuple(class_values), ordered=True)
            self._class_by_key = self._build_class_map(class_values)
        else:
            keys = {self._to_key(value) for value in {*distinct_values, unlisted} - {""}}
            names = sorted(keys - set(_EXCLUDED_BIRADS if self._is_birads else ()))
            self.classes = _infer_classes(column, names, is_birads=self._is_birads)
            self._class_by_key = {name: name for name in names}
        names = list(self.classes.names)
        self.unlisted = unlisted and (unlisted if unlisted in class_values else self.map_value(unlisted)[0])
        if self.unlisted is None:
            raise InputError(f"--unlisted is {unlisted!r}, but the classes are {', '.join(names)}.")
        used_classes = {self.unlisted, *(self.map_value(value)[0] for value in distinct_values)}
        self.descriptions = {name: self._describe_class(name, column, distinct_values) for name in names}
        empty_classes = [
            n for n in class_values if n not in used_classes and (all_classes or class_values[n])
        ]
        if empty_classes and (all_classes or None in used_classes):
            name, summary = empty_classes[0], join_truncated(sorted(distinct_values), 8)
            if len(distinct_values) > MAX_CLASS_COUNT:
                summary = f"{len(distinct_values)} other values"
            self.problems.append(
                f"No row is in class {name!r}, which takes {', '.join(class_values[name])}. "
                f"Column {column!r} has {summary}."
            )
        if not (names or all_classes):
            self.problems.append(f"Column {column!r} holds no label.")
        elif len(names) < 2:
            if all_classes:
                self.problems.append(f"Training needs two or more classes, not only {names}.")
        elif not self.classes.ordered and _requires_explicit_order(column, names):
            summary = join_truncated([*map(repr, names)], MAX_CLASS_COUNT)
            self.problems.append(
                f"Column {column!r} has the values {summary}, which do not say which is the positive class. "
                "Name the classes from least to most severe, as in --classes negative=VALUE "
                "positive=VALUE,VALUE. Values that you do not name are left out."
            )

    def _describe_class(self, name: str, column: str, distinct_values: set[str]) -> str:
        values = [value for value in distinct_values if self.map_value(value)[0] == name]
        keys = sorted({self._to_key(value, keep_letter=True) for value in values})
        parts = ["images without a row in the sheet"] * (name == self.unlisted)
        if keys and self._is_birads and all(map(parse_birads, keys)):
            grades = sorted({key if key in self._class_by_key else key[0] for key in keys})
            parts.insert(0, f"BI-RADS {join_words(grades)}")
        elif keys:
            parts.insert(0, f"{join_words([f'“{key}”' for key in keys], 'or')} in the column “{column}”")
        return ", and ".join(parts) or "no image here"

    def format_value(self, value: str) -> str:
        """Format `value` for the report, such as "BI-RADS 3"."""
        key = self._to_key(value)
        if key in MISSING_VALUES:
            return "no label"
        return f"BI-RADS {key}" if self._is_birads and parse_birads(key) else f"the label “{key}”"

    def get_max_class_index(self, value: str) -> int:
        """Return the index of the most severe class to which an image with `value` may belong.

        An unmapped value, such as BI-RADS 6, may be of any severity. An empty cell gives 0.
        """
        names, (name, _) = self.classes.names, self.map_value(value)
        if not self.classes.ordered or self._to_key(value) in MISSING_VALUES:
            return 0
        if name:
            return names.index(name)
        grade = parse_birads(value) if self._is_birads else None
        higher_indices = [
            names.index(name)
            for key, name in self._class_by_key.items()
            if grade and "0" < grade < (parse_birads(key) or "")
        ]
        return min(higher_indices, default=len(names) - 1)

    def map_value(self, value: str) -> tuple[str | None, str]:
        """Return the class of `value` and "", or None and the reason to exclude its row."""
        key, subgrade_key = self._to_key(value), self._to_key(value, keep_letter=True)
        if name := self._class_by_key.get(subgrade_key) or self._class_by_key.get(key):
            return name, ""
        if key in MISSING_VALUES:
            return None, "no label"
        if self._is_birads and key in _EXCLUDED_BIRADS:
            return None, _EXCLUDED_BIRADS[key]
        if self._is_birads and parse_birads(key):
            return None, f"BI-RADS {key} (in no class)"
        return None, f"a label that is in no class: {key}"

    def _to_key(self, value: str, *, keep_letter: bool = False) -> str:
        text = normalize_text(value)
        if not (self._is_birads and (grade := parse_birads(value))):
            return text
        return grade + text[-1] if keep_letter and text[-1].isalpha() else grade

    def _build_class_map(self, class_values: Mapping[str, Sequence[str]]) -> dict[str, str]:
        class_by_key: dict[str, str] = {}
        for name, values in class_values.items():
            for value in values:
                other = class_by_key.setdefault(self._to_key(value, keep_letter=True), name)
                if other != name:
                    raise InputError(f"The label {value!r} is in both class {other!r} and class {name!r}.")
        return class_by_key


def is_positive(name: str) -> bool | None:
    """Return whether the class `name` denotes a positive or a negative class, or None if it is ambiguous."""
    if normalize_text(name) in (*_POSITIVE_WORDS, "suspicious"):
        return True
    return False if _NEGATIVE_WORDS.fullmatch(normalize_text(name)) and not name.isdigit() else None


def _is_birads_column(column: str, values: set[str]) -> bool:
    birads_values = {value for value in values if parse_birads(value)}
    if "birads" in to_column_key(column) or any(not value.isdigit() for value in birads_values):
        return True
    # Bare numbers up to 4 may be class indices, where 0 must not be excluded as BI-RADS 0.
    has_high_grade = birads_values == values and not values.isdisjoint({"5", "6"})
    return has_high_grade and bool(_GRADE_COLUMN.search(to_column_key(column)))


def _infer_classes(column: str, names: list[str], *, is_birads: bool) -> Classes:
    """Create a class for each of `names`, ordered only if `names` and `column` make the order unambiguous."""
    if len(names) > MAX_CLASS_COUNT:
        raise InputError(
            f"Column {column!r} has {len(names)} different values; the limit is {MAX_CLASS_COUNT} classes. "
            "Name another with --label-column, or group the values with --classes."
        )
    if len(names) < 2:
        return Classes(tuple(names), ordered=False)
    if set(names) <= set(_SEVERITY_ORDER) and (len(names) != 2 or "malignant" in names):
        return Classes(tuple(sorted(names, key=_SEVERITY_ORDER.index)), ordered=True)
    if is_birads and all(map(parse_birads, names)):
        return Classes(tuple(names), ordered=True)
    if names == ["0", "1"]:
        return Classes(tuple(names), ordered=not _HEALTHY_COLUMN.search(to_column_key(column)))
    if len(names) == 2:
        for negative, positive in (names, names[::-1]):
            if positive in _POSITIVE_WORDS and _NEGATIVE_WORDS.fullmatch(negative):
                return Classes((negative, positive), ordered=True)
    if _is_consecutive(names):
        is_scale = bool(_SCALE_COLUMN.search(to_column_key(column)))
        return Classes(tuple(sorted(names, key=int)), ordered=is_scale)
    return Classes(tuple(names), ordered=False)


def _is_consecutive(names: Sequence[str]) -> bool:
    numbers = [int(name) for name in names if name.isdecimal()]
    return len(numbers) == len(names) and max(numbers) - min(numbers) == len(numbers) - 1


def _requires_explicit_order(column: str, names: Sequence[str]) -> bool:
    """Return whether the unordered `names` are an error: exactly two values, or numeric codes such as 9."""
    has_codes = any(re.fullmatch(r"-?\d+", name) for name in names)
    are_class_indices = _is_consecutive(names) and to_column_key(column) in _NEUTRAL_COLUMNS
    return len(names) == 2 or (has_codes and not are_class_indices)
