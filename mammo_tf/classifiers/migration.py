"""Migration of saved classifiers from format 1."""

from collections.abc import Sequence
from typing import Any

Fields = dict[str, Any]
_SOURCES = ("lesion_peak", "backbone_score", "backbone_malignancy", "head_classes", "regression")


def migrate_fields(fields: Fields, stored_format: int) -> Fields:
    """Return the `fields` of a classifier of `stored_format` in the current format."""
    if stored_format > 1:
        return fields
    fields = _rename_keys(fields, when_not_found="fallback_probabilities")
    if "feature_sets" in fields:
        svm = _rename_keys(fields["svm"], vectors="support_vectors", offsets="intercepts")
        svm["dual_coefficients"] = svm.pop("weights")
        feature_sets = _rename_keys(fields["feature_sets"], kept_share="keep_fraction")
        return _rename_keys(fields, served="feature_set") | {"svm": svm, "feature_sets": feature_sets}
    if scores := fields.pop("base_scores", None):
        scores["lesion_scale"] = _rename_keys(scores.pop("scale"), spread="std")
        fields["source_model"] = _rename_keys(scores, severity="class_weights")
        has_all_sources = len(fields["stacker"]["kernel"]) == len(_SOURCES) * len(scores["severity"])
        names = [name for name in _SOURCES if has_all_sources or not name.startswith("backbone")]
        fields["stacker"] = _name_sources(fields["stacker"], names)
        if stacker := fields.pop("second_stacker"):
            fields["final_stacker"] = _name_sources(stacker, ("ensemble", "fine_tuned"))
        return _rename_keys(fields, second_network="fine_tuned_network")
    return fields


def _rename_keys(fields: Fields, **new_names: str) -> Fields:
    return {new_names.get(name, name): value for name, value in fields.items()}


def _name_sources(stacker: Fields, names: Sequence[str]) -> Fields:
    """Convert a kernel that stacks, for each source, its weight times the centring matrix."""
    first_rows = stacker["kernel"][:: len(stacker["bias"])]
    weights = (first_rows[:, 0] - first_rows[:, 1]).tolist()
    return {"weights": dict(zip(names, weights, strict=True)), "biases": stacker["bias"]}
