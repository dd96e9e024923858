"""What all sections are made of."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(gt=0, le=1)]
# YAML reads `version: 0.4` or `token: 1234` as numbers.
Text = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) in (int, float) else value)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """A copy with other values at some dotted keys. They are not validated."""
        result = self
        for key, value in changes.items():
            name, _, rest = key.partition(".")
            result = result.model_copy(update={name: getattr(result, name).changed({rest: value}) if rest else value})
        return result
