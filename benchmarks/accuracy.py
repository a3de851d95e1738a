"""The accuracy table of the whole-image pipelines and the built-in model, with runs on shuffled labels.

Usage: python benchmarks/accuracy.py DATA OUT [--paper-epochs N] [--only NAME ...]
Finished runs in OUT are not repeated. Timings are valid only with an empty cache.
"""

import argparse
import json
from pathlib import Path

from processes import measure_command
from shuffled import write_shuffled_sheet

from mammo_tf.evaluation.levels import LEVELS
from mammo_tf.reporting.result_summary import format_interval

SHUFFLE_COUNT = 3


def run_job(run_directory, command, *arguments):
    """Run `command` unless already complete, and return its metrics, wall time and peak memory."""
    if not (run_directory / "cost.json").exists():
        model_flags = (
            ["--export", f"{run_directory}-model", "--force"]
            if command == "train"
            else ["--model", "builtin"]
        )
        seconds, gigabytes = measure_command(command, *arguments, "--out", run_directory, *model_flags)
        (run_directory / "cost.json").write_text(
            json.dumps({"minutes": seconds / 60, "gigabytes": gigabytes})
        )
    return json.loads((run_directory / "metrics.json").read_text()) | json.loads(
        (run_directory / "cost.json").read_text()
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--paper-epochs", type=int, default=1, help="the paper has 50")
    parser.add_argument("--only", nargs="+", metavar="NAME")
    options = parser.parse_args()
    mias, cbis, rsna = (options.data / name for name in ("mias", "cbis-mass-800", "rsna-screening"))
    options.out.mkdir(parents=True, exist_ok=True)
    cohorts = {
        "rsna": [rsna],
        "cbis": [cbis, "--lesions", cbis / "lesions.csv"],
        "mias-boxes": [mias, "--lesions", mias / "lesions.csv"],
    }
    jobs = {name: ["train", *cohort] for name, cohort in cohorts.items()}
    jobs |= {f"{name}-builtin": ["evaluate", *cohort] for name, cohort in cohorts.items()}
    jobs["mias-labels"] = ["train", mias]
    for seed in range(SHUFFLE_COUNT):
        sheet = write_shuffled_sheet(mias / "labels.csv", options.out / f"shuffled-{seed}.csv", seed)
        jobs[f"mias-shuffled-{seed}"] = ["train", mias, "--labels", sheet]
    jobs["cbis-paper"] = [
        "train",
        cbis,
        "--pipeline=whole-image-paper",
        f"--set=training.epochs={options.paper_epochs}",
    ]
    for name in options.only or jobs:
        result = run_job(options.out / name, *jobs[name])
        summaries = [
            f"by {level} {format_interval(result[level]['auc'])}" for level in LEVELS if level in result
        ]
        if froc := result.get("froc"):
            summaries.append(f"first finding right in {format_interval(froc['first_finding_hit_rate'])}")
        print(
            f"{name:18} AUC {'; '.join(summaries)}; {result['minutes']:.1f} min, "
            f"{result['gigabytes']:.1f} GB",
            flush=True,
        )


if __name__ == "__main__":
    main()
