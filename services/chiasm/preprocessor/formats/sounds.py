"""A sound file's samples, in one channel and at the model's rate."""

from collections.abc import Iterator
from io import BytesIO
from itertools import chain, groupby
from typing import NoReturn

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from chiasm.runtime.errors import InvalidRequest

ACCEPTED = "WAV, MP3, FLAC, Ogg, M4A or WebM"
# Playlists make FFmpeg open other files and URLs, so only plain containers are read, and they are
# allowed no protocol.
RESTRICTIONS = {
    "format_whitelist": "wav,w64,mp3,flac,ogg,mov,matroska,aac,amr,aiff,caf",
    "protocol_whitelist": "none",
}
MAX_DAMAGED_PACKETS = 16  # each is about 25 ms; a player skips them too


def read_sound(file: bytes, rate: int, max_samples: int) -> NDArray[np.float32]:
    pieces, count = [], 0
    with _open(file) as container:
        for piece in _mono(_frames(container), rate):
            pieces.append(piece)
            if (count := count + len(piece)) > max_samples:
                raise InvalidRequest(
                    f"The audio is longer than the limit of {max_samples // rate:,} seconds.",
                    code="audio_too_long",
                )
    if not count:
        raise _invalid("The audio has no samples.")
    samples = np.concatenate(pieces)
    if not np.isfinite(samples).all():
        raise _invalid("The audio has samples that are not numbers.")
    return samples


def _open(file: bytes) -> InputContainer:
    try:
        return av.open(
            BytesIO(file), "r", options=RESTRICTIONS, io_open=_refuse, metadata_errors="ignore"
        )
    except (av.FFmpegError, EOFError):
        raise _invalid(f"The file is damaged, or is not audio. Send {ACCEPTED}.") from None


def _frames(container: InputContainer) -> Iterator[av.AudioFrame]:
    if not container.streams.audio:
        raise _invalid("The file has no audio track.")
    num_damaged = 0
    for packet in container.demux(container.streams.audio[0]):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            if (num_damaged := num_damaged + 1) > MAX_DAMAGED_PACKETS:
                raise


def _mono(frames: Iterator[av.AudioFrame], rate: int) -> Iterator[NDArray[np.float32]]:
    """The channels' mean. FFmpeg's own mix is louder, and needs to know where each speaker is."""
    # Files that were joined may change their format midway.
    for _, alike in groupby(frames, lambda f: (f.format.name, f.layout.name, f.sample_rate)):
        resampler = av.AudioResampler("flt", rate=rate)
        for frame in chain(alike, [None]):
            for resampled in resampler.resample(frame):
                values = resampled.to_ndarray().reshape(resampled.samples, -1)
                yield values.mean(1, dtype=np.float32)


def _refuse(*_: object) -> NoReturn:
    raise _invalid("The audio refers to another file.")


def _invalid(message: str) -> InvalidRequest:
    return InvalidRequest(message, code="invalid_audio")
