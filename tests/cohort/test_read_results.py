import copy

import pytest

from mammo_tf import InputError
from mammo_tf.cohort.cases import Case, Cohort
from mammo_tf.config.settings import Preprocessing
from mammo_tf.data.cache import Cache
from mammo_tf.data.preprocessing import Preprocessor
from mammo_tf.labels.classes import Classes
from mammo_tf.phantoms.breast import make_phantom
from mammo_tf.reading.reader import read_mammogram
from mammo_tf.workflows.configuration import load_settings
from support import write_image


def test_reading_changes_no_case_until_the_cohort_applies_its_results(tmp_path):
    pixels = make_phantom(0, rows=256).pixels
    paths = [write_image(tmp_path / "blank", 0 * pixels), write_image(tmp_path / "inverted", 4095 - pixels)]
    cases = [Case(path.name, path, path.name, "a", boxes=((900, 900, 950, 950),)) for path in paths]
    cohort, original_cases = Cohort(cases, Classes(("a", "b"), ordered=True)), copy.deepcopy(cases)
    settings, digests = load_settings("calcification", {}), {path: path.name for path in paths}
    preprocessor = Preprocessor(settings, Preprocessing(settings.view), Cache(tmp_path / "cache"), digests)
    results = preprocessor.read_cases(cases)
    assert cases == original_cases
    cohort.apply_read_results(results)
    assert [(case.status, case.reason, case.inverted, case.identity) for case in cases] == [
        ("unreadable", "the image is blank", False, ""),
        ("used", "", True, read_mammogram(paths[1]).compute_digest()),
    ]
    with pytest.raises(InputError, match=r"^inverted: the middle of its box"):
        preprocessor.build_dataset(cohort)
    cases[1].boxes = ((10, 120, 30, 140),)
    assert preprocessor.build_dataset(cohort).training_rows.tolist() == [1]
