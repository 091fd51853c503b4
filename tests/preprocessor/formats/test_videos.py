import socket
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from transformers import SmolVLMVideoProcessor
from transformers.video_utils import VideoMetadata

from chiasm.models.media import Clip
from chiasm.preprocessor.formats.videos import VideoFile
from chiasm.preprocessor.workers.jobs import DecodeOptions
from chiasm.runtime.errors import InvalidRequest
from tests.support.clips import Video
from tests.support.photos import noise
from tests.support.towers import family_of

MAX_PIXELS = 10**7


def distance(a, b):
    return np.abs(np.asarray(a, float) - np.asarray(b, float)).mean()


@pytest.mark.parametrize(
    ("format", "codec"),
    [
        ("mp4", "libx264"),
        ("mov", "libx265"),
        ("mp4", "libsvtav1"),
        ("webm", "libvpx-vp9"),
        ("matroska", "libx264"),
        ("avi", "mpeg4"),
        ("mpegts", "libx264"),
        ("gif", "gif"),
        ("avi", "libx264"),
        ("h264", "libx264"),
        ("hevc", "libx265"),
        ("vob", "mpeg2video"),
        ("flv", "libx264"),
        ("asf", "wmv2"),
    ],
)
def test_each_container_gives_the_asked_frames(format, codec):
    video = VideoFile(Video.noise((96, 64), 20, 10, format=format, codec=codec).file, MAX_PIXELS)
    assert video.clip == Clip((96, 64), 20, pytest.approx(10))
    indices = [0, 7, 19]
    for index, frame in zip(indices, video.frames(indices), strict=True):
        assert min(range(20), key=lambda seed: distance(frame, noise((96, 64), seed))) == index


def test_a_live_recording_that_declares_no_length():
    file = Video.noise((96, 64), 30, 15, format="webm", codec="libvpx", live="1").file
    assert VideoFile(file, MAX_PIXELS).clip == Clip((96, 64), 30, pytest.approx(15, rel=0.01))


@pytest.mark.parametrize("degrees", [90, 180, -90])
def test_a_phones_rotation_is_applied(degrees):
    upright = noise((64, 96))
    # The display matrix says how far to turn the stored frame anticlockwise.
    stored = Image.fromarray(np.rot90(np.asarray(upright), -degrees // 90))
    video = VideoFile(Video.of([stored] * 3, 3, rotation=degrees).file, MAX_PIXELS)
    assert video.clip.size == (64, 96)
    assert distance(next(video.frames([1])), upright) < 15


@given(st.integers(1, 20_000), st.sampled_from([0.5, 1, 12, 24, 30000 / 1001, 60]))
def test_smolvlm_samples_the_frames_that_transformers_does(tiny, num_frames, fps):
    processor = SmolVLMVideoProcessor(num_frames=64, fps=1)
    expected = processor.sample_frames(
        VideoMetadata(num_frames, fps=fps, duration=num_frames / fps)
    )
    plan = family_of(tiny("smolvlm")).media.plan_video(Clip((64, 64), num_frames, fps))
    assert list(plan.frame_indices) == expected.tolist()


def test_limits_on_frames_and_pixels(tiny):
    rules, file = family_of(tiny("kimi-k2.5")).media, Video.noise((96, 64), 20, 2).file
    with pytest.raises(InvalidRequest, match=r"take 20 frames .* limit is 8"):
        DecodeOptions("video", rules, MAX_PIXELS, 8).open(file)
    plan, _ = DecodeOptions("video", rules.with_options({"max_frames": 8}), MAX_PIXELS, 8).open(
        file
    )
    assert plan.frame_indices == (0, 3, 5, 8, 11, 14, 16, 19)
    with pytest.raises(InvalidRequest, match="limit is 6,000 pixels"):
        VideoFile(file, 6000)


def test_a_cut_file_is_not_taken_for_a_shorter_clip():
    file = Video.noise((96, 64), 40, 10, movflags="frag_keyframe+empty_moov").file
    assert VideoFile(file, MAX_PIXELS).clip.num_frames == 40
    whole = Video.noise((96, 64), 40, 10).file
    with pytest.raises(InvalidRequest, match="damaged"):
        VideoFile(whole[: len(whole) // 2], MAX_PIXELS)


def test_playlists_open_no_file_and_no_url(tmp_path, monkeypatch):
    (tmp_path / "private.ts").write_bytes(Video.noise((96, 64), 5, 5, format="mpegts").file)
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        hls = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
        for playlist in [
            "ffconcat version 1.0\nfile private.ts\n",
            hls.format(tmp_path / "private.ts"),
            hls.format(url),
        ]:
            with pytest.raises(InvalidRequest, match="not a video"):
                VideoFile(playlist.encode(), MAX_PIXELS)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_memory_does_not_grow_with_a_clips_length(tmp_path):
    script = (
        "import sys; from chiasm.preprocessor.formats.videos import VideoFile\n"
        "video = VideoFile(open(sys.argv[1], 'rb').read(), 10**7)\n"
        "assert sum(1 for _ in video.frames(range(0, video.clip.num_frames, 5)))\n"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    peaks_kib = []
    for num_frames in (20, 600):  # decoded, the longer is 400 MB
        (tmp_path / "clip").write_bytes(
            Video.of([noise((640, 360))] * num_frames, 30, codec="mpeg4").file
        )
        peaks_kib.append(
            int(subprocess.check_output([sys.executable, "-c", script, tmp_path / "clip"]))
        )
    assert peaks_kib[1] - peaks_kib[0] < 20_000
