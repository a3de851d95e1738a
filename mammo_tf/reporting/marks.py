"""Layout of the outlines and labels of findings, so that none of them covers a lesion."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

Box = tuple[float, float, float, float]
Size = tuple[int, int]
"""Width and height."""

COLOURS = {"mass": (120, 255, 120), "calcification": (70, 200, 255)}  # both contrast with a heat map
_MARGIN = 0.15  # fraction of a lesion's longer side, so that its margin and spicules stay visible
_LINES_PER_IMAGE, _MIN_LINE_HEIGHT = 42, 10
_LETTER_WIDTH = 0.48  # fraction of the line height


class Mark(NamedTuple):
    """A finding to be drawn."""

    kind: str
    box: Sequence[float]
    score: float

    @property
    def label(self) -> str:
        """The display text: kind and score."""
        return f"{self.kind} {self.score:.2f}"


class Outline(NamedTuple):
    """A rectangle around one finding, or around several that overlap, with a line of text for each."""

    box: Box
    kind: str
    labels: tuple[str, ...]
    label_box: Box


def get_line_height(size: Size) -> float:
    """Return the height of a text line in an image of `size`."""
    return max(max(size) / _LINES_PER_IMAGE, _MIN_LINE_HEIGHT)


def lay_out_marks(marks: Iterable[Mark], size: Size) -> list[Outline]:
    """Return non-overlapping outlines with adjacent labels for `marks`, sorted by descending score."""
    groups: list[tuple[Box, list[Mark]]] = []
    for mark in marks:
        box, members = _add_margin(mark.box, size), [mark]
        while overlapping := [group for group in groups if _compute_overlap(group[0], box)]:
            groups = [group for group in groups if group not in overlapping]
            x0, y0, x1, y1 = zip(box, *(other_box for other_box, _ in overlapping), strict=True)
            box = (min(x0), min(y0), max(x1), max(y1))
            members += [member for _, group_marks in overlapping for member in group_marks]
        groups.append((box, sorted(members, key=lambda member: -member.score)))
    occupied, outlines = [box for box, _ in groups], []
    for box, members in sorted(groups, key=lambda group: -group[1][0].score):
        labels = tuple(member.label for member in members)
        candidates = _get_label_candidates(box, labels, size)
        overlaps = [sum(_compute_overlap(candidate, other) for other in occupied) for candidate in candidates]
        occupied.append(candidates[overlaps.index(min(overlaps))])
        outlines.append(Outline(box, members[0].kind, labels, occupied[-1]))
    return outlines


def _add_margin(box: Sequence[float], size: Size) -> Box:
    x0, y0, x1, y1 = box
    margin = _MARGIN * max(x1 - x0, y1 - y0) + get_line_height(size) / 4
    return max(x0 - margin, 0), max(y0 - margin, 0), min(x1 + margin, size[0]), min(y1 + margin, size[1])


def _compute_overlap(a: Box, b: Box) -> float:
    return max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)


def _get_label_candidates(box: Box, labels: Sequence[str], size: Size) -> list[Box]:
    """Return label boxes above, below and beside `box`, each clamped to the image."""
    line_height = get_line_height(size)
    width = min(_LETTER_WIDTH * line_height * max(map(len, labels)), size[0])
    height = min(line_height * len(labels), size[1])
    x0, y0, x1, y1 = box
    corners = [(x, y) for y in (y0 - height - 1, y1 + 1) for x in (x0, x1 - width)]
    gap = line_height / 4
    corners += [(x, y) for x in (x1 + gap, x0 - width - gap) for y in (y0, y1 - height)]
    clamped = [(min(max(x, 0), size[0] - width), min(max(y, 0), size[1] - height)) for x, y in corners]
    return [(x, y, x + width, y + height) for x, y in clamped]
