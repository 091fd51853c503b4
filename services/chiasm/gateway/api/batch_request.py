"""The body of POST /v1/batches."""

from typing import Annotated, Literal

from pydantic import Field

from chiasm.gateway.api.fields import Fields

MONTH_S = 30 * 24 * 3600


class Expiry(Fields):
    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(MONTH_S, ge=3600, le=MONTH_S)


class BatchRequest(Fields):
    input_file_id: str
    endpoint: str
    completion_window: Literal["24h"] = "24h"
    metadata: dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]] = (
        Field({}, max_length=16)
    )
    output_expires_after: Expiry = Expiry()
