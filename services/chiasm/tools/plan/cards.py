"""The cards that a plan can use: their makers' figures, and the shares of those that we assume."""

import math
from dataclasses import dataclass

from chiasm.runtime.settings import GIB

# The shares of a card's peak speed that a plan assumes. They are estimates, not measurements.
TOWER_EFFICIENCY = 0.33
DENSE_EFFICIENCY, EXPERT_EFFICIENCY = 0.45, 0.2  # of a language model
BANDWIDTH_EFFICIENCY = 0.7


@dataclass(frozen=True)
class Card:
    name: str
    memory: float  # bytes
    flops: float  # peak operations a second, dense, in 16 bits
    bandwidth: float  # bytes a second
    price: float  # a rough rent beside an H100's, to compare layouts with two kinds of card

    @property
    def is_cpu(self) -> bool:
        return self.name == "cpu"


def _card(name: str, gib: float, teraflops: float, terabytes: float, price: float) -> Card:
    return Card(name, gib * GIB, teraflops * 1e12, terabytes * 1e12, price)


CARDS = {
    card.name.lower(): card
    for card in [
        _card("L4", 22.5, 121, 0.3, 0.2),
        _card("A10G", 22.5, 70, 0.6, 0.25),
        _card("L40S", 45, 362, 0.86, 0.4),
        _card("A100", 80, 312, 2.0, 0.55),
        _card("H20", 95, 148, 4.0, 0.6),
        _card("H100", 79.6, 989, 3.35, 1),
        _card("H200", 140, 989, 4.8, 1.3),
        _card("B200", 179, 2250, 8.0, 2),
        # A machine whose cores all the services share. Its speeds come from a load test.
        _card("cpu", math.inf, math.nan, math.inf, 1),
    ]
}
