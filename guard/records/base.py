"""What all records share."""

import os
from typing import Any, Self

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """An immutable value that can be sent and stored as JSON."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


def new_id() -> str:
    """A random id that leaves the training job's generators alone."""
    return os.urandom(8).hex()
