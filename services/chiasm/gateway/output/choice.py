"""Reads one choice's tokens."""

import codecs
import math

from chiasm.gateway.job import Job, Output, ScoredToken
from chiasm.gateway.model import ServedModel
from chiasm.gateway.output.markers import MarkerScanner
from chiasm.v1 import decoder_pb2 as pb

UNLIKELY = -9999.0  # OpenAI's stand-in for a log-probability that JSON cannot hold
FINISH_REASONS = {pb.FINISH_REASON_STOP: "stop", pb.FINISH_REASON_LENGTH: "length"}


class ChoiceReader:
    def __init__(self, model: ServedModel, job: Job, index: int) -> None:
        self._tokenizer = model.tokenizer
        self._rules = job.output
        self._index = index
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._stop = MarkerScanner([*job.output.stop, *model.family.chat.end_texts])

    def read(self, tokens: pb.Tokens) -> Output:
        output = Output(self._index)
        for position, token_id in enumerate(tokens.token_ids):
            output.token_ids.append(token_id)
            if tokens.logprobs:
                output.logprobs.append(self._scored(token_id, tokens.logprobs[position]))
            if (
                position == len(tokens.token_ids) - 1
                and tokens.finish_reason == pb.FINISH_REASON_STOP
            ):
                break
            text, marker, _ = self._stop.scan(self._text(token_id))
            output.content += text
            if marker:
                output.finish_reason = "stop"
                return output
        if tokens.finish_reason:
            output.content += self._stop.flush() + self._characters.decode(b"", final=True)
            output.finish_reason = FINISH_REASONS[tokens.finish_reason]
        return output

    def _text(self, token_id: int) -> str:
        if self._rules.skip_special_tokens and token_id in self._tokenizer.special_ids:
            return ""
        return self._characters.decode(self._tokenizer.token_bytes(token_id))

    def _scored(self, token_id: int, scores: pb.TokenLogprobs) -> ScoredToken:
        data = self._tokenizer.token_bytes
        alternatives = [
            ScoredToken(data(other), _finite(logprob))
            for other, logprob in zip(scores.top_token_ids, scores.top_logprobs, strict=True)
        ]
        return ScoredToken(data(token_id), _finite(scores.logprob), alternatives)


def _finite(logprob: float) -> float:
    return max(logprob, UNLIKELY) if math.isfinite(logprob) else UNLIKELY
