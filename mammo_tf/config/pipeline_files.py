"""Read and write pipeline files, and parse `--set` values."""

import difflib
import functools
import tomllib
from collections.abc import Collection, Mapping
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w

from mammo_tf.config.migration import migrate_pipeline
from mammo_tf.config.settings import Settings, flatten_tables, nest_keys
from mammo_tf.errors import InputError

DEFAULT_PIPELINE = "whole-image"
PIPELINE_FORMAT = 2


class RawSettings(NamedTuple):
    """Unvalidated values of all settings by dotted key, and the keys that the user specified."""

    values: dict[str, Any]
    required: set[str]
    """The keys that the user set, and that must take effect."""
    optional: set[str]
    """The keys that the user changed, and that are ignored with a warning if they have no effect."""
    explicit: set[str]
    """All keys in the overrides or in the user's pipeline file."""


@functools.cache
def read_builtin_pipelines() -> dict[str, str]:
    """Return the TOML text of each built-in pipeline, by name."""
    files = (file for file in resources.files("mammo_tf_pipelines").iterdir() if file.name.endswith(".toml"))
    return {file.name.removesuffix(".toml"): file.read_text("utf-8") for file in files}


def read_defaults() -> dict[str, Any]:
    """Return the values of the default pipeline, which all other pipelines extend."""
    return _read_file(DEFAULT_PIPELINE)[1]


def read_pipeline(
    pipeline: str, overrides: Mapping[str, Any], extra_keys: Collection[str] = ()
) -> RawSettings:
    """Merge the defaults, `pipeline` and `overrides`. Reject unknown keys that are not in `extra_keys`."""
    builtin, (file_format, file_values) = read_builtin_pipelines(), _read_file(pipeline)
    if (base := str(file_values.pop("extends", DEFAULT_PIPELINE))) not in builtin:
        raise InputError(f"{pipeline} extends {base!r}, but the pipelines are {', '.join(sorted(builtin))}.")
    values = read_defaults() | _read_file(base)[1]
    known_keys = [*dict.fromkeys([*values, *extra_keys])]
    for key in (key for key in (*file_values, *overrides) if key not in known_keys):
        matches = difflib.get_close_matches(key, known_keys, 1)
        matches += [known_key for known_key in known_keys if known_key.endswith(f".{key}")]
        hint = f"Did you mean {matches[0]}?" if matches else f"The settings are {', '.join(known_keys)}."
        raise InputError(f"There is no setting {key!r}. {hint}")
    values, lenient_keys = migrate_pipeline(file_format, file_values, values)
    optional = {key for key in lenient_keys if file_values[key] != values.get(key)}
    explicit = set(overrides) | (set() if pipeline in builtin else set(file_values))
    required = set(overrides) | (explicit - lenient_keys)
    return RawSettings(values | file_values | dict(overrides), required, optional, explicit)


def format_pipeline(settings: Settings) -> str:
    """Serialise `settings` as a pipeline file."""
    return tomli_w.dumps({"format": PIPELINE_FORMAT, **nest_keys(settings.get_effective_values())})


def parse_value(text: str) -> Any:
    """Parse `text` as a TOML value, or return it unchanged, so that strings need no quotes."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def parse_values(text: str) -> list[Any]:
    """Parse `text` as a comma-separated list of values."""
    values = parse_value(f"[{text}]")
    return values if isinstance(values, list) else [parse_value(part.strip()) for part in text.split(",")]


def _read_file(pipeline: str) -> tuple[int, dict[str, Any]]:
    """Return the format version of `pipeline` and its values by dotted key."""
    builtin, path = read_builtin_pipelines(), Path(pipeline)
    if pipeline not in builtin and not path.is_file():
        names = ", ".join(sorted(builtin))
        raise InputError(f"{pipeline!r} is neither a file nor one of the pipelines {names}.")
    try:
        tables = tomllib.loads(builtin.get(pipeline) or path.read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{pipeline} is not valid TOML: {error}.") from error
    if (file_format := tables.pop("format", 1)) not in range(1, PIPELINE_FORMAT + 1):
        raise InputError(
            f"{pipeline} has format {file_format}; this mammo-tf reads formats up to {PIPELINE_FORMAT}."
        )
    return file_format, {"name": "custom"} | dict(flatten_tables(tables))
