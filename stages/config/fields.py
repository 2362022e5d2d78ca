"""What a component's config is made of. Flags, TOML keys, `run()` arguments and `run.json` follow from it."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, GetPydanticSchema
from pydantic_core import core_schema

IN_MEMORY = "<in memory>"  # Stored in place of a model or data that was passed as an object.
Share = Annotated[float, Field(gt=0, lt=1)]
# The first work that a setting shapes. It may change until that work has begun; None means always.
Work = Literal["start", "stage 0 training", "training", "scoring", "selection", "retraining"] | None


def setting(default: Any, used_by: Work, help: str, metavar: str | None = None) -> Any:
    return Field(default, description=help, json_schema_extra={"used_by": used_by, "metavar": metavar})


def one_of(*names: str) -> GetPydanticSchema:
    return GetPydanticSchema(lambda *_: core_schema.literal_schema(list(names)))


class Component(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)
