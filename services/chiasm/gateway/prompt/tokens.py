"""A prompt's tokens, and whether they fit in the context."""

from collections.abc import Sequence

from chiasm.gateway.request import Prompt
from chiasm.models.family import ChatFormat
from chiasm.models.prompt.splice import PromptTokens, splice
from chiasm.models.prompt.tokenizer import MarkingTokenizer
from chiasm.runtime.errors import InvalidRequest
from chiasm.wire.types import Layout


def tokenize(
    prompt: Prompt,
    layouts: Sequence[Layout],
    tokenizer: MarkingTokenizer,
    chat: ChatFormat,
    context: int,
) -> PromptTokens:
    if not isinstance(prompt.content, str):
        return PromptTokens(prompt.content, [])
    if tokenizer.surely_exceeds(prompt.content + (prompt.second or ""), context):
        raise too_long(prompt, context, f"the prompt has over {2 * context}")
    if prompt.second is not None:
        ids, second_start = tokenizer.encode_pair(prompt.content, prompt.second)
        return PromptTokens(ids, [], second_start=second_start)
    if not layouts:
        ids = tokenizer.encode(prompt.content, add_special_tokens=prompt.add_special_tokens)
        return PromptTokens(ids, [])

    clips = {index for index, item in enumerate(prompt.media) if item.kind == "video"}
    return splice(
        prompt.content,
        layouts,
        tokenizer,
        chat,
        clips,
        add_special_tokens=prompt.add_special_tokens,
    )


def check_fit(prompt: Prompt, tokens: PromptTokens, wanted: int, context: int) -> None:
    """Raises InvalidRequest unless the prompt and `wanted` answer tokens fit in the context."""
    if not tokens.token_ids:
        raise InvalidRequest("The prompt is empty.", prompt.param)
    if len(tokens.token_ids) + wanted > context:
        media = sum(num_rows for _, num_rows in tokens.spans)
        raise too_long(
            prompt,
            context,
            f"the request needs {len(tokens.token_ids) + wanted}: {len(tokens.token_ids)} "
            f"in the prompt ({media} of them for media) and {wanted} for the answer",
        )


def check_pooling_fit(prompt: Prompt, tokens: PromptTokens, room: int) -> None:
    if not tokens.token_ids:
        raise InvalidRequest("It is empty.", prompt.param)
    if len(tokens.token_ids) > room:
        media = sum(num_rows for _, num_rows in tokens.spans)
        raise InvalidRequest(
            f"It has {len(tokens.token_ids)} tokens ({media} of them for media), and the limit is "
            f"{room}. truncate_prompt_tokens: -1 cuts text to fit.",
            prompt.param,
            "context_length_exceeded",
        )


def too_long(prompt: Prompt, context: int, but: str) -> InvalidRequest:
    return InvalidRequest(
        f"This model's maximum context length is {context} tokens, but {but}.",
        prompt.param,
        "context_length_exceeded",
    )
