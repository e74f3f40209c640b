"""The base of every group of settings."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field


class Section(BaseModel):
    """A group of settings. It is immutable and refuses unknown keys; a field's docstring is its documentation."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )

    def check_files(self) -> None:
        """Raises `UserError` if a file that this section names is missing. Runs before any model loads."""


def anchor(source: str) -> str:
    """Makes a local path absolute, so that a stored config works from any folder. Hub ids pass through."""
    path = Path(source).expanduser()
    return str(path.absolute()) if path.exists() else source


Source = Annotated[str, Field(min_length=1, max_length=4000), AfterValidator(anchor)]
"""A local path or a hub id."""
