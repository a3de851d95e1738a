import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import mammo_tf
from exams import BIRTH_DATE, make_phantom_exam, save_images
from support import needs_program

MARKUP = "<img src=x onerror=alert(1)></template>&amp;"


@pytest.fixture(scope="module")
def scored(builtin, tmp_path_factory):
    directory = tmp_path_factory.mktemp("exams") / "Müßig Zoë"
    save_images(
        directory,
        [
            *make_phantom_exam("normal"),
            *make_phantom_exam("mass", ["LCC", "LMLO"]),
            *make_phantom_exam(MARKUP, ["RCC"], ["RCC", "LCC"]),
        ],
    )
    damaged = save_images(directory, make_phantom_exam("damaged", views=["RCC", "LCC"]))[1]
    damaged.write_bytes(damaged.read_bytes()[:-5000])
    return builtin.predict_exams(directory)


def test_the_worklist_is_private_has_no_patient_names_and_replaces_only_a_worklist(scored, tmp_path):
    for _ in range(2):
        mammo_tf.write_worklist(scored, page := tmp_path / "list.html")
    assert page.stat().st_mode & 0o777 == 0o600
    assert not [text for text in ("Müßig", "Zoë", BIRTH_DATE, ".dcm") if text in page.read_text()]
    page.write_text("<!doctype html>mine")
    with pytest.raises(mammo_tf.InputError, match="not written by mammo-tf"):
        mammo_tf.write_worklist(scored, page)


@needs_program("chromium")
def test_the_worklist_works_by_keyboard_in_an_offline_browser(scored, tmp_path):
    mammo_tf.write_worklist(scored, tmp_path / "list.html")
    scores = {
        group.patient_id: group.score for group in scored.get_group_predictions("patient") if not group.error
    }
    order = sorted(scores, key=scores.get, reverse=True)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(offline=True)
        error_events = []
        for event in ("pageerror", "console", "dialog", "requestfailed"):
            page.on(event, lambda payload: error_events.append(payload))
        page.goto((tmp_path / "list.html").as_uri())
        rows = [row.locator("td").all_inner_texts() for row in page.locator("tbody tr").all()]
        assert [row[0] for row in rows] == ["damaged", *order]
        assert (rows[0][3], rows[0][7][:8]) == ("not scored", "Left CC:")
        assert rows[1 + order.index("mass")][:7] == [
            "mass",
            "A-mass",
            "2024-02-29",
            "suspicious",
            "left",
            f"{scores['mass']:.3f}",
            "0.500",
        ]
        assert "right MLO view is missing" in rows[1 + order.index(MARKUP)][7]

        for key in [*["ArrowDown"] * (2 + order.index("mass")), "Enter"]:
            page.keyboard.press(key)
        views = page.locator("#viewer .view img").all()
        assert [view.get_attribute("alt").split(":")[0] for view in views] == [
            "Right CC",
            "Left CC",
            "Right MLO",
            "Left MLO",
        ]
        right, left = (view.bounding_box() for view in views[:2])
        assert right["x"] + right["width"] == pytest.approx(left["x"], abs=1)
        expect(views[0]).to_have_js_property("naturalHeight", 900)
        mark = page.locator("#viewer button.mark").first
        assert left["x"] <= mark.bounding_box()["x"] < left["x"] + left["width"]
        page.keyboard.press("m")
        expect(mark).to_be_hidden()
        for key in ("m", "Tab", "Enter"):
            page.keyboard.press(key)
        assert page.locator("#enlarged img").bounding_box()["width"] > 3 * mark.bounding_box()["width"]
        for key in ("Escape", "ArrowRight"):
            page.keyboard.press(key)
        next_patient_id = order[order.index("mass") + 1]
        expect(page.locator("#viewer h2")).to_contain_text(next_patient_id)
        page.keyboard.press("Escape")
        expect(page.locator("td button:focus")).to_have_text(next_patient_id)
        assert error_events == []
