"""What every call to a decoder begins with: the prompt's tokens and its spans."""

from chiasm.gateway.context import RequestContext
from chiasm.gateway.media.request_media import RequestMedia
from chiasm.gateway.prompt.model import ServedModel
from chiasm.gateway.request import Prompt
from chiasm.models.prompt.splice import PromptTokens
from chiasm.wire.messages import splice_message
from chiasm.wire.types import Grid
from chiasm.wire.v1 import decoder_pb2 as pb


def start_message(
    model: ServedModel,
    name: str,
    prompt: Prompt,
    tokens: PromptTokens,
    media: RequestMedia,
    ctx: RequestContext,
) -> pb.GenerateStart:
    """`name` is the one that was asked for, which may be an adapter's."""
    start = pb.GenerateStart(
        token_ids=tokens.token_ids,
        fingerprint=media.fingerprint,
        cache_salt=prompt.cache_salt,
        affinity=media.affinity,
        adapter="" if name in model.names else name,
    )
    keys = (key for item in media.items for key in item.unit_keys)
    places = zip(keys, tokens.spans, tokens.units, strict=True)
    for key, (offset, num_rows), shape in places:
        grid = Grid(0, 0) if shape.splice else model.family.media.grid(shape)
        start.spans.add(
            unit_key=key,
            offset=offset,
            num_rows=num_rows,
            grid_rows=grid.rows,
            grid_columns=grid.columns,
            splice=splice_message(shape.splice),
            inline=ctx.wants_inline or key in media.inline,
            encoding=media.is_encoding(key),
        )
    return start
