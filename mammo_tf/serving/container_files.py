"""Extraction of the packaged Dockerfiles, compose files and example clients."""

from importlib import resources
from pathlib import Path

from mammo_tf.errors import InputError
from mammo_tf.files import write_atomically


def write_serving_files(output_directory: Path) -> int:
    """Copy the files to `output_directory` and return their count. Modified files raise an InputError."""
    source = Path(str(resources.files("mammo_tf_serving")))
    files = {
        output_directory / path.relative_to(source): path.read_bytes()
        for path in sorted(source.rglob("*"))
        if path.is_file() and path.name != "__init__.py" and path.suffix not in (".pyc", ".whl")
    }
    missing_paths = [path for path in files if not (path.exists() or path.is_symlink())]
    for path in (path for path in files if path not in missing_paths):
        if not path.is_file() or path.read_bytes() != files[path]:
            raise InputError(f"{path} exists with other content, and is not replaced. Choose another --out.")
    for path in missing_paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(files[path])
            temporary_path.chmod(0o755 if path.suffix == ".sh" else 0o644)
    return len(files)
