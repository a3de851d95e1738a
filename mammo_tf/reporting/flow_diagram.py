"""The flow diagram of images and patients from the sheet to the test set, without file names or ids."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from mammo_tf.cohort.cases import Case, Cohort
from mammo_tf.cohort.splits import Split
from mammo_tf.errors import join_words
from mammo_tf.evaluation.subgroups import MIN_GROUP_PATIENTS

_MAX_UNCLASSED_FRACTION = 1 / 3


class CaseCount(NamedTuple):
    """An image count, and the count of distinct patients among those images."""

    images: int
    patients: int


class FlowNode(NamedTuple):
    """A node of the flow diagram."""

    title: str
    total: CaseCount
    classes: dict[str, CaseCount]
    multi_class_patients: int
    """Count of patients in more than one class, by which the class counts exceed the total."""


class FlowDiagram(NamedTuple):
    """The flow diagram: `used` is `start` minus `exclusions`, and `parts` partitions `used`."""

    start: CaseCount
    exclusions: dict[str, int]
    used: FlowNode
    parts: list[FlowNode]


class ScoreSummary(NamedTuple):
    """Summary of a group's scores for the most severe class."""

    name: str
    images: int
    quartiles: list[float]
    positive_rate: float

    @classmethod
    def from_scores(cls, name: str, scores: NDArray[Any], is_positive: NDArray[np.bool_]) -> Self:
        """Summarise `scores`. `is_positive` is true for images predicted as the most severe class."""
        quartiles = np.quantile(scores, [0.25, 0.5, 0.75]).tolist()
        return cls(name, len(scores), quartiles, float(is_positive.mean()))


def group_unclassed_cases(cohort: Cohort) -> dict[str, list[Case]]:
    """Group the distinct images without a class by label. Rare labels are pooled, to protect patients."""
    used, groups = {case.path for case in cohort.used}, defaultdict(list)
    for case in {c.path: c for c in cohort.cases if c.unclassed_label and c.path not in used}.values():
        groups[case.unclassed_label].append(case)
    printable: dict[str, list[Case]] = defaultdict(list)
    for value, cases in sorted(groups.items()):
        is_common = len(set(map(cohort.get_patient_key, cases))) >= MIN_GROUP_PATIENTS
        is_printable = is_common or value.startswith(("BI-RADS", "no label"))
        printable[value if is_printable else "another label"] += cases
    return dict(printable)


def has_selection_bias(cohort: Cohort) -> bool:
    """Return whether so many labels have no class that the used images do not represent a population."""
    count = sum(map(len, group_unclassed_cases(cohort).values()))
    return count > _MAX_UNCLASSED_FRACTION * (count + len(cohort.used))


def get_selection_warnings(cohort: Cohort) -> list[str]:
    """Return a warning if many images of `cohort` were excluded for their labels."""
    if not has_selection_bias(cohort):
        return []
    groups = group_unclassed_cases(cohort)
    count, values = sum(map(len, groups.values())), join_words(list(groups), "or")
    return [
        f"{count:,} images with {values} were left out, and {len(cohort.used):,} were used. These figures "
        "therefore do not hold for a screening population, which has such images too."
    ]


def build_flow_diagram(cohort: Cohort, splits: Sequence[Split]) -> FlowDiagram:
    """Build the flow diagram, which accounts for every row and file of `cohort`."""

    def count_cases(cases: Sequence[Case]) -> CaseCount:
        return CaseCount(len(cases), len({cohort.get_patient_key(case) for case in cases if case.patient_id}))

    def build_node(title: str, cases: Sequence[Case]) -> FlowNode:
        classes = {name: count_cases([c for c in cases if c.label == name]) for name in cohort.classes.names}
        label_counts = Counter(key for key, _ in {(cohort.get_patient_key(c), c.label) for c in cases})
        return FlowNode(title, count_cases(cases), classes, sum(count > 1 for count in label_counts.values()))

    values = {id(case): value for value, cases in group_unclassed_cases(cohort).items() for case in cases}

    def get_reason(case: Case) -> str:
        if id(case) in values:
            return f"images with {values[id(case)]}"
        if case.status == "merged" or case.unclassed_label:
            return "further rows of an image"
        return f"files or rows ({case.reason.partition(':')[0]})"

    used, test_rows = cohort.used, set(np.concatenate([split.test for split in splits]).tolist())
    parts = []
    if len(test_rows) < len(used):
        title = "Trained on" if len(splits) == 1 else "Trained on in every fold"
        parts.append(build_node(title, [case for row, case in enumerate(used) if row not in test_rows]))
        parts.append(build_node("Tested on", [used[row] for row in test_rows]))
    reasons = Counter(get_reason(case) for case in cohort.cases if case.status != "used").most_common()
    return FlowDiagram(count_cases(cohort.cases), dict(reasons), build_node("Used", used), parts)
