import pytest

from mammo_tf import InputError
from mammo_tf.config.pipeline_files import format_pipeline, parse_value, read_builtin_pipelines
from mammo_tf.workflows.configuration import load_settings


def test_the_paper_pipeline_has_the_papers_values():
    paper = load_settings("whole-image-paper", {})
    training = paper.training
    assert (paper.view.size, paper.augment.copies, paper.evaluation.test_share) == ((224, 224), 36, 0.3)
    assert (training.fine_tune, training.optimizer, training.learning_rate) == ("all", "sgd", 1e-4)
    assert (training.batch_size, training.epochs) == (30, 50)


def test_the_calcification_paper_pipeline_has_the_papers_values():
    paper = load_settings("calcification-paper", {})
    assert (paper.view.region, paper.network.backbone, paper.augment.angles) == (
        "paper-roi",
        "alexnet",
        (0, 45, 90, 135),
    )
    assert (paper.training.learning_rate, paper.training.epochs, paper.evaluation.folds) == (0.01, 300, 10)


@pytest.mark.parametrize("name", read_builtin_pipelines())
def test_a_file_extends_a_built_in_pipeline(tmp_path, name):
    (tmp_path / "mine.toml").write_text(
        f'extends = "{name}"\nname = "{name}"\n[evaluation]\nresamples = 300\n'
    )
    assert load_settings(str(tmp_path / "mine.toml"), {}) == load_settings(
        name, {"evaluation.resamples": 300}
    )


@pytest.mark.parametrize(
    ("key", "text", "message"),
    [
        ("training.epoch", "3", "Did you mean training.epochs"),
        ("epochs", "3", "Did you mean training.epochs"),
        ("training.epochs", "many", "training.epochs cannot be 'many'"),
        ("view.size", "[10, 10]", "view.size cannot be"),
        ("network.weights", "random", "needs training.fine_tune=all"),
        ("name", "../up", "name cannot be"),
        ("format", "2", "no setting 'format'"),
        ("classifier.kind", "forest", "it is one of local, logistic"),
        ("classifier.passes", "0", "classifier.passes cannot be 0"),
        ("network.blocks", "[5]", "must be at most 3"),
    ],
)
def test_invalid_input_is_rejected(key, text, message):
    with pytest.raises(InputError, match=message):
        load_settings("whole-image", {key: parse_value(text)})


@pytest.mark.parametrize(
    ("pipeline", "key", "value"),
    [
        ("whole-image", "training.learning_rate", 0.1),
        ("whole-image", "training.epochs", 3),
        ("whole-image", "augment.copies", 4),
        ("whole-image", "augment.flips", False),
        ("whole-image", "network.pooling", "average"),
        ("whole-image", "classifier.cca_share", 0.5),
        ("calcification", "classifier.passes", 3),
        ("calcification", "augment.copies", 4),
        ("calcification-paper", "network.blocks", [2]),
        ("calcification-paper", "augment.flips", True),
        ("whole-image-paper", "evaluation.folds", 3),
    ],
)
def test_a_setting_without_effect_is_rejected_and_not_reported(tmp_path, pipeline, key, value):
    assert key not in load_settings(pipeline, {}).get_redacted_values()
    with pytest.raises(InputError, match=f"{key} has no effect here, because"):
        load_settings(pipeline, {key: value})


def test_a_file_of_format_1_may_hold_settings_without_effect(tmp_path, capsys):
    path, text = tmp_path / "mine.toml", 'name = "whole-image"\n[training]\nepochs = 3\n'
    path.write_text(f"format = 1\n{text}")
    assert load_settings(str(path), {}) == load_settings("whole-image", {})
    assert "training.epochs in" in capsys.readouterr().err
    assert load_settings(str(path), {"training.fine_tune": "all"}).training.epochs == 3
    for number, message in ((2, "has no effect"), (3, "reads formats up to 2")):
        path.write_text(f"format = {number}\n{text}")
        with pytest.raises(InputError, match=message):
            load_settings(str(path), {})


def test_densenet_is_the_fallback_where_the_lesion_network_does_not_apply(tmp_path):
    def get_backbone(pipeline, **overrides):
        return load_settings(str(pipeline), overrides).network.backbone

    (old := tmp_path / "old.toml").write_text("format = 1\n[network]\nblocks = [4]\n")
    (new := tmp_path / "new.toml").write_text("format = 2\n[network]\nblocks = [2]\n")
    crop = {"view.region": "crop"}
    assert get_backbone(old) == get_backbone("whole-image", **crop) == "densenet121"
    explicit = crop | {"network.backbone": "lesion-network"}
    assert (
        get_backbone(new)
        == get_backbone("whole-image")
        == get_backbone("whole-image", **explicit)
        == "lesion-network"
    )
    assert get_backbone("calcification", **crop) == "lesion-network"


@pytest.mark.parametrize("name", read_builtin_pipelines())
def test_a_stored_pipeline_gives_the_same_settings(tmp_path, name):
    (tmp_path / "stored.toml").write_text(format_pipeline(settings := load_settings(name, {})))
    assert load_settings(str(tmp_path / "stored.toml"), {}) == settings


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, 60_000),
        ({"network.backbone": "densenet121"}, 6000),
        ({"network.backbone": "densenet121", "classifier.most_images": 60_000}, 60_000),
    ],
)
def test_only_backbones_with_large_maps_are_fitted_to_a_small_sample(overrides, expected):
    assert load_settings("whole-image", overrides).classifier.most_images == expected
