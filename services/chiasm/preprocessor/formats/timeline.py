"""When each of a video's frames is shown, from its packets alone."""

from dataclasses import dataclass
from itertools import islice
from operator import attrgetter

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from chiasm.runtime.errors import InvalidRequest

MAX_SOURCE_FRAMES = 1_000_000
MAX_DURATION_S = 7 * 24 * 3600
DEFAULT_FPS = 25  # for frames with neither times nor a rate
# Models count frames at a steady rate, so an unsteady clip is read as if filmed at this one.
STEADY_FPS = 30
# Files of these formats can be joined end to end, and each piece keeps its own clock.
JOINABLE = ("mpegts", "mpeg")
MAX_STEP_S = 10  # FFmpeg, too, takes a longer step in such a file for a join
HIDDEN = -1
PACKET_FIELDS = attrgetter("size", "pts", "dts", "duration", "is_keyframe", "is_discard")


@dataclass(frozen=True)
class Timeline:
    """A video's frames and packets. A frame's "place" is its index in presentation order, counted
    from the first key frame."""

    times: NDArray[np.float64]  # by place, in seconds from the first
    places: NDArray[np.int64]  # by packet; HIDDEN for one that is not shown
    key_packets: NDArray[np.int64]  # those from which decoding can begin
    ticks: NDArray[np.float64]  # by packet: its pts as the file has it
    is_ordered: bool  # False if the packets lack times, so that only decoding gives their order
    fps: float
    num_frames: int  # the clip's length in frames at `fps`
    is_steady: bool  # whether the file has a constant frame rate

    def place_of(self, index: int) -> int:
        """The frame that is on the screen at `index / fps` seconds."""
        if self.is_steady:
            return index
        return int(np.searchsorted(self.times, index / self.fps + 1e-6, "right")) - 1

    def key_packet_before(self, place: int) -> int:
        usable = np.flatnonzero(self.places[self.key_packets] <= place)
        return int(self.key_packets[usable[-1] if usable.size else 0])


def read_timeline(container: InputContainer, stream: av.VideoStream) -> Timeline:
    """Reads the timeline from the packets, since browsers' recordings declare no length or rate."""
    rows = _read_packets(container, stream).T
    shown_at, decoded_at, lengths = rows[:3] * float(stream.time_base or np.nan)
    is_key, is_hidden = rows[3:]
    if "mov" in container.format.name and not is_hidden.any() and len(is_key) < stream.frames:
        raise ValueError(f"it ends after {len(is_key)} of {stream.frames} frames")
    declared = float(stream.average_rate or 0)
    is_ordered = not np.isnan(shown_at).any()
    if container.format.name == "avi":  # AVI stores only decoding times
        shown_at, is_ordered = decoded_at, not stream.codec_context.has_b_frames
    if not is_ordered:
        counted = np.arange(len(is_key)) / float(stream.codec_context.framerate or DEFAULT_FPS)
        shown_at = counted if np.isnan(decoded_at).any() else decoded_at
    if container.format.name in JOINABLE:
        shown_at = _on_one_clock(shown_at, decoded_at)

    # A recorder's segment may begin with frames that depend on the segment before it.
    key_packets = np.flatnonzero(is_key) if is_key.any() else np.zeros(1, np.int64)
    first = key_packets[0]
    shown = np.flatnonzero((is_hidden == 0) & (shown_at >= shown_at[first]))
    shown = shown[shown >= first]
    if not shown.size:
        raise ValueError("it shows no frame")
    shown = shown[np.argsort(shown_at[shown], kind="stable")]
    places = np.full(len(is_key), HIDDEN)
    places[shown] = np.arange(len(shown))
    times = shown_at[shown] - shown_at[shown[0]]
    # The frames that an edit hides at the start are decoded for the sake of those that follow.
    later_keys = key_packets[shown_at[key_packets] >= shown_at[shown[0]]]
    later_keys = later_keys[places[later_keys] != HIDDEN]
    starts = np.union1d([first], later_keys)
    rate = _rate(times, np.nan_to_num(lengths[shown[-1]]), declared)
    return Timeline(times, places, starts, rows[0].copy(), is_ordered, *rate)


def _read_packets(container: InputContainer, stream: av.VideoStream) -> NDArray[np.float64]:
    """A row for each packet: three times in the stream's ticks, or NaN, and two flags."""
    # Demux ends with an empty packet.
    packets = islice(container.demux(stream), MAX_SOURCE_FRAMES + 2)
    row = np.dtype((np.float64, 6))
    fields = np.asarray(np.fromiter(map(PACKET_FIELDS, packets), row), np.float64)
    if len(fields) > MAX_SOURCE_FRAMES + 1:
        raise _invalid(f"has more than {MAX_SOURCE_FRAMES:,} frames")
    if not (rows := fields[fields[:, 0] > 0, 1:]).size:
        raise ValueError("it has no frames")
    return rows


def _on_one_clock(
    shown_at: NDArray[np.float64], decoded_at: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Moves each joined piece to the end of the one before it."""
    steps = np.diff(decoded_at)
    is_join = (steps < 0) | (steps > MAX_STEP_S)
    usual = steps[(steps > 0) & ~is_join]
    gap_s = float(np.median(usual)) if usual.size else 1 / DEFAULT_FPS
    end, pieces = 0.0, []
    for piece in np.split(shown_at, np.flatnonzero(is_join) + 1):
        pieces.append(piece - piece.min() + end)
        end = pieces[-1].max() + gap_s
    return np.concatenate(pieces)


def _rate(times: NDArray[np.float64], last_s: float, declared: float) -> tuple[float, int, bool]:
    """The rate, the number of frames at that rate, and whether those are the file's own."""
    if not times[-1]:
        return declared or DEFAULT_FPS, len(times), True
    measured = (len(times) - 1) / float(times[-1])
    fps = declared if 0.9 < declared / measured < 1.1 else measured
    for steady in (fps, measured):
        drift = np.abs(times * steady - np.arange(len(times))).max()
        if drift < 0.5 and last_s * steady < 2.5:
            return steady, len(times), True
    duration_s = times[-1] + (last_s or float(np.median(np.diff(times))))
    if duration_s > MAX_DURATION_S:
        raise _invalid(f"lasts {duration_s / 3600:,.0f} hours by its timestamps")
    return STEADY_FPS, int(np.ceil(max(duration_s * STEADY_FPS, 1))), False


def _invalid(problem: str) -> InvalidRequest:
    return InvalidRequest(f"The video {problem}.", code="invalid_video")
