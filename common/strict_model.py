"""The base class of all settings and stored records."""

from pydantic import BaseModel, ConfigDict


class StrictModel(BaseModel):
    """An immutable pydantic model that rejects unknown keys, NaN and infinity."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
