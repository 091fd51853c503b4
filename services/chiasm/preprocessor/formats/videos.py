"""A video file's frames, by time. Only one decoded frame is held at a time."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from io import BytesIO
from itertools import count
from typing import NoReturn

import av
from av.container import InputContainer
from cachetools import LRUCache
from PIL.Image import Image

from chiasm.models.media import Clip
from chiasm.preprocessor.formats.display import Display
from chiasm.preprocessor.formats.images import check_pixels
from chiasm.preprocessor.formats.timeline import Timeline, read_timeline
from chiasm.runtime.errors import InvalidRequest

ACCEPTED = "MP4, MOV, WebM, MKV, AVI, MPEG-TS, MPEG-PS, FLV, WMV, GIF, or raw H.264 or HEVC"
CODECS = (
    *("h264", "hevc", "vp8", "vp9", "av1", "libdav1d", "mpeg4", "mpeg2video", "mpeg1video"),
    *("mjpeg", "prores", "gif", "flv", "h263", "msmpeg4", "wmv1", "wmv2", "wmv3", "vc1"),
)
# Playlists and scripts make FFmpeg open other files and URLs, so only plain containers are read,
# and they are allowed no protocol.
RESTRICTIONS = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,asf,gif,h264,hevc",
    "protocol_whitelist": "none",
    "codec_whitelist": ",".join(CODECS),
}
# A neighbour stands in for a frame that cannot be decoded, if it is this near in either measure.
MAX_UNDECODABLE_FRAMES = 16
MAX_UNDECODABLE_S = 2

_last_read: LRUCache[bytes, Timeline] = LRUCache(1)


class FalseKeyFrame(Exception):
    """Decoding cannot begin at a packet that the file says it can."""


class VideoFile:
    """Opening reads the packets' times and decodes one frame, which carries the rotation."""

    def __init__(self, file: bytes, max_pixels: int, key: bytes = b"") -> None:
        """With a `key`, the timeline is kept for the next job, which is often of the same file."""
        self._file = file
        self._max_pixels = max_pixels
        with self._open() as container:
            stream = _picture_stream(container)
            self._timeline = timeline = _last_read.get(key) or read_timeline(container, stream)
            if key:
                _last_read[key] = timeline
            self._display = Display(stream.sample_aspect_ratio, max_pixels)
        self.clip = Clip(next(self.frames([0])).size, timeline.num_frames, timeline.fps)

    def frames(self, indices: Sequence[int]) -> Iterator[Image]:
        """Yields the frame shown at `index / clip.fps` seconds for each of the sorted indices."""
        wanted = deque(map(self._timeline.place_of, indices))
        try:
            yield from self._pick(wanted, skipping=self._timeline.is_ordered)
        except FalseKeyFrame:
            yield from self._pick(wanted, skipping=False)

    def _pick(self, wanted: deque[int], *, skipping: bool) -> Iterator[Image]:
        """Takes each place off `wanted` once its frame has been yielded."""
        with self._open() as container:
            decoded = self._decode(container, wanted, skipping)
            frame = earlier = None
            while wanted:
                while frame is None or frame.pts < wanted[0]:
                    if (following := next(decoded, None)) is None:
                        break
                    earlier, frame = frame, following
                yield self._display.show(self._nearest(wanted[0], earlier, frame))
                wanted.popleft()

    def _decode(
        self, container: InputContainer, wanted: deque[int], skipping: bool
    ) -> Iterator[av.VideoFrame]:
        """Frames with their places as `pts`, from the key frame before each wanted one. An MP4's
        index leads there; in other files the packets on the way are read, but not decoded."""
        timeline, stream = self._timeline, _picture_stream(container)
        counted, goal, start, awaited = count(), None, int(timeline.key_packets[0]), None

        def read(first: int) -> Iterator[tuple[int, av.Packet]]:
            return enumerate((packet for packet in container.demux(stream) if packet.size), first)

        def decode(packet: av.Packet | None) -> Iterator[av.VideoFrame]:
            nonlocal awaited
            frames = []
            with suppress(av.FFmpegError):  # skip a damaged packet, as a player does
                frames = stream.codec_context.decode(packet)
            for frame in frames:
                if not timeline.is_ordered:
                    frame.pts = next(counted)
                if frame.pts is None or frame.pts < (awaited or 0):
                    continue
                if awaited is not None and (frame.pts != awaited or not frame.key_frame):
                    raise FalseKeyFrame
                awaited = None
                yield frame

        packets = read(0)
        while numbered := next(packets, None):
            number, packet = numbered
            if skipping and number and goal != wanted[0]:
                goal = wanted[0]
                if (key := timeline.key_packet_before(goal)) > max(number, start):
                    stream.codec_context.flush_buffers()
                    start, awaited = key, int(timeline.places[key])
                    if "mov" in container.format.name:
                        container.seek(int(timeline.ticks[key]), stream=stream)
                        packets = read(key)
                        continue
            if number == start and awaited is not None and packet.pts != timeline.ticks[start]:
                raise FalseKeyFrame
            if number >= start or not number:  # the first may hold the codec's settings
                packet.pts = int(timeline.places[number]) if number >= start else -1
                packet.dts = None
                yield from decode(packet)
        yield from decode(None)
        if awaited is not None:
            raise FalseKeyFrame

    def _nearest(self, place: int, *frames: av.VideoFrame | None) -> av.VideoFrame:
        times = self._timeline.times
        if known := [frame for frame in frames if frame is not None]:
            frame = min(known, key=lambda frame: abs(frame.pts - place))
            gap, gap_s = (
                abs(frame.pts - place),
                times[min(frame.pts, len(times) - 1)] - times[place],
            )
            is_near = gap <= MAX_UNDECODABLE_FRAMES or abs(gap_s) <= MAX_UNDECODABLE_S
            if is_near and gap <= len(times) // 4:
                return frame
        raise ValueError(f"its frames at {times[place]:.1f} seconds cannot be decoded")

    def _open(self) -> InputContainer:
        try:
            container = av.open(
                BytesIO(self._file),
                "r",
                options=RESTRICTIONS | {"max_pixels": str(min(self._max_pixels, 2**31 - 1))},
                io_open=_refuse_other_files,
                metadata_errors="ignore",
            )
        except av.FFmpegError:
            raise _invalid(f"The file is damaged, or is not a video. Send {ACCEPTED}.") from None
        try:
            codec = _picture_stream(container).codec_context
            if codec is None or codec.name not in CODECS:
                raise _invalid("The video's codec is not supported. Send H.264, HEVC, VP9 or AV1.")
            check_pixels((codec.width, codec.height), self._max_pixels)
            codec.thread_count = 1  # each thread would hold frames of its own
        except InvalidRequest:
            container.close()
            raise
        return container


def _picture_stream(container: InputContainer) -> av.VideoStream:
    for stream in container.streams.video:
        if not stream.disposition & av.stream.Disposition.attached_pic:  # cover art
            return stream
    raise _invalid("The file has no video track.")


def _refuse_other_files(*_: object) -> NoReturn:
    raise _invalid("The video refers to another file.")


def _invalid(message: str) -> InvalidRequest:
    return InvalidRequest(message, code="invalid_video")
