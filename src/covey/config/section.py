"""The base of every group of settings."""

import os
from typing import Annotated, Any, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationInfo, field_validator


class Section(BaseModel):
    """A group of settings. It is immutable and refuses unknown keys; a field's docstring is its documentation."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_stray_truth_values(cls, value: object, info: ValidationInfo) -> object:
        """Pydantic would take `true` for the number 1."""
        annotation = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and not any(kind in (bool, Any) for kind in (annotation, *get_args(annotation))):
            raise ValueError(f"{str(value).lower()} is not a value that this setting takes")
        return value

    def check_files(self) -> None:
        """Raises `UserError` if a file that this section names is missing. Runs before any model loads."""


def anchor(source: str) -> str:
    """Makes a local path absolute, so that a stored config works from any folder. Hub ids pass through."""
    path = os.path.expanduser(source)  # noqa: PTH111 (unlike pathlib's, these two never raise)
    return os.path.abspath(path) if os.path.exists(path) else source  # noqa: PTH100, PTH110


Source = Annotated[str, Field(min_length=1, max_length=4000), AfterValidator(anchor)]
"""A local path or a hub id."""
