"""User settings for building a cohort."""

from pydantic import BaseModel, ConfigDict


class CohortSettings(BaseModel):
    """The `cohort` table of a pipeline: the options for reading a label sheet."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    label_column: str = ""
    columns: dict[str, str] = {}
    classes: dict[str, list[str]] = {}
    where: dict[str, list[str]] = {}
    subgroups: list[str] = []
    unlisted: str = ""
    independent_images: bool = False
    new_patients: bool = False
    pixel_spacing_mm: float = 0.0
