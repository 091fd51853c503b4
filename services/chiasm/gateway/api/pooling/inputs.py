"""What the pooling routes share: their inputs, in each vendor's form, and how those are run."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import Field, model_validator

from chiasm.gateway.api.fields import Fields
from chiasm.gateway.api.openai.messages import Part, as_parts, as_url, read_parts
from chiasm.gateway.api.prompt_group import PromptGroup
from chiasm.gateway.context import RequestContext
from chiasm.gateway.pipeline.generation import NoRoomForReply
from chiasm.gateway.pipeline.pipeline import LONG_PROMPT_CHARS, Pipeline
from chiasm.gateway.pipeline.pooling import Rows
from chiasm.gateway.prompt.pooling import Input, Writer
from chiasm.gateway.request import Media, PoolJob, Prompt
from chiasm.runtime.errors import InvalidRequest, Overloaded, RequestError
from chiasm.wire.v1.decoder_pb2 import PoolingOptions

T = TypeVar("T")
TokenLimit = Annotated[int, Field(ge=0, lt=2**31)]

AT_ONCE = 64  # of a request's inputs: enough to fill a batch, and to leave room for other requests
WHOLE_CONTEXT = 2**31
# Fields of other servers that would change the result, with the values that ask for nothing.
UNSUPPORTED: dict[str, Sequence[object]] = {
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "embedding_type": ("float",),
    "padding": ("do_not_pad",),
    "late_chunking": (False,),
    "continue_final_message": (False,),
    **dict.fromkeys(("input_type", "task", "prompt_name", "rank_fields", "chat_template"), ()),
    **dict.fromkeys(("max_chunks_per_doc", "media_io_kwargs", "output_dimension"), ()),
}


class PoolingFields(Fields):
    model: str = ""
    instruction: str | None = None
    truncate_prompt_tokens: int = Field(0, ge=-1, lt=2**31)
    truncate: bool = False  # Jina's
    truncation_side: Literal["left", "right"] = "right"
    use_activation: bool | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    mm_processor_kwargs: dict[str, Any] = {}
    cache_salt: str = Field("", max_length=1024)

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        extra = self.model_extra or {}
        for name in extra.keys() & UNSUPPORTED:
            if extra[name] not in UNSUPPORTED[name]:
                raise InvalidRequest(f"{name} is not supported.", name, "unsupported_parameter")
        for name in extra.keys() & {"normalize", "normalized"}:  # older names
            self.use_activation = bool(extra[name])
        return self

    def writer(self, pipeline: Pipeline) -> Writer:
        model = pipeline.model
        self.mm_processor_kwargs = model.options.mm_processor_kwargs | self.mm_processor_kwargs
        model.family.media.with_options(self.mm_processor_kwargs)
        for name in self.chat_template_kwargs.keys() & model.template.reserved_names:
            raise InvalidRequest(f"chat_template_kwargs cannot set {name}.", "chat_template_kwargs")
        variables = model.options.default_chat_template_kwargs | self.chat_template_kwargs
        return Writer(
            model,
            pipeline.decoder_description().pooling,
            variables | {"add_generation_prompt": self.add_generation_prompt},
            self.instruction,
            self.add_special_tokens,
            keeps_end=self.truncation_side == "left",
        )

    def job(
        self,
        write: Callable[[int | None], tuple[Prompt, int]],
        *items: Input,
        dimensions: int = 0,
        truncates: bool = False,
    ) -> PoolJob:
        def completed(budget: int | None) -> tuple[Prompt, int]:
            prompt, num_tokens = write(budget)
            own: dict[str, Any] = {"media_options": self.mm_processor_kwargs}
            return replace(prompt, cache_salt=self.cache_salt, **own), num_tokens

        limit = self.truncate_prompt_tokens or (-1 if self.truncate or truncates else 0)
        size = sum(len(part) for item in items for part in item.parts if isinstance(part, str))
        return PoolJob(
            completed,
            PoolingOptions(dimensions=dimensions, use_activation=self.use_activation),
            self.model,
            items[-1].param,
            WHOLE_CONTEXT if limit == -1 else limit or None,
            is_long=size > LONG_PROMPT_CHARS,
        )


class Item(Fields):
    """vLLM's `content`, or Jina's `text` and `image`."""

    content: list[Part] = []
    text: str | None = None
    image: str | None = None


def read_item(value: Any, param: str) -> Input:
    """A text, an object as above, or one content part."""
    if isinstance(value, str):
        return Input.of([value], param, is_plain=True)
    if isinstance(value, dict) and ("content" in value or "type" in value):
        value = {"content": as_parts(value.get("content", value))}
    item = Item.parse(value, param)
    parts = read_parts(item.content, f"{param}.content")
    if item.image:
        parts.append(Media("image", as_url(item.image), False, f"{param}.image"))
    if item.text is not None:
        parts.append(item.text)
    if not parts or item.model_extra:
        raise InvalidRequest(f"{param}: Give a string, or only text, image or content.", param)
    return Input.of(parts, param)


def as_model_takes(item: Input, pipeline: Pipeline) -> Input:
    """To a text model, an object that holds only text is that text."""
    is_text = all(isinstance(part, str) for part in item.parts)
    return (
        replace(item, is_plain=True) if is_text and not pipeline.model.family.takes_media else item
    )


async def run_jobs(
    pipeline: Pipeline, ctx: RequestContext, jobs: Sequence[PoolJob], keep: Callable[[int, Rows], T]
) -> list[T]:
    """`keep` turns a job's number and output into what the reply needs. Errors name their input."""

    async def run(number: int) -> T:
        try:
            rows = await pipeline.pool(jobs[number], ctx)
        except RequestError as error:
            param = jobs[number].param
            if error.http_status >= 429 or error.message.startswith(param):
                raise
            raise error.at(param) from None
        return keep(number, rows)

    return await PromptGroup(run).run_all(len(jobs), AT_ONCE)


def hold(ctx: RequestContext, num_bytes: int) -> None:
    """Counts an output that is kept against --max-held-bytes."""
    try:
        ctx.held_bytes.overdraw(num_bytes)
    except Overloaded as refusal:
        raise NoRoomForReply(refusal.message) from None


def usage(ctx: RequestContext) -> dict[str, int]:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), ctx.pooled_tokens["prompt"])
