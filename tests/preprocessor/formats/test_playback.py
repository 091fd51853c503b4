"""A clip reaches the model as a player shows it."""

import struct
from fractions import Fraction
from io import BytesIO

import av
import numpy as np
import pytest

from chiasm.preprocessor.formats.videos import VideoFile
from tests.support.clips import Video
from tests.support.photos import noise

MAX_PIXELS = 10**7


def numbered(number):
    """Ten stripes, which spell the number in binary."""
    bits = (number >> np.arange(10) & 1).astype(np.uint8) * 255
    return av.VideoFrame.from_ndarray(np.tile(bits.repeat(16), (32, 1)), "gray")


def number_of(image):
    return int((np.asarray(image.convert("L"))[16, 8::16] > 127) @ (1 << np.arange(10)))


def write(frames, times_ms, format="mp4", codec="libx264", options=None, **settings):
    buffer = BytesIO()
    with av.open(buffer, "w", format=format) as container:
        stream = container.add_stream(codec, rate=25, options=options or {})
        stream.time_base = stream.codec_context.time_base = Fraction(1, 1000)
        stream.width, stream.height = frames[0].width, frames[0].height
        for name, value in settings.items():
            setattr(stream.codec_context, name, value)
        for frame, ms in zip(frames, times_ms, strict=True):
            frame.pts, frame.time_base = ms, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return buffer.getvalue()


def counting(numbers, format="mp4", x264="keyint=50:scenecut=0"):
    """At 25 frames a second."""
    frames = list(map(numbered, numbers))
    return write(frames, range(0, 40 * len(frames), 40), format, options={"x264-params": x264})


def shown(file, indices):
    return list(map(number_of, VideoFile(file, MAX_PIXELS).frames(indices)))


def packet_starts(file):
    with av.open(BytesIO(file)) as container:
        return [packet.pos for packet in container.demux(video=0) if packet.size]


@pytest.mark.parametrize("format", ["mp4", "matroska"])
def test_a_screen_recording_is_read_by_time(format):
    times_ms = [*range(0, 2000, 40), 2000, 8000, 14000, 20000]
    file = write(list(map(numbered, range(54))), times_ms, format, options={"bf": "0"})
    clip = VideoFile(file, MAX_PIXELS).clip
    assert clip.duration_s == pytest.approx(20, abs=0.1)
    seconds = [0, 1, 3, 7.9, 8, 13, 19]
    assert shown(file, [round(s * clip.fps) for s in seconds]) == [0, 25, 50, 50, 51, 51, 52]


@pytest.mark.parametrize("format", ["mp4", "mpegts", "matroska", "avi", "h264"])
@pytest.mark.parametrize(
    "x264", ["scenecut=0", "open-gop=1:scenecut=0", "intra-refresh=1:bframes=0"]
)
def test_skipping_to_key_frames_gives_the_very_frames(format, x264):
    file = counting(range(300), format, f"keyint=50:{x264}")
    for indices in ([0, 49, 50, 51, 148, 149, 150, 299], [99, 99, 249], [297]):
        assert shown(file, indices) == indices


def test_frames_between_those_wanted_are_not_decoded():
    file = bytearray(counting(range(300), x264="keyint=50:scenecut=0:bframes=0"))
    video, decoded = VideoFile(bytes(file), MAX_PIXELS), []
    decode = video._decode
    video._decode = lambda *args: (decoded.append(f.pts) or f for f in decode(*args))
    assert list(map(number_of, video.frames([2, 252]))) == [2, 252]
    assert decoded == [0, 1, 2, 250, 251, 252]


def test_a_segment_begins_at_its_first_key_frame():
    file = counting(range(300), "mpegts")
    segment = file[packet_starts(file)[10] :]
    assert VideoFile(segment, MAX_PIXELS).clip.num_frames == 250
    assert shown(segment, [0, 100, 249]) == [50, 150, 299]


def test_joined_segments_follow_each_other():
    file = b"".join(counting(range(first, first + 75), "mpegts") for first in (0, 75, 150))
    assert VideoFile(file, MAX_PIXELS).clip.duration_s == pytest.approx(9)
    assert shown(file, [0, 74, 75, 160, 224]) == [0, 74, 75, 160, 224]


def test_small_damage_is_passed_over_and_large_damage_is_refused():
    def damaged(lost):
        file = bytearray(whole)
        for start in packet_starts(whole)[lost]:
            file[start : start + 4] = b"\xff" * 4
        return bytes(file)

    whole = counting(range(600), x264="keyint=50:scenecut=0:bframes=0")
    first, middle, last = shown(damaged(slice(149, 150)), [0, 149, 599])
    assert (first, abs(middle - 149), last) == (0, 1, 599)
    with pytest.raises(ValueError, match=r"at 12\.0 seconds cannot be decoded"):
        shown(damaged(slice(100, 500)), [0, 300])


def test_pixels_that_are_not_square():
    file = write([numbered(5)], [0], sample_aspect_ratio=Fraction(2))
    assert VideoFile(file, MAX_PIXELS).clip.size == (320, 32)


@pytest.mark.parametrize(
    ("a", "b", "c", "d"),
    [(-1, 0, 0, 1), (1, 0, 0, -1), (0, 1, 1, 0), (0, -1, -1, 0), (0, 1, -1, 0)],
)
def test_the_whole_display_matrix(a, b, c, d):
    """ISO 14496-12 shows the point (p, q) at (ap + cq, bp + dq)."""
    stored = noise((96, 64))
    file = Video.of([stored] * 3, 3).file
    start = file.index(b"tkhd") + 44
    matrix = struct.pack(">5i", *(n << 16 for n in (a, b, 0, c, d)))
    q, p = np.indices((64, 96))
    x, y = a * p + c * q, b * p + d * q
    expected = np.zeros((np.ptp(y) + 1, np.ptp(x) + 1, 3))
    expected[y - y.min(), x - x.min()] = np.asarray(stored)
    (frame,) = VideoFile(file[:start] + matrix + file[start + 20 :], MAX_PIXELS).frames([1])
    assert np.abs(np.asarray(frame) - expected).mean() < 10


def pq(light):
    power = (light * 203 / 10000) ** (2610 / 16384)
    return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)


def hlg(light):
    scene = light * 0.265  # so that paper is 75% of the signal
    logarithm = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), logarithm)


@pytest.mark.parametrize(("number", "curve"), [(16, pq), (18, hlg)])
def test_hdr_keeps_its_colours_and_its_highlights(number, curve):
    """The signals are made as BT.2100 and BT.2408 say, with paper at 1."""
    colours = np.array([[200, 40, 40], [40, 170, 60], [40, 60, 200], [128, 128, 128]])
    to_2020 = np.array(
        [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]
    )
    light = np.vstack([((colours / 255 + 0.055) / 1.055) ** 2.4 @ to_2020.T, [[1] * 3, [3] * 3]])
    red, green, blue = curve(light).T
    luma = 0.2627 * red + 0.678 * green + 0.0593 * blue
    planes = [
        64 + 876 * luma,
        512 + 896 * (blue - luma) / 1.8814,
        512 + 896 * (red - luma) / 1.4746,
    ]
    frame = av.VideoFrame(192, 64, "yuv420p10le")
    for plane, values in zip(frame.planes, planes, strict=True):
        rows = np.zeros((plane.height, plane.line_size // 2), "<u2")
        rows[:, : plane.width] = values.round().repeat(plane.width // 6)
        plane.update(rows.tobytes())
    tags = {"color_primaries": 9, "color_trc": number, "colorspace": 9, "color_range": 1}
    file = write([frame], [0], options={"qp": "1"}, pix_fmt="yuv420p10le", **tags)
    (image,) = VideoFile(file, MAX_PIXELS).frames([0])
    *bars, paper, highlight = np.asarray(image, int)[32, 16::32]
    assert np.abs(bars - colours).max() <= 6
    assert 215 < paper.min() < highlight.min() - 10
