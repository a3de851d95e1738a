"""PNG output that never overwrites a file that mammo-tf did not write."""

from collections.abc import Iterable, Sequence
from itertools import count
from pathlib import Path

from PIL import Image, PngImagePlugin

from mammo_tf.errors import InputError
from mammo_tf.files import write_atomically
from mammo_tf.log import logger
from mammo_tf.reading.mammogram import PROGRAM_NAME

_SIGNATURE_KEY = "Software"


def write_png(path: Path, image: Image.Image) -> None:
    """Write `image` to `path` with a signature chunk that marks the file as replaceable."""
    chunks = PngImagePlugin.PngInfo()
    chunks.add_text(_SIGNATURE_KEY, PROGRAM_NAME)
    with write_atomically(path) as temporary_path:
        image.save(temporary_path, "PNG", pnginfo=chunks, compress_level=1)


def _has_signature(image: Image.Image) -> bool:
    return image.info.get(_SIGNATURE_KEY) == PROGRAM_NAME


def is_result_image(image: Image.Image) -> bool:
    """Return whether mammo-tf drew results on `image`. Its grey previews still count as mammograms."""
    return _has_signature(image) and image.mode == "RGB"


def _is_replaceable(path: Path) -> bool:
    if path.is_symlink():
        return False
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return _has_signature(image)
    except (OSError, ValueError, Image.DecompressionBombError):
        return not path.exists()


def allocate_output_paths(files: Sequence[Path], output_directory: Path) -> list[Path]:
    """Return OUTPUT_DIRECTORY/STEM.png for each of `files`, with a numeric suffix on a name collision.

    Creates `output_directory`, and prints the paths that have a suffix.
    """
    if output_directory.is_file():
        raise InputError(f"{output_directory} is a file, and the PNG images need a directory.")
    output_directory.mkdir(parents=True, exist_ok=True)
    used_paths = {str(file.resolve()).casefold() for file in files}
    counters: dict[str, Iterable[int]] = {}
    outputs = []
    for file in files:
        for number in counters.setdefault(file.stem, count(1)):
            output = output_directory / (f"{file.stem}.png" if number == 1 else f"{file.stem}-{number}.png")
            if (key := str(output.resolve()).casefold()) not in used_paths and _is_replaceable(output):
                used_paths.add(key)
                outputs.append(output)
                if number > 1:
                    logger.info(f"The PNG image for {file} is {output}.")
                break
    return outputs
