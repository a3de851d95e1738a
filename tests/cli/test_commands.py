import csv
import json
import re
import socket
import subprocess
import sys

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy import ndimage

from mammo_tf import read_mammogram
from mammo_tf.cli import main
from mammo_tf.phantoms.breast import make_phantom
from support import QUICK_SETTINGS, draw_paper_form, run_command, run_python, write_image


def test_help_and_bad_sheets_need_no_tensorflow(tmp_path):
    for arguments in (["--help"], ["train", tmp_path], ["inspect", tmp_path]):
        imported = run_python("-X", "importtime", "-m", "mammo_tf", *arguments).stderr
        assert "mammo_tf.cli" in imported
        assert "tensorflow" not in imported


def test_train_prints_its_result_and_the_next_command(phantoms, tmp_path):
    settings = [f"--set={key}={value}" for key, value in QUICK_SETTINGS.items()]
    classes = ["--classes", "well=normal", "ill=abnormal"]
    result = run_python("-m", "mammo_tf.train", phantoms, "--folds", 2, *classes, *settings, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert re.search(r"positive class ill.*AUC +\d\.\d+ \(", result.stdout, re.DOTALL)
    assert f"mammo-tf predict FILE --model saved_models/{phantoms.name}-whole-image/1" in result.stderr
    assert not re.search("WARNING|oneDNN|cuda", result.stderr)


@pytest.mark.slow
def test_predict_works_with_serve_and_a_bad_file_fails_only_its_row(run, png, tmp_path):
    arguments = [sys.executable, "-m", "mammo_tf", "serve", run.model.parent, "--port", "0", "--name", "mine"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = re.search(r"127\.0\.0\.1:\d+", server.stderr.readline())[0]
            result = run_command("predict", tmp_path / "absent", png, "--server", address)
        finally:
            server.terminate()
    assert (server.returncode, result.returncode) == (0, 1)
    header, error_row, scored_row = csv.reader(result.stdout.splitlines())
    assert header == ["image", "prediction", "p_normal", "p_abnormal", "error", "warning"]
    assert error_row[1:] == ["", "", "", "no such file", ""]
    assert float(scored_row[2]) + float(scored_row[3]) == pytest.approx(1)
    assert result.stderr.splitlines() == [
        f"Error: {tmp_path / 'absent'}: no such file",
        f"The answers are from version 1 of mine at {address}.",
    ]


def test_predict_has_its_columns_when_every_file_fails(server, capsys):
    assert main(["predict", "absent", "--server", server.address]) == 1
    assert capsys.readouterr().out.splitlines()[0] == "image,prediction,p_normal,p_abnormal,error,warning"


def test_preview_keeps_size_side_and_grey_levels(phantoms, tmp_path):
    source = phantoms / "images/phantom000_R.dcm"
    assert main(["preview", str(source), "--out", str(tmp_path)]) == 0
    original, preview = read_mammogram(source).pixels, imagecodecs.imread(tmp_path / "phantom000_R.png")
    assert preview.dtype == np.uint16
    np.testing.assert_array_equal(preview[60:200, -50:], original[60:200, -50:])
    assert original[:40, :60].max() > 60000
    assert preview[:40, :60].max() == 0


def test_locate_ranks_boxes_and_reports_when_there_are_none(clusters, capsys):
    assert main(["locate", str(clusters / "0.png"), str(clusters / "9.png"), "--pixel-spacing", "0.2"]) == 0
    output, errors = capsys.readouterr()
    header, top_row, *_ = csv.reader(output.splitlines())
    assert (header, top_row[:2]) == (
        ["image", "rank", "x0", "y0", "x1", "y1", "score"],
        [str(clusters / "0.png"), "1"],
    )
    assert "9.png" not in output
    assert "9.png: no cluster found" in errors


def test_features_prints_a_row_for_each_crop(clusters, capsys):
    assert main(["features", str(clusters / "0.png"), "absent", str(clusters / "1.png")]) == 1
    output, errors = capsys.readouterr()
    rows = list(csv.reader(output.splitlines()))
    assert [(row[0], len(row)) for row in rows] == [
        ("image", 553),
        *((str(clusters / f"{n}.png"), 553) for n in (0, 1)),
    ]
    assert "was estimated" in errors


def test_inspect_prints_the_cohort(phantoms, capsys):
    assert main(["inspect", str(phantoms), "--json", "--pixels"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [report[key] for key in ("images", "patients", "classes", "problems")] == [
        40,
        20,
        {"normal": 30, "abnormal": 10},
        [],
    ]


@pytest.mark.parametrize(
    "header", ["image,x0,y0,x1,y1", "File Name,X1,Y1,X2,Y2", "path,x_min,y_min,x_max,y_max"]
)
def test_inspect_reads_boxes_under_their_usual_names(phantoms, tmp_path, capsys, header):
    sheet, arguments = tmp_path / "boxes.csv", ["inspect", str(phantoms), "--json", "--lesions"]
    sheet.write_text(f"{header}\nphantom000_L.dcm,5,60,20,70\nphantom001_L.dcm,,NA,,\n")
    assert main([*arguments, str(sheet)]) == 0
    assert json.loads(capsys.readouterr().out)["with_boxes"] == 1
    sheet.write_text(f"{header}\nphantom000_L.dcm,5000,60,5020,70\nmistyped.dcm,5,60,20,70\n")
    assert main([*arguments, str(sheet)]) == 1
    output, errors = capsys.readouterr()
    assert ("lies outside the image" in output, "1 boxes name no file" in errors) == (True, True)
    sheet.write_text(f"{header}\nphantom000_L.dcm,5,60,20,10\n")
    assert main([*arguments, str(sheet)]) == 2
    assert "line 2: the box is (5.0, 60.0, 20.0, 10.0)" in capsys.readouterr().err


def test_bad_input_gets_one_message(phantoms, png, server, run, capsys, monkeypatch):
    monkeypatch.setattr("mammo_tf.serving.server._load_version", lambda _: server.model)
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        for arguments, status, message in [
            (["train", phantoms, "--label-column", "birads"], 2, "no column 'birads'"),
            (["train", phantoms, "--folds", 11], 2, "Too few patients in class 'abnormal'"),
            (["train", phantoms, "--set", "colour=blue"], 2, "no setting 'colour'"),
            (["train", phantoms, "--classes", "a=normal", "b=abnormall"], 2, "has abnormal, normal"),
            (["train", phantoms, "--set", "view.size=512x320"], 2, "as in [512,320]"),
            (["predict", png, "--server", server.address, "--heatmaps", png], 2, "need a directory"),
            (["rollback", run.model], 2, "not a directory of numbered versions"),
            (["train", phantoms, "--pipeline", "best"], 2, "neither a file nor"),
            (["predict", png, "--model", phantoms], 2, "holds no exported model"),
            (
                ["predict", png, "--server", f"127.0.0.1:{closed_socket.getsockname()[1]}"],
                1,
                "No server responds",
            ),
            (["predict", png, "--server", server.address, "--name", "absent"], 2, "no model named 'absent'"),
            (["serve", run.model, "--port", server.address.split(":")[1]], 2, "is in use"),
        ]:
            assert main(list(map(str, arguments))) == status
            output, errors = capsys.readouterr()
            assert (output, len(errors.strip().splitlines())) == ("", 1)
            assert message in errors


@pytest.mark.parametrize("name", ["predict", "preview", "locate"])
def test_every_command_corrects_an_inverted_image_and_rejects_a_form(server, png, tmp_path, capsys, name):
    upright = imagecodecs.imread(png)
    for stem, pixels in {"a": upright - upright.min(), "b": 255 - upright, "form": draw_paper_form()}.items():
        (tmp_path / f"{stem}.png").write_bytes(imagecodecs.png_encode(pixels.astype(np.uint8)))
    output_directory = tmp_path / "out"
    options = {
        "predict": ["--server", server.address],
        "preview": ["--out", str(output_directory)],
        "locate": [],
    }[name]
    assert main([name, str(tmp_path), *options]) == 1
    output, errors = capsys.readouterr()
    assert "form.png: the image looks like a form" in errors
    if name == "preview":
        outputs = [(output_directory / f"{stem}.png").read_bytes() for stem in "ab"]
    else:
        outputs = [re.findall(rf"/{stem}\.png,(.*)", output) for stem in "ab"]
    assert outputs[0] == outputs[1] != []


def test_overlays_are_blank_outside_the_breast(server, tmp_path, monkeypatch):
    for function_name in ("_draw_legend", "draw_outlines"):
        monkeypatch.setattr(f"mammo_tf.reporting.overlay.{function_name}", lambda *_: None)
    phantom = make_phantom(5, rows=600)
    canvas = Image.new("1", phantom.pixels.shape[::-1])
    ImageDraw.Draw(canvas).text((300, 570), "MADEUP JANE", 1, font_size=14)
    path = write_image(tmp_path / "a.dcm", np.where(canvas, np.uint16(4095), phantom.pixels))
    assert main(["predict", str(path), "--server", server.address, "--heatmaps", str(tmp_path)]) == 0
    overlay = np.asarray(Image.open(tmp_path / "a.png"))
    assert not overlay[~ndimage.binary_dilation(phantom.breast, iterations=20)].any()
    assert np.median(overlay[phantom.breast, 2]) > 40


def test_no_command_draws_an_image_with_declared_text(server, tmp_path, capsys):
    path = write_image(tmp_path / "a.dcm", make_phantom(5, rows=600).pixels, BurnedInAnnotation="YES")
    pictures, heatmaps, worklist = (str(tmp_path / name) for name in ("pictures", "heatmaps", "list.html"))
    outputs = ["--pictures", pictures, "--heatmaps", heatmaps, "--worklist", worklist]
    for arguments, status in (
        (["predict", "--server", server.address, *outputs], 0),
        (["locate", "--pictures", pictures], 0),
        (["preview", "--out", pictures], 1),
    ):
        assert main([*arguments, str(path)]) == status
        assert "declares burned-in text" in " ".join("".join(capsys.readouterr()).split())
    page = (tmp_path / "list.html").read_text()
    assert (list(tmp_path.rglob("*.png")), "image/webp" in page, "burned-in" in page) == ([], False, True)
