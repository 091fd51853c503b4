"""Sound files, against the tones that were written into them."""

import numpy as np
import pytest

from chiasm.preprocessor.formats.sounds import read_sound
from chiasm.runtime.errors import InvalidRequest
from tests.support.clips import Video
from tests.support.photos import file_of, noise
from tests.support.recordings import FORMATS, recording

RATE = 16000
PITCHES = [440, 1000, 2500, 3000, 700, 1800]


def tones(num_channels, rate, seconds=2):
    times = np.arange(seconds * rate) / rate
    return [0.6 * np.sin(2 * np.pi * pitch * times) for pitch in PITCHES[:num_channels]]


@pytest.mark.parametrize(
    ("format", "rate", "num_channels"),
    [(format, 48000, 2) for format in FORMATS]
    + [("wav", 8000, 1), ("wav", 96000, 6), ("mp3", 44100, 1), ("m4a", 22050, 1)],
)
def test_each_channel_is_heard_at_its_pitch_and_share(format, rate, num_channels):
    samples = read_sound(recording(tones(num_channels, rate), rate, format), RATE, 3 * RATE)
    assert len(samples) / RATE == pytest.approx(2, abs=0.08)
    amplitudes = np.abs(np.fft.rfft(samples[RATE // 2 :][:RATE])) * 2 / RATE  # one for each hertz
    pitches = PITCHES[:num_channels]
    assert amplitudes[pitches] == pytest.approx(0.6 / num_channels, rel=0.06)
    assert np.delete(amplitudes, pitches).max() < 0.02


def test_a_tone_too_high_for_the_models_rate_leaves_no_lower_one():
    whistle = np.sin(2 * np.pi * 15000 * np.arange(48000) / 48000) / 2
    assert np.abs(read_sound(recording([whistle], 48000), RATE, RATE)[100:-100]).max() < 0.01


def test_the_limit_holds_for_a_file_that_states_no_duration():
    file = recording(tones(1, 48000, seconds=4), 48000, "Chrome's webm")
    with pytest.raises(InvalidRequest, match="longer than the limit of 3 seconds"):
        read_sound(file, RATE, 3 * RATE)


@pytest.mark.parametrize(
    ("file", "complaint"),
    [
        (b"", "not audio"),
        (file_of(noise((20, 20))), "not audio"),
        (b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.mp3\n#EXT-X-ENDLIST\n", "not audio"),
        (Video.noise((64, 64), 2, fps=1).file, "no audio track"),
    ],
    ids=["empty", "picture", "playlist", "silent film"],
)
def test_what_is_no_sound_is_named(file, complaint):
    with pytest.raises(InvalidRequest, match=complaint):
        read_sound(file, RATE, RATE)
