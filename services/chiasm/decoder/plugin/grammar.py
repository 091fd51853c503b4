"""The engine's grammars, which llguidance enforces."""

import json
from pathlib import Path
from typing import Any

from llguidance import LLMatcher
from vllm.v1.structured_output.backend_guidance import GuidanceGrammar
from vllm.v1.structured_output.backend_types import StructuredOutputBackend

from chiasm.decoder.grammar.vocabulary import grammar_tokenizer
from chiasm.decoder.plugin.notes import Notes


class Grammars(StructuredOutputBackend):
    def __init__(self, config: Any, tokenizer: Any) -> None:
        super().__init__(config, tokenizer, config.model_config.get_vocab_size())
        notes = Notes.of(config.model_config)
        assert notes
        tokenizer_json = Path(notes.tokenizer_file).read_text(encoding="utf-8")
        self._tokenizer = grammar_tokenizer(tokenizer_json, self.vocab_size, notes.end_token_ids)

    def compile_grammar(self, request_type: Any, grammar_spec: str, **options: Any) -> Any:
        """The spec is JSON: a Lark grammar, and the tokens that the answer already has."""
        lark, written = json.loads(grammar_spec)
        matcher = LLMatcher(self._tokenizer, lark, log_level=0)
        if written:
            matcher.consume_tokens(written)
        return _Grammar(matcher, self._tokenizer, self.vocab_size)

    def destroy(self) -> None:
        pass


class _Grammar(GuidanceGrammar):
    terminated: bool

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        """Advances the matcher, and fails if it has hit one of its limits. It then allows only the
        end token, which vLLM would take for a finished answer."""
        was_stopped = self.ll_matcher.is_stopped()
        if not set(tokens).isdisjoint(self.ll_tokenizer.eos_tokens):
            self.rollback_lag = int(was_stopped and not self.terminated)
            self.terminated = True
        if not was_stopped:
            self.ll_matcher.consume_tokens(tokens)
        return not self.ll_matcher.is_error()

    def check_error(self) -> None:
        """Does nothing, since vLLM's version would log the user's schema and answer."""
