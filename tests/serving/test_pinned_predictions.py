"""Regression values of the built-in model. Update them only when its output is meant to change."""

import pytest

from mammo_tf.phantoms.breast import make_phantom


@pytest.mark.parametrize(
    ("options", "expected_findings"),
    [
        ({"seed": 1}, [("mass", (310, 731, 434, 853), 0.219806), ("mass", (171, 849, 274, 944), 0.217999)]),
        (
            {"seed": 2, "mass": True},
            [("mass", (212, 593, 313, 692), 0.999991), ("mass", (264, 846, 334, 929), 0.001573)],
        ),
        (
            {"seed": 3, "mass": True, "laterality": "R"},
            [("mass", (637, 509, 759, 624), 0.999988), ("mass", (430, 596, 498, 668), 0.009685)],
        ),
        (
            {"seed": 4, "cluster": True, "laterality": "R"},
            [("calcification", (592, 582, 691, 678), 0.976914)],
        ),
    ],
)
def test_scores_and_findings_of_phantoms_are_unchanged(builtin, options, expected_findings):
    (prediction,) = builtin.predict([make_phantom(rows=1200, **options).pixels])
    assert prediction.probabilities["suspicious"] == pytest.approx(expected_findings[0][2], abs=1e-4)
    findings = prediction.findings[: len(expected_findings)]
    for finding, (kind, box, score) in zip(findings, expected_findings, strict=True):
        assert finding.kind == kind
        assert finding.box == pytest.approx(box, abs=1)
        assert finding.score == pytest.approx(score, abs=1e-4)
