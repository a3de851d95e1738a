import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps

from mammo_tf import InputError, read_mammogram
from mammo_tf.cohort.builder import load_cohort
from mammo_tf.cohort.cases import Case, Cohort
from mammo_tf.cohort.inspection import check_pixels, describe_cohort
from mammo_tf.labels.classes import Classes
from mammo_tf.labels.cohort_settings import CohortSettings
from mammo_tf.phantoms.breast import make_phantom
from mammo_tf.reading.perceptual_hash import compute_perceptual_hash, find_near_duplicates
from mammo_tf.runs.lineage import TrainingPatients
from support import REAL_DATA, ROOT, needs_real_data, write_image, write_rows


def load_test_cohort(directory, values, splits, tag="PatientID", **options):
    rows = []
    for n, (value, split) in enumerate(zip(values, splits, strict=True)):
        write_image(directory / str(n), **{tag: value})
        label, split = ("benign", "malignant")[n % 2], {"+": "train", "?": "test", " ": ""}[split]
        rows.append({"image": n, "patient_id": f"E{n}", "label": label, "split": split})
    return load_cohort(directory, write_rows(directory / "labels.csv", rows), CohortSettings(**options))


@pytest.mark.parametrize("tag", ["PatientID", "StudyInstanceUID"])
def test_headers_join_ids_but_a_placeholder_does_not(tmp_path, tag):
    assert load_test_cohort(tmp_path, "112345", " " * 6, tag).build_labels().patients.tolist() == [
        0,
        0,
        1,
        2,
        3,
        4,
    ]
    assert len(set(load_test_cohort(tmp_path, "777777", " " * 6, tag).build_labels().patients)) == 6


def test_a_patient_with_two_ids_is_never_in_both_splits(tmp_path):
    cohort = load_test_cohort(tmp_path, "123415", "++++??")
    assert [case.image for case in cohort.used] == list("12345")
    assert "under another id" in describe_cohort(cohort, folds=2, test_share=0)["problems"][0]
    with pytest.raises(InputError, match="3 of 3 training images"):
        load_test_cohort(tmp_path, "123123", "+++???").validate()
    assert len(load_test_cohort(tmp_path, "123123", "+++???", independent_images=True).used) == 6


def test_near_duplicates_are_one_patient_and_are_known_to_a_later_evaluation(tmp_path):
    images = [Image.fromarray((make_phantom(n, rows=400).pixels >> 4).astype("u1")) for n in range(6)]
    copies = [
        images[0],
        images[1].resize((256, 256)),
        images[2].transpose(Image.FLIP_LEFT_RIGHT),
        images[3].point(lambda grey: 255 - grey),
        ImageOps.crop(images[4], (10, 45, 70, 20)),
        ImageOps.expand(images[4], (60, 0, 5, 90), 255),
    ]
    rows = []
    for n, image in enumerate([*images, *copies]):
        image.save(tmp_path / (name := f"{n}.{'png' if n < 6 else 'jpg'}"))
        rows.append({"image": name, "patient_id": f"w{n:02}", "label": ("benign", "malignant")[n % 2]})
    cohort = load_cohort(tmp_path, write_rows(tmp_path / "labels.csv", rows), CohortSettings())
    originals, new_cohort = (
        cohort.select_images({row["image"] for row in part}) for part in (rows[:5], rows[5:])
    )
    for subset in (originals, new_cohort, cohort):
        check_pixels(subset)
        if subset is new_cohort:
            TrainingPatients.from_cohort(originals, range(5)).write(tmp_path)
            assert TrainingPatients.read(tmp_path).exclude_from(new_cohort) == 5
    assert cohort.build_labels().patients.tolist() == [0, 1, 2, 3, 4, 5, 0, 1, 2, 3, 4, 4]


def test_hashes_of_an_earlier_release_still_match_and_merge_with_new_ones(tmp_path):
    """tests/cohort/trained_on_a0a7b6d.npy holds the hash that commit a0a7b6d gave phantom 0."""
    TrainingPatients().write(tmp_path)
    shutil.copy(ROOT / "tests/cohort/trained_on_a0a7b6d.npy", tmp_path / "trained_on.npy")
    hashes = [compute_perceptual_hash(make_phantom(seed, rows=400).pixels[:, ::-1]) for seed in range(3)]
    stored_patients = TrainingPatients.read(tmp_path)
    (stored_patients | TrainingPatients(perceptual_hashes=frozenset(hashes[1:2]))).write(tmp_path)
    for training_patients, expected_ids in (
        (stored_patients, ["1", "2"]),
        (TrainingPatients.read(tmp_path), ["2"]),
    ):
        cases = [
            Case(str(n), None, str(n), "a", perceptual_hash=image_hash) for n, image_hash in enumerate(hashes)
        ]
        training_patients.exclude_from(cohort := Cohort(cases, Classes(("a", "b"), ordered=True)))
        assert [case.patient_id for case in cohort.used] == expected_ids


def test_smooth_breasts_of_one_outline_are_not_copies():
    y, x = np.indices((256, 200)) / 256
    dome, random = (
        np.sqrt(np.clip(1 - (x / 0.6) ** 2 - ((y - 0.5) / 0.45) ** 2, 0, 1)),
        np.random.default_rng(0),
    )
    assert (
        find_near_duplicates(
            [compute_perceptual_hash(dome * random.normal(150, 5, x.shape)) for _ in range(30)]
        )
        == []
    )


@needs_real_data
def test_padded_copy_of_a_low_contrast_film_is_found():
    pixels = read_mammogram(REAL_DATA / "mias/images/mdb151.png").pixels
    assert find_near_duplicates(
        [compute_perceptual_hash(image) for image in (pixels, np.pad(pixels, (50, 300)))]
    ) == [(0, 1)]


@needs_real_data
def test_no_two_mias_films_are_copies():
    paths = (REAL_DATA / "mias/images").iterdir()
    assert (
        find_near_duplicates([compute_perceptual_hash(read_mammogram(path).pixels) for path in paths]) == []
    )


@pytest.mark.parametrize(
    ("heading", "prefix", "patients"), [("MRN", "", 3), ("study_uid", "1.2.", 3), ("exam_id", "", 6)]
)
def test_further_columns_join_ids(tmp_path, heading, prefix, patients):
    rows = [
        {
            "image": write_image(tmp_path / str(n)).name,
            "patient_id": n,
            "label": n % 2,
            heading: f"{prefix}{n // 2}",
        }
        for n in range(6)
    ]
    cohort = load_cohort(tmp_path, write_rows(tmp_path / "labels.csv", rows), CohortSettings())
    assert len(set(cohort.build_labels().patients)) == patients
