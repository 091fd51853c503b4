"""Units for vLLM's processor. Each is a whole image, clip or sound, which an encoder measures."""

import json
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from PIL.Image import Image

from chiasm.models.media import (
    Clip,
    Kind,
    MediaPlan,
    MediaRules,
    Pixels,
    Size,
    VideoOptions,
    option_error,
    parse_options,
    unsupported_media,
)
from chiasm.runtime.errors import InvalidRequest
from chiasm.wire.types import Layout, UnitShape

MAX_UNIT_PIXELS = 2**26  # of all frames together: 192 MiB, and more than a processor keeps
LOW_DETAIL_PIXELS = 512 * 512
USUAL_FPS, USUAL_MAX_FRAMES = 2, 32  # the latter is vLLM's
TILING_SWITCHES = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan", "split_image")
MIN_FRAMES = 2  # processors that pair frames refuse a single one


@dataclass(frozen=True)
class GenericRules(MediaRules):
    max_items: Mapping[str, int | None]  # in a prompt, for each kind that the model takes
    refused: Mapping[str, str]  # why other kinds failed the proof
    defaults: Mapping[str, Any]  # the processor's options that a request may change
    rate: int
    kinds_mix: bool = True
    fps: float = USUAL_FPS
    max_frames: int = USUAL_MAX_FRAMES
    max_frame_pixels: int = MAX_UNIT_PIXELS
    options: Mapping[str, Any] = field(default_factory=dict)  # those that differ from the defaults

    @property
    def kinds(self) -> tuple[str, ...]:
        return tuple(self.max_items)

    @property
    def sample_rate(self) -> int:
        return self.rate

    def check_count(self, kind: Kind, count: int) -> None:
        if count and kind not in self.max_items:
            raise unsupported_media(kind, self.refused.get(kind, ""))
        if count > (limit := self.max_items.get(kind) or count):
            raise InvalidRequest(
                f"The request has {count} {kind}s, and this model takes {limit} at a time.",
                code=f"too_many_{kind}s",
            )

    def check_mix(self, kinds: Collection[str]) -> None:
        if len(kinds) > 1 and not self.kinds_mix:
            raise InvalidRequest(
                f"The request has {' and '.join(sorted(kinds))}, and this model takes one kind of "
                "media at a time.",
                code="unsupported_media",
            )

    def with_options(self, options: Mapping[str, object]) -> Self:
        """A request may only lower what the server allows. A processor has no limits of its own,
        and the engine has room only for its largest usual item."""
        given = {name: value for name, value in options.items() if value is not None}
        own = {name: given.pop(name) for name in VideoOptions.model_fields if name in given}
        video = parse_options(VideoOptions, own)
        changed = {}
        for name, value in given.items():
            if name not in self.defaults:
                known = ", ".join([*self.defaults, *VideoOptions.model_fields])
                raise option_error(
                    name[:60], f"this server does not let requests set it, only {known}"
                )
            if value != self.defaults[name]:
                _check_option(name, value, self.defaults)
                changed[name] = value
        fps, max_frames = video.fps or self.fps, video.max_frames or self.max_frames
        return replace(self, options=changed, fps=fps, max_frames=max_frames)

    def cheapest(self) -> Self:
        """A processor that cuts tiles may enlarge an image first, so it is told not to cut."""
        if off := {name: False for name in TILING_SWITCHES if self.defaults.get(name)}:
            return replace(self, options={**self.options, **off})
        return replace(self, max_frame_pixels=LOW_DETAIL_PIXELS)

    def drawing_size(self, size: Size) -> Size:
        return _within(size, self.max_frame_pixels)

    def plan_image(self, size: Size) -> MediaPlan:
        return self._plan(self.drawing_size(size), 1, self._recipe("image"))

    def plan_video(self, clip: Clip) -> MediaPlan:
        count = min(int(clip.duration_s * self.fps), self.max_frames, clip.num_frames)
        indices = np.linspace(0, clip.num_frames - 1, max(count, MIN_FRAMES)).round().astype(int)
        size = _within(clip.size, min(self.max_frame_pixels, MAX_UNIT_PIXELS // len(indices)))
        metadata = {
            "fps": clip.fps,
            "duration": clip.duration_s,
            "total_num_frames": clip.num_frames,
            "frames_indices": indices.tolist(),
        }
        plan = self._plan(size, len(indices), self._recipe("video", metadata=metadata))
        return replace(plan, frame_indices=tuple(indices.tolist()))

    def plan_audio(self, num_samples: int) -> Layout:
        recipe = self._recipe("audio", rate=self.rate)
        return Layout(("", ""), (UnitShape(0, 0, 0, 0, num_samples, recipe),))

    def makes(self, shape: UnitShape) -> bool:
        try:
            recipe = json.loads(shape.recipe)
            self.with_options(recipe["options"])
            return recipe["kind"] in self.max_items and shape.num_bytes > 0
        except (ValueError, LookupError, TypeError, AttributeError, InvalidRequest):
            return False

    def _recipe(self, kind: Kind, **more: object) -> str:
        return json.dumps({"kind": kind, "options": self.options, **more}, sort_keys=True)

    def _plan(self, size: Size, num_frames: int, recipe: str) -> MediaPlan:
        shape = UnitShape(num_frames, size[1], size[0], 0, recipe=recipe)

        def cut(frames: Iterator[Image]) -> Iterator[Pixels]:
            pixels = np.empty((num_frames, shape.height, shape.width, 3), np.uint8)
            for target in pixels:
                target[:] = np.asarray(self.resized(next(frames), size))
            yield pixels

        return MediaPlan(Layout(("", ""), (shape,)), cut)


def kind_of(shape: UnitShape) -> Kind:
    kind: Kind = json.loads(shape.recipe)["kind"]
    return kind


def _within(size: Size, max_pixels: int) -> Size:
    scale = min(1, math.sqrt(max_pixels / math.prod(size)))
    return max(1, int(size[0] * scale)), max(1, int(size[1] * scale))


def _check_option(name: str, value: object, defaults: Mapping[str, Any]) -> None:
    """A switch may be turned off, and a count lowered. A minimum may rise to its maximum."""
    default = defaults[name]
    if isinstance(default, bool) and value is False:
        return
    if isinstance(default, dict) and isinstance(value, dict) and value.keys() == default.keys():
        numbers, limits = list(value.values()), list(default.values())
    else:
        numbers, limits = [value], [default, defaults.get(name.replace("min", "max"))]
    most = max((limit for limit in limits if type(limit) is int), default=0)
    if not all(type(number) is int and 0 < number <= most for number in numbers):
        raise option_error(
            name,
            f"a request may only lower this server's {json.dumps(default)}; to raise it, give "
            "every service --mm-processor-kwargs",
        )
