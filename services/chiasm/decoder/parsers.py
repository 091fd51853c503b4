"""vLLM's parsers of reasoning and tool calls. They need torch, so they run here."""

import codecs
import json
from collections.abc import Sequence
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser import ParserManager
from vllm.parser.response_template import resolve_response_template
from vllm.tokenizers import cached_tokenizer_from_config

from chiasm.decoder.settings import DecoderOptions
from chiasm.models.generic.profile import Parsers
from chiasm.models.prompt.tokenizer import MarkingTokenizer
from chiasm.runtime.errors import InvalidRequest, RequestError, StartupError
from chiasm.wire.v1 import decoder_pb2 as pb

FROM_TEMPLATE = "hf"  # vLLM's name for the parser that follows a checkpoint's response template
GATEWAYS_OWN = ("none", "kimi")  # values of --reasoning-parser that vLLM does not know


class VllmParsers:
    def __init__(self, options: DecoderOptions, config: Any) -> None:
        """Takes a ModelConfig."""
        self._config, self._tokenizer = config, cached_tokenizer_from_config(config)
        tools, reasoning = options.tool_call_parser or "", options.reasoning_parser
        if not tools and reasoning == "auto":
            fields = (resolve_response_template(self._tokenizer) or {}).get("fields", {})
            tools = FROM_TEMPLATE if "tool_calls" in fields else ""
            reasoning = FROM_TEMPLATE if fields.keys() & {"reasoning_content", "thinking"} else ""
        self.names = Parsers(
            tools=tools, reasoning="" if reasoning in ("auto", *GATEWAYS_OWN) else reasoning
        )
        try:
            # By whether a request wants its reasoning split here.
            self._classes = {wanted: self._class(wanted) for wanted in (True, False)}
        except TypeError as error:
            raise StartupError(f"vLLM's parser: {error.__cause__ or error}"[:1500]) from None
        if self.names.reasoning:
            parser = self._classes[True](self._tokenizer, model_config=config).reasoning_parser
            if parser and parser.reasoning_start_str and parser.reasoning_end_str:
                self.names.reasoning_markers = parser.reasoning_start_str, parser.reasoning_end_str
        if self._classes[True]:
            self._bytes = MarkingTokenizer(self._tokenizer.backend_tokenizer.to_str())

    def _class(self, with_reasoning: bool) -> Any:
        return ParserManager.get_parser(
            self.names.tools or None,
            self.names.reasoning if with_reasoning else None,
            enable_auto_tools=True,
            model_name=self._config.served_model_name,
            is_harmony=self._config.hf_config.model_type == "gpt_oss",
            tokenizer=self._tokenizer,
        )

    def for_answer(self, parser_json: str, prompt: Sequence[int]) -> "AnswerParser":
        fields = json.loads(parser_json)
        if not (kind := self._classes[fields["reasoning"]]):
            raise InvalidRequest("This decoder has no parser for the answer.")
        variables = fields["chat_template_kwargs"]
        tools = {"tools": fields["tools"], "tool_choice": "auto"} if fields["tools"] else {}
        try:
            request = ChatCompletionRequest(messages=[], chat_template_kwargs=variables, **tools)
            parser = kind(
                self._tokenizer,
                request.tools,
                chat_template_kwargs=variables,
                model_config=self._config,
            )
            request = parser.adjust_request(request)
        except Exception as error:  # vLLM's checks of a request raise many kinds
            raise InvalidRequest(
                f"The model's parser refuses the request: {str(error)[:300]}"
            ) from None
        return AnswerParser(parser, request, list(prompt), self._bytes)


class AnswerParser:
    """Reads one choice token by token, so the result does not depend on how they were grouped."""

    def __init__(
        self, parser: Any, request: Any, prompt: list[int], tokenizer: MarkingTokenizer
    ) -> None:
        self._parser, self._request, self._prompt = parser, request, prompt
        self._tokenizer = tokenizer
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._indices: dict[int, int] = {}  # ours for each of the parser's calls
        self._lacks_arguments = False  # the last call does, so far

    def annotate(self, tokens: pb.Tokens) -> None:
        """Adds `parsed` to the message."""
        for count, token_id in enumerate(tokens.token_ids, 1):
            is_last = bool(tokens.finish_reason) and count == len(tokens.token_ids)
            is_stop = is_last and tokens.finish_reason == pb.FINISH_REASON_STOP
            is_hidden = (
                self._request.skip_special_tokens and token_id in self._tokenizer.special_ids
            )
            data = b"" if is_stop or is_hidden else self._tokenizer.token_bytes(token_id)
            text = self._characters.decode(data, is_last)
            try:
                delta = self._parser.parse_delta(
                    text, [token_id], self._request, self._prompt, finished=is_last
                )
            except Exception as error:  # its message could quote the answer
                problem = f"vLLM's parser failed on the answer with {type(error).__name__}."
                raise RequestError(problem) from None
            parsed = tokens.parsed.add()
            if delta:
                parsed.reasoning, parsed.content = delta.reasoning or "", delta.content or ""
                for call in delta.tool_calls or ():
                    self._add(call, parsed)
            if is_stop:
                self._end_call(parsed)

    def _add(self, call: Any, parsed: pb.Parsed) -> None:
        name, arguments = (
            (call.function.name, call.function.arguments) if call.function else ("", "")
        )
        if call.index in self._indices:
            name = ""
        elif name:
            self._end_call(parsed)
            self._indices[call.index], self._lacks_arguments = len(self._indices), True
        else:
            return
        if name or arguments:
            parsed.calls.add(index=self._indices[call.index], name=name, arguments=arguments)
            self._lacks_arguments &= not arguments

    def _end_call(self, parsed: pb.Parsed) -> None:
        if self._lacks_arguments:
            parsed.calls.add(index=len(self._indices) - 1, arguments="{}")
            self._lacks_arguments = False
