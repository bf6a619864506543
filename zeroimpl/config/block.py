"""What all levels of the config have in common."""

from typing import ClassVar

from pydantic import BaseModel, ConfigDict


class Block(BaseModel):
    """One level of the config."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    # Whether a key that resembles no known one is an error, or only a warning.
    strict: ClassVar[bool] = True
    # Other spellings of keys, each with the field that it sets.
    aliases: ClassVar[dict[str, str]] = {}
