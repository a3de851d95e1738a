import ast
import re
import shutil
import zipfile
from importlib import metadata

from packaging.requirements import Requirement

from mammo_tf.data import embeddings
from mammo_tf.data.cache import hash_code
from support import ROOT, run_python

ARCHITECTURE = (ROOT / "docs/architecture.md").read_text().partition("## Packages")[2].partition("\n## ")[0]
LAYERS = re.findall(r"`(\w+)`", "".join(re.findall(r"^\| (`.*?) \|", ARCHITECTURE, re.MULTILINE)))
SOURCE = ROOT / "mammo_tf"


def find_nodes(path, kind):
    return [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kind)]


def test_a_package_imports_only_from_those_below_it():
    assert {path.parent.name for path in SOURCE.glob("*/__init__.py")} == set(LAYERS)
    for level, package in enumerate(LAYERS):
        for path in (SOURCE / package).rglob("*.py"):
            modules = [node.module for node in find_nodes(path, ast.ImportFrom)]
            imported = {module.split(".")[1] for module in modules if module.startswith("mammo_tf.")}
            assert not imported & set(LAYERS[:level]), path
            if package in ("config", "evaluation", "features", "cohort", "labels", "reading", "phantoms"):
                assert "framework" not in imported, path


def test_only_its_own_module_and_three_tables_name_a_kind_of_classifier():
    module_prefixes = {
        "local": "classifiers/mil/",
        "logistic": "classifiers/linear_probe",
        "svm": "classifiers/svm/",
    }
    module_prefixes["network"] = "classifiers/fine_tuned"
    tables = ("classifiers/registry.py", "classifiers/migration.py", "workflows/method_description.py")
    for path in set(SOURCE.rglob("*.py")) - {SOURCE / name for name in tables}:
        texts = [node.value for node in find_nodes(path, ast.Constant) if isinstance(node.value, str)]
        for kind in (kind for kind, prefix in module_prefixes.items() if prefix not in path.as_posix()):
            # "network" is also a table of the settings
            assert not [t for t in texts if f"kind={kind}" in t or t == kind != "network"], path
        assert not [
            node for node in find_nodes(path, ast.Compare) if "classifier.kind" in ast.unparse(node)
        ], path


def test_the_key_of_cached_embeddings_covers_every_package_that_makes_them():
    source_paths = [
        SOURCE / "data/embeddings.py",
        SOURCE / "models/embedder.py",
        SOURCE / "models/networks.py",
    ]
    imported = {
        ".".join(node.module.split(".")[:2])
        for path in source_paths
        for node in find_nodes(path, ast.ImportFrom)
    }
    packages = {name for name in imported if name.removeprefix("mammo_tf.") in LAYERS}
    assert packages == {*embeddings._EMBEDDING_PACKAGES, *embeddings._HANDCRAFTED_PACKAGES}


def test_a_digest_of_code_covers_subpackages(tmp_path, monkeypatch):
    (tmp_path / "outer/inner").mkdir(parents=True)
    (tmp_path / "outer/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    before = hash_code.__wrapped__("outer")
    (tmp_path / "outer/inner/helper.py").write_text("CHANGED = True")
    assert hash_code.__wrapped__("outer") != before


def test_only_our_own_process_sets_the_allocator(run, server):
    patch_code = (
        "import mammo_tf.memory as m; m.reuse_freed_memory = lambda: print('set'); import mammo_tf.cli\n"
    )
    library_code = (
        f"mammo_tf.Predictor(model={str(run.model)!r}); mammo_tf.Predictor(server={server.address!r})"
    )
    assert run_python("-c", patch_code + library_code, check=True).stdout == ""
    assert run_python("-c", patch_code + "mammo_tf.cli.start(['cache'])").stdout.startswith("set")


def test_predict_does_not_import_keras(run, png):
    script = f"import sys, mammo_tf; print(mammo_tf.predict({str(png)!r}, model={str(run.model)!r})[0].error)"
    assert run_python("-c", f"{script}; print('keras' in sys.modules)").stdout == "\nFalse\n"


def test_the_wheel_holds_every_module_pipeline_and_serving_file(tmp_path):
    for directory in ("mammo_tf", "pipelines", "serving"):
        shutil.copytree(ROOT / directory, tmp_path / directory, ignore=shutil.ignore_patterns("__pycache__"))
    expected = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    run_python("-m", "build", "--wheel", cwd=tmp_path, check=True)
    wheel_names = zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))).namelist()
    assert expected <= {name.removeprefix("mammo_tf_") for name in wheel_names}


def test_nothing_that_is_installed_with_it_is_under_the_gpl():
    names, seen = ["mammo-tf"], set()
    while names:
        package = metadata.distribution(names.pop())
        if package.name not in seen:
            seen.add(package.name)
            licences = [
                package.metadata.get("License-Expression", ""),
                *package.metadata.get_all("Classifier", []),
            ]
            assert not [text for text in licences if re.search(r"\bA?GPL", text)], package.name
            requirements = map(Requirement, package.requires or [])
            names += [
                requirement.name
                for requirement in requirements
                if not requirement.marker or requirement.marker.evaluate({"extra": ""})
            ]
    assert {"imagecodecs", "pydicom"} <= seen
