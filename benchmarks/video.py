"""Eight frames from a clip of one minute and from one of ten, on one core.

The clips are H.264 at 640x360. A long one costs more only for reading its frames' times.
"""

import os
import time
from io import BytesIO

import av
import numpy as np

from benchmarks import ratios
from chiasm.preprocessor.formats.videos import VideoFile
from tests.support.photos import photo

ROUNDS, FPS, FRAMES = 5, 30, 8


def clip(minutes, key_interval):
    """A pan across a photo at 640x360, in H.264. Ten seconds of it are encoded, and repeated."""
    scene, piece, whole = np.asarray(photo("astronaut", (940, 360))), BytesIO(), BytesIO()
    with av.open(piece, "w", format="mp4") as container:
        options = {"g": str(key_interval), "sc_threshold": "0"}
        stream = container.add_stream("libx264", rate=FPS, options=options)
        stream.width, stream.height = 640, 360
        for left in range(10 * FPS):
            frame = av.VideoFrame.from_ndarray(scene[:, left : left + 640].copy(), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    with av.open(whole, "w", format="mp4") as container:
        for number in range(6 * minutes):
            with av.open(BytesIO(piece.getvalue())) as source:
                if not number:
                    stream = container.add_stream_from_template(source.streams.video[0])
                for packet in filter(lambda packet: packet.size, source.demux()):
                    shift = int(10 * number / packet.time_base)
                    packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                    packet.stream = stream
                    container.mux(packet)
    return whole.getvalue()


def seconds(file):
    """As a preprocessor does it: once to plan, and once to cut."""
    began, key = time.process_time(), os.urandom(8)
    count = VideoFile(file, 10**7, key).clip.num_frames
    list(VideoFile(file, 10**7, key).frames(np.linspace(0, count - 1, FRAMES, dtype=int).tolist()))
    return time.process_time() - began


def main():
    print(ratios.processor())
    ratios.heading("Key frames", "Ten minutes, s", "One minute, s", "Ratio")
    for key_interval in (300, 60):
        files = [clip(minutes, key_interval) for minutes in (10, 1)]
        long, short = zip(*[list(map(seconds, files)) for _ in range(ROUNDS)], strict=True)
        ratios.row(f"Every {key_interval // FPS} s", long, short)


if __name__ == "__main__":
    main()
