"""Measure the wall time and peak memory of each command, including start-up, at several input sizes.

Usage: python benchmarks/commands.py DATA OUT
"""

import itertools
import os
import sys
from pathlib import Path

from processes import measure_command, run_server

from mammo_tf.files import read_csv, write_csv

FILE_COUNTS = (1, 200, 2000)


def format_cost(*arguments):
    return "{:.3g} s, {:.1f} GB".format(*measure_command(*arguments))


def link_images(images, count, output_directory):
    """Create a directory of `count` symlinks to `images`. The timed commands cache nothing between files."""
    directory = output_directory / f"{images.parent.name}-{count}"
    if not directory.exists():
        directory.mkdir()
        for index, image in zip(range(count), itertools.cycle(sorted(images.iterdir()))):
            (directory / f"{index}{image.suffix}").symlink_to(image.resolve())
    return directory


def main():
    data, output_directory = map(Path, sys.argv[1:])
    dataset_directory, model = data / "cbis-mass-800", output_directory / "all-model"
    output_directory.mkdir(parents=True)
    rows = read_csv(dataset_directory / "labels.csv")
    patients = sorted({row["patient_id"] for row in rows})[::10]
    write_csv(
        output_directory / "tenth.csv",
        list(rows[0]),
        [[*row.values()] for row in rows if row["patient_id"] in patients],
    )
    print("--help", format_cost("--help"), sep=" | ")
    for name, sheet in {
        "tenth": output_directory / "tenth.csv",
        "all": dataset_directory / "labels.csv",
    }.items():
        os.environ["MAMMO_TF_CACHE"] = str(output_directory / f"{name}-cache")
        cohort = [dataset_directory, "--labels", sheet]
        train = [
            "train",
            *cohort,
            "--out",
            output_directory / name,
            "--export",
            output_directory / f"{name}-model",
        ]
        for title, arguments in {
            "inspect": ["inspect", *cohort],
            "train": train,
            "train again": train,
        }.items():
            print(title, f"{len(read_csv(sheet))} images", format_cost(*arguments), sep=" | ", flush=True)

    def report_scaling(command, source, *options):
        directories = (
            link_images(data / source / "images", count, output_directory) for count in FILE_COUNTS
        )
        costs = [format_cost(command, directory, *options) for directory in directories]
        print(" ".join([command, *options[:1]]), source, *costs, sep=" | ", flush=True)

    report_scaling("preview", "cbis-mass-800", "--out", output_directory / "previews")
    report_scaling("locate", "mias")
    report_scaling("features", "cbis-mass-crops")
    report_scaling("predict", "cbis-mass-800", "--model", model)
    with run_server(model) as (_, address):
        report_scaling("predict", "cbis-mass-800", "--server", address)


if __name__ == "__main__":
    main()
