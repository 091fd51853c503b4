"""Sound files."""

from io import BytesIO

import av
import numpy as np

from tests.support.photos import data_url

# The container, the codec and its options, as phones, browsers and recorders write them.
FORMATS = {
    "wav": ("wav", "pcm_s16le", {}),
    "24-bit wav": ("wav", "pcm_s24le", {}),
    "flac": ("flac", "flac", {}),
    "mp3": ("mp3", "libmp3lame", {}),
    "ogg": ("ogg", "libopus", {}),
    "m4a": ("ipod", "aac", {}),
    "Safari's mp4": ("mp4", "aac", {"movflags": "frag_keyframe+empty_moov"}),
    "Chrome's webm": ("webm", "libopus", {"live": "1"}),  # it has no duration
}


def recording(channels, rate, format="wav"):
    """Takes an array of [channels, samples], from -1 to 1."""
    container, codec, options = FORMATS[format]
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(channels)]
    with av.open(file := BytesIO(), "w", container, options=options) as writer:
        stream = writer.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.array(channels, np.float32), "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        writer.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def audio_url(file):
    return {"type": "audio_url", "audio_url": {"url": data_url(file, "audio/x-any")}}
