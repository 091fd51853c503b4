"""How a request's tokens are chosen."""

from dataclasses import dataclass, fields

from chiasm.wire.v1.decoder_pb2 import Sampling


@dataclass(frozen=True)
class SamplingParams:
    """An immutable form of the Sampling message. decoder.proto explains the fields."""

    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int = 0
    min_p: float = 0
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float | None = None
    seed: int | None = None
    logit_bias: tuple[tuple[int, float], ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    top_logprobs: int | None = None
    structural_tag: str = ""
    thinking_token_budget: int | None = None

    def message(self) -> Sampling:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        values["logit_bias"] = dict(self.logit_bias)
        return Sampling(**values)
