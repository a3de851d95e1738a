import pytest

from mammo_tf import InputError
from mammo_tf.serving.versions import GRAPH_FILE, find_version, get_name_and_version, roll_back


def make_export(directory, complete, incomplete):
    for number in (*complete, *incomplete):
        (directory / str(number)).mkdir(parents=True)
    for number in complete:
        (directory / str(number) / GRAPH_FILE).touch()
    return directory


@pytest.mark.parametrize(("complete", "incomplete"), [([2], [1]), ([1], [2])])
def test_the_only_complete_version_is_not_rolled_back(tmp_path, complete, incomplete):
    with pytest.raises(InputError, match="no earlier version"):
        roll_back(make_export(tmp_path, complete, incomplete))
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["1", "2"]


def test_a_rollback_skips_directories_without_a_graph(tmp_path):
    assert roll_back(make_export(tmp_path, [1, 3], [2, 4])) == (tmp_path / "withdrawn-3", tmp_path / "1")
    assert find_version(tmp_path) == tmp_path / "1"


def test_a_symbolic_link_has_its_own_version_number_or_else_that_of_its_target(tmp_path):
    export = make_export(tmp_path / "export", [3], [])
    (tmp_path / "model").mkdir()
    (export / "4").symlink_to(tmp_path / "model")
    (tmp_path / "current").symlink_to(export / "3")
    paths = (export / "4", tmp_path / "current", tmp_path / "model")
    assert list(map(get_name_and_version, paths)) == [("export", 4), ("export", 3), ("model", None)]
