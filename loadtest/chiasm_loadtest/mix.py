"""Which of a server's models each conversation goes to."""

import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from chiasm_loadtest.plan import LoadSpec, LoadTestError, Scenario


@dataclass(frozen=True)
class Mix:
    weights: Mapping[str, float]  # by model
    text_only: frozenset[str] = frozenset()

    @classmethod
    def of(cls, text: str | None, cards: Sequence[Mapping[str, Any]]) -> Self:
        """`text` is as in "chat=3,ocr", and `cards` are the server's models."""
        weights = {}
        for part in text.split(",") if text else [str(cards[0]["id"])]:
            weighted = re.fullmatch(r"(.+)=(\d*\.?\d+)", part.strip()) if text else None
            name, weight = (weighted[1], float(weighted[2])) if weighted else (part.strip(), 1)
            if not name or not weight or name in weights:
                raise LoadTestError("--model must name each model once, as in chat=3,ocr=1")
            weights[name] = weight
        blind = (c["id"] for c in cards if "image" not in (c.get("input_modalities") or ["image"]))
        return cls(weights, frozenset(blind if len(weights) > 1 else ()))

    def pick(self, plan: LoadSpec, conversation: int) -> tuple[str, LoadSpec]:
        """The model, and the plan as it holds for it: one that takes no images is sent text."""
        draw = random.Random(f"model {plan.seed} {conversation}")
        (name,) = draw.choices(list(self.weights), list(self.weights.values()))
        return name, replace(plan, scenario=Scenario.TEXT) if name in self.text_only else plan
