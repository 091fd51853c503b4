"""A video file, as upright RGB frames. Only one decoded frame is held at a time."""

from collections.abc import Iterator, Sequence
from io import BytesIO
from typing import NoReturn

import av
from av.container import InputContainer
from PIL.Image import Image

from chiasm.errors import InvalidRequest
from chiasm.models.media import Clip
from chiasm.preprocessor.decoding.images import check_pixels

ACCEPTED = "MP4, MOV, WebM, MKV, AVI, MPEG-TS or GIF"
# Playlists and scripts make FFmpeg open other files and URLs, so only plain containers are read,
# and they are allowed no protocol.
RESTRICTIONS = {
    "format_whitelist": "mov,matroska,avi,mpegts,gif",
    "protocol_whitelist": "none",
    "codec_whitelist": "h264,hevc,vp8,vp9,av1,libdav1d,mpeg4,mpeg2video,mjpeg,prores,gif",
}
MAX_SOURCE_FRAMES = 1_000_000
DEFAULT_FPS = 25  # for a single frame with no rate
# A clip cut out of a longer one may begin with a few frames that cannot be decoded.
MAX_UNDECODABLE_FRAMES = 16


class VideoFile:
    """Opening counts the packets and decodes one frame, which carries the rotation."""

    def __init__(self, file: bytes, max_pixels: int) -> None:
        self._file = file
        self._max_pixels = max_pixels
        with self._open() as container:
            self._num_frames, fps = _count_frames(container)
        self.clip = Clip(next(self.frames([0])).size, self._num_frames, fps)

    def frames(self, indices: Sequence[int]) -> Iterator[Image]:
        """`indices` ascend."""
        with self._open() as container:
            decoded = container.decode(_picture_stream(container))
            frame, position = None, -1
            for index in indices:
                while position < index and (following := next(decoded, None)):
                    frame, position = following, position + 1
                tolerance = min(MAX_UNDECODABLE_FRAMES, self._num_frames // 4)
                if frame is None or index - position > tolerance:
                    raise ValueError(f"it ends after {position + 1} of {self._num_frames} frames")
                yield frame.to_image().rotate(frame.rotation, expand=True)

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
            if codec is None or codec.name not in RESTRICTIONS["codec_whitelist"].split(","):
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


def _count_frames(container: InputContainer) -> tuple[int, float]:
    """Counted and measured, because recordings from browsers declare neither length nor rate."""
    stream = _picture_stream(container)
    num_packets, num_frames, first, last = 0, 0, float("inf"), float("-inf")
    for packet in container.demux(stream):
        num_packets += bool(packet.size)
        if packet.size and not packet.is_discard:
            num_frames += 1
            if packet.pts is not None:
                first, last = min(first, packet.pts), max(last, packet.pts)
        if num_packets > MAX_SOURCE_FRAMES:
            raise _invalid(f"The video has more than {MAX_SOURCE_FRAMES:,} frames.")
    if "mov" in container.format.name and num_packets == num_frames < stream.frames:
        raise ValueError(f"it ends after {num_packets} of {stream.frames} frames")
    declared = float(stream.average_rate or 0)
    if last <= first or not stream.time_base:
        return num_frames, declared or DEFAULT_FPS
    measured = (num_frames - 1) / float((last - first) * stream.time_base)
    return num_frames, declared if 0.9 < declared / measured < 1.1 else measured


def _refuse_other_files(*_: object) -> NoReturn:
    raise _invalid("The video refers to another file.")


def _invalid(message: str) -> InvalidRequest:
    return InvalidRequest(message, code="invalid_video")
