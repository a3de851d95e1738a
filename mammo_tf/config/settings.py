"""The settings of a pipeline, with their types and limits. pipelines/whole-image.toml has the defaults."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from mammo_tf.cohort.cases import Cohort
from mammo_tf.cohort.splits import Split, build_evaluation_splits
from mammo_tf.errors import InputError
from mammo_tf.labels.cohort_settings import CohortSettings
from mammo_tf.models.backbones import Backbone, get_backbone
from mammo_tf.reading.mammogram import check_spacing

RANDOM_WEIGHTS = "random"

Count = Annotated[int, Field(ge=1)]
Fraction = Annotated[float, Field(ge=0, le=0.9)]
Side = Annotated[int, Field(ge=64, le=4096)]


class Section(BaseModel):
    """An immutable table of a pipeline file."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)


SectionT = TypeVar("SectionT", bound=Section)


class ViewSettings(Section):
    """The `view` table: which region of an image becomes the model input, and at what size."""

    region: Literal["breast", "frame", "cluster", "paper-roi", "crop"]
    size: tuple[Side, Side]

    @property
    def detects_region(self) -> bool:
        """Whether the region comes from a detector, which may find none."""
        return self.region in ("cluster", "paper-roi")


class Preprocessing(NamedTuple):
    """All parameters that determine how an image is converted to a model input."""

    view: ViewSettings
    stretch_crops: bool = False
    """Whether a crop fills the input, as annotations and heat maps need, or keeps its aspect ratio."""
    finder_grid: tuple[int, int] | None = None
    """The rows and columns of patches that the cluster finder scores; None disables it."""


class AugmentSettings(Section):
    """The `augment` table: rotated and flipped copies of training images."""

    copies: Annotated[int, Field(ge=1, le=1000)]
    angles: Annotated[tuple[float, ...], Field(min_length=1)]
    jitter_degrees: Annotated[float, Field(ge=0, le=180)]
    flips: bool


class NetworkSettings(Section):
    """The `network` table: the backbone, its weights, its pooling and test-time augmentation."""

    backbone: str
    weights: str
    blocks: Annotated[tuple[Count, ...], Field(min_length=1)]
    pooling: Literal["tissue", "tissue-mean", "average"]
    orientations: Literal[1, 2, 4, 8]


class TrainingSettings(Section):
    """The `training` table: fine-tuning of the backbone."""

    fine_tune: Literal["none", "last-block", "all"]
    epochs: Count
    batch_size: Count
    optimizer: Literal["adam", "sgd"]
    learning_rate: Annotated[float, Field(gt=0)]
    momentum: Annotated[float, Field(ge=0, lt=1)]
    clip_norm: Annotated[float, Field(ge=0)]
    validation_share: Fraction


class AnnotationSettings(Section):
    """The `annotations` table: whether training learns from boxes and masks."""

    use: Literal["if-given", "required", "never"]


class ClassifierSettings(Section):
    """The `classifier` table. The estimator for `kind` defines and validates the other keys."""

    model_config = ConfigDict(extra="allow")

    kind: str


class EvaluationSettings(Section):
    """The `evaluation` table: the split, the thresholds and the bootstrap."""

    folds: Annotated[int, Field(ge=2)]
    test_share: Fraction
    sensitivity: Annotated[float, Field(ge=0, lt=1)]
    prevalence: Annotated[float, Field(gt=0, lt=1)]
    resamples: Annotated[int, Field(ge=100, le=100_000)]


class Settings(Section):
    """All settings of one pipeline."""

    name: Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
    seed: Annotated[int, Field(ge=0, lt=2**31)]
    cohort: CohortSettings
    view: ViewSettings
    augment: AugmentSettings
    network: NetworkSettings
    training: TrainingSettings
    annotations: AnnotationSettings
    classifier: ClassifierSettings
    evaluation: EvaluationSettings
    unused: tuple[str, ...] = ()
    """The keys that have no effect in this pipeline. They are neither stored nor reported."""

    @property
    def frozen(self) -> bool:
        """Whether the backbone keeps its pretrained weights."""
        return self.training.fine_tune == "none"

    @property
    def backbone(self) -> Backbone:
        """The registry entry of `network.backbone`."""
        return get_backbone(self.network.backbone)

    @property
    def patch_grid(self) -> tuple[int, int]:
        """The rows and columns of patches in a model input."""
        return self.backbone.get_patch_grid(self.view.size)

    @property
    def pretraining_patients(self) -> Path | None:
        """The list of public patients that the initial weights were trained on, who are never held out."""
        return None if self.network.weights == RANDOM_WEIGHTS else self.backbone.pretraining_patients

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        check_spacing(self.cohort.pixel_spacing_mm)
        if self.network.orientations > 2 and len(set(self.view.size)) > 1:
            raise InputError(
                f"view.size must be square for network.orientations above 2, got {list(self.view.size)}."
            )
        if self.evaluation.sensitivity and not (self.frozen or self.training.validation_share):
            raise InputError(
                "evaluation.sensitivity needs validation patients, but training.validation_share is 0."
            )
        if self.training.fine_tune != "all" and self.network.weights == RANDOM_WEIGHTS:
            raise InputError(
                "network.weights=random needs training.fine_tune=all, or layers would stay random."
            )
        return self

    def create_splits(self, cohort: Cohort) -> list[Split]:
        """Split `cohort` into train and test rows: one split, or the folds of a cross-validation."""
        evaluation = self.evaluation
        return build_evaluation_splits(
            cohort, folds=evaluation.folds, test_share=evaluation.test_share, seed=self.seed
        )

    def get_effective_values(self) -> dict[str, Any]:
        """Return the settings that take effect, by dotted key."""
        flat = flatten_tables(self.model_dump(mode="json", exclude={"unused"}))
        return {key: value for key, value in flat if key not in self.unused}

    def get_redacted_values(self) -> dict[str, Any]:
        """Return the effective settings without values that may contain a path or identify a patient."""
        values = self.get_effective_values()
        flat = {key: value for key, value in values.items() if not key.startswith("cohort.")}
        if Path(self.network.weights).expanduser().is_file():
            flat["network.weights"] = "a local file"
        return {key: str(value) if isinstance(value, list) else value for key, value in flat.items()}


def build_cohort_overrides(**options: Any) -> dict[str, Any]:
    """Convert the non-empty `options` to `cohort.*` overrides."""
    return {f"cohort.{name}": value for name, value in options.items() if value}


def flatten_tables(tables: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the (dotted key, value) pairs of `tables`."""
    for name, table in tables.items():
        if isinstance(table, dict):
            yield from ((f"{name}.{key}", value) for key, value in table.items())
        else:
            yield name, table


def nest_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    """Group `values` by dotted key into tables; the inverse of `flatten_tables`."""
    tables: dict[str, Any] = {}
    for dotted_key, value in values.items():
        section, _, key = dotted_key.rpartition(".")
        (tables.setdefault(section, {}) if section else tables)[key] = value
    return tables


def validate_section(model: type[SectionT], values: Mapping[str, Any], prefix: str = "") -> SectionT:
    """Build `model` from `values` by dotted key, or raise InputError that names the invalid setting."""
    try:
        return model.model_validate(nest_keys(values))
    except ValidationError as error:
        detail = error.errors()[0]
        key = ".".join(map(str, detail["loc"][:2]))
        cause = "write a list, as in [512,320]" if detail["type"] == "tuple_type" else detail["msg"]
        raise InputError(f"The setting {prefix}{key} cannot be {values.get(key)!r}: {cause}.") from error
