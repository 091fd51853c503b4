"""A reranker's template, whose messages have the roles "query" and "document", as in vLLM."""

import re
from collections.abc import Mapping
from typing import Any

from jinja2 import TemplateError

from chiasm.models.prompt.jinja import compile_template
from chiasm.models.prompt.tokenizer import MarkingTokenizer
from chiasm.runtime.errors import InvalidRequest


def is_score_template(source: str) -> bool:
    return all(re.search(rf"""(['"]){role}\1""", source) for role in ("query", "document"))


class ScoreTemplate:
    def __init__(
        self, source: str, tokenizer: MarkingTokenizer, special_tokens: Mapping[str, str]
    ) -> None:
        self._tokenizer = tokenizer
        self._template = compile_template(tokenizer.mark(source))
        self._special_tokens = {name: tokenizer.mark(text) for name, text in special_tokens.items()}

    def render(self, query: str, document: str, variables: Mapping[str, Any]) -> str:
        """The prompt's marked text."""
        messages = [{"role": "query", "content": query}, {"role": "document", "content": document}]
        try:
            return self._template.render(
                {**variables, **self._special_tokens, "messages": messages}
            )
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            reason = self._tokenizer.unmark(str(error))[:200]
            raise InvalidRequest(f"The template failed: {reason}") from None
