"""What a run is asked to do. Light to import, since every `chiasm` command loads it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any


class LoadTestError(Exception):
    """The test cannot be run. The message names the cause."""


class Scenario(StrEnum):
    TEXT = "text"
    NEW_IMAGES = "new-images"
    REPEATS = "repeats"
    CHAT = "chat"
    SCREENSHOTS = "screenshots"
    MIXED = "mixed"
    DOCUMENTS = "documents"
    VIDEO = "video"
    SOAK = "soak"
    FOLDER = "folder"


@dataclass(frozen=True)
class LoadSpec:
    scenario: Scenario = Scenario.NEW_IMAGES
    seed: int = 0
    requests: int = 100
    concurrency: int = 8
    rate: float | None = None  # requests a second; if set, `concurrency` is ignored
    turns: int = 1  # requests in a conversation
    stored: bool = False  # a turn sends only what is new, and names the stored response before it
    truncate: bool = False  # the server may drop old turns
    images: int = 1  # images or clips in a request
    image_size: tuple[int, int] = (1280, 720)
    detail: str = "auto"
    repeat_share: float = 0.8
    files: tuple[Path, ...] = ()
    output_tokens: int = 64
    retries: int = 0  # how often a request is sent again after a 429 or 503
    extra_body: Mapping[str, Any] = field(default_factory=dict)
    limits_ms: Mapping[str, float] = field(default_factory=dict)
    attainment: float = 0.99  # the share of requests that must meet the limits

    @classmethod
    def of(cls, scenario: Scenario, **given: Any) -> "LoadSpec":
        """A plan in which each setting given as None takes the scenario's default."""
        chosen = {name: value for name, value in given.items() if value is not None}
        return cls(scenario, **DEFAULTS.get(scenario, {}) | chosen)


DEFAULTS: dict[Scenario, dict[str, Any]] = {
    Scenario.CHAT: {"turns": 4},
    Scenario.SCREENSHOTS: {"turns": 10, "image_size": (1920, 1080)},
    Scenario.DOCUMENTS: {"images": 8, "image_size": (1240, 1754)},
    Scenario.VIDEO: {"image_size": (640, 360)},
    Scenario.SOAK: {
        "requests": 1024,
        "concurrency": 64,
        "images": 32,
        "image_size": (512, 512),
        "output_tokens": 1,
        "retries": 1000,
    },
}
