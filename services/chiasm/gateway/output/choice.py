"""Decodes one choice's tokens to text, and splits that into reasoning, tool calls and content."""

import codecs
import math
from collections.abc import Iterable

from chiasm.gateway.output.markers import MarkerScanner
from chiasm.gateway.output.reasoning import ReasoningSplitter
from chiasm.gateway.output.tools import ToolCallSplitter, new_call_id
from chiasm.gateway.request import Job
from chiasm.gateway.result import Output, ScoredToken, ToolCall
from chiasm.models.prompt.tokenizer import MarkingTokenizer
from chiasm.wire.v1 import decoder_pb2 as pb

UNLIKELY = -9999.0  # OpenAI's stand-in for a log-probability that JSON cannot hold


class ChoiceReader:
    """Parses token by token, so the result does not depend on how the decoder grouped them."""

    def __init__(self, tokenizer: MarkingTokenizer, job: Job, index: int) -> None:
        rules = self._rules = job.output
        self._tokenizer = tokenizer
        self._index = index
        self._min_tokens = job.sampling.min_tokens
        self._num_tokens = self._num_reasoning_tokens = 0
        self._stopped = self._has_parsed_calls = False
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._end_of_turn = MarkerScanner(rules.end_texts)
        self._stop = MarkerScanner(rules.stop)
        self._reasoning = rules.reasoning and ReasoningSplitter(
            rules.reasoning,
            opened=rules.starts_thinking,
            also_ends_at=rules.tools.opener if rules.tools else "",
        )
        constrained = bool(job.sampling.structural_tag)
        self._calls = rules.tools and ToolCallSplitter(
            rules.tools, sound_json=constrained, schemas=rules.tool_schemas
        )

    def read(self, tokens: pb.Tokens) -> Output:
        output = Output(self._index)
        token_ids = tokens.token_ids[:]  # slicing a protobuf field is far quicker than list()
        reason = tokens.finish_reason
        ended = reason == pb.FINISH_REASON_STOP
        for position, token_id in enumerate(token_ids):
            self._num_tokens += 1
            output.token_ids.append(token_id)
            if tokens.logprobs:
                output.logprobs.append(self._scored(token_id, tokens.logprobs[position]))
            if tokens.parsed:
                text = self._take_parsed(tokens.parsed[position], output)
            else:
                text = self._text(token_id, is_stop=ended and position == len(token_ids) - 1)
            if self._calls and self._calls.in_string:  # an end marker in a string argument is data
                text, end_marker = self._end_of_turn.flush() + text, ""
            else:
                text, end_marker = self._until_marker(self._end_of_turn, text)
            self._take_text(text, output)
            if end_marker or self._stopped:
                self._characters.reset()  # half a character after the end is no part of the answer
                return self._finish(output, cut_off=False)
        return self._finish(output, cut_off=not ended) if reason else output

    def _text(self, token_id: int, *, is_stop: bool) -> str:
        hidden = self._rules.skip_special_tokens and token_id in self._tokenizer.special_ids
        if hidden or (is_stop and not self._rules.include_stop):
            return ""
        return self._characters.decode(self._tokenizer.token_bytes(token_id))

    def _take_parsed(self, parsed: pb.Parsed, output: Output) -> str:
        """Adds the reasoning and the calls that the decoder has found, and returns the rest."""
        if parsed.reasoning:
            output.reasoning += parsed.reasoning
            self._count_as_reasoning(output)
        if not parsed.calls:
            return parsed.content
        self._take_text(parsed.content, output)
        self._has_parsed_calls = True
        for piece in parsed.calls:
            call_id = new_call_id() if piece.name else ""
            self._take_answer([ToolCall(piece.index, piece.arguments, call_id, piece.name)], output)
        return ""

    def _count_as_reasoning(self, output: Output) -> None:
        output.num_reasoning_tokens += self._num_tokens - self._num_reasoning_tokens
        self._num_reasoning_tokens = self._num_tokens

    def _take_text(self, text: str, output: Output) -> None:
        if (splitter := self._reasoning) and not splitter.answering:
            reasoning, text = splitter.split(text)
            output.reasoning += reasoning
            if splitter.has_reasoning:
                self._count_as_reasoning(output)
        self._take_answer(self._calls.split(text) if self._calls else [text], output)

    def _take_answer(self, pieces: Iterable[str | ToolCall], output: Output) -> None:
        """Adds content and calls to the output. Stop strings apply only to content: a match in the
        reasoning would leave no answer."""
        for piece in pieces:
            if self._stopped:
                return
            if isinstance(piece, str):
                text, marker = self._until_marker(self._stop, piece)
                output.content += text + (marker if self._rules.include_stop else "")
                self._stopped, output.stop_string = bool(marker), marker
            elif piece.index and not self._rules.parallel_calls:
                self._stopped = True
            else:
                output.content += self._stop.flush()
                output.add_call(piece)

    def _until_marker(self, scanner: MarkerScanner, text: str) -> tuple[str, str]:
        free, marker, rest = scanner.scan(text)
        while marker and self._num_tokens <= self._min_tokens:  # too early to stop
            more, next_marker, rest = scanner.scan(rest)
            free, marker = free + marker + more, next_marker
        return free, marker or ""

    def _finish(self, output: Output, *, cut_off: bool) -> Output:
        """Flushes the text that each parser has held back, and sets the finish reason."""
        if not self._stopped:
            self._take_text(self._end_of_turn.flush() + self._characters.decode(b"", True), output)
            reasoning, text = self._reasoning.flush() if self._reasoning else ("", "")
            output.reasoning += reasoning
            self._take_answer(self._calls.split(text) if self._calls else [text], output)
            self._take_answer(self._calls.flush(cut_off=cut_off) if self._calls else [], output)
            output.content += self._stop.flush()
        if cut_off and not self._stopped:
            output.finish_reason = "length"
        else:
            has_calls = self._has_parsed_calls or (self._calls and self._calls.num_calls)
            output.finish_reason = "tool_calls" if has_calls else "stop"
        return output

    def _scored(self, token_id: int, scores: pb.TokenLogprobs) -> ScoredToken:
        data = self._tokenizer.token_bytes
        alternatives = [
            ScoredToken(data(other), _finite(logprob))
            for other, logprob in zip(scores.top_token_ids, scores.top_logprobs, strict=True)
        ]
        return ScoredToken(data(token_id), _finite(scores.logprob), alternatives)


def _finite(logprob: float) -> float:
    return max(logprob, UNLIKELY) if math.isfinite(logprob) else UNLIKELY
