"""Video files."""

from dataclasses import dataclass
from fractions import Fraction
from io import BytesIO

import av

from tests.support.photos import data_url, noise


@dataclass
class Video:
    file: bytes
    fps: Fraction

    @classmethod
    def of(cls, frames, fps, format="mp4", codec="libx264", rotation=0, **options):
        buffer = BytesIO()
        with av.open(buffer, "w", format=format, options=options) as container:
            stream = None
            for frame in frames:
                if stream is None:
                    stream = container.add_stream(codec, rate=Fraction(fps))
                    stream.width, stream.height = frame.size
                    stream.pix_fmt = {"gif": "rgb8", "mjpeg": "yuvj420p"}.get(codec, "yuv420p")
                    if rotation:
                        stream.set_display_rotation(rotation)
                container.mux(stream.encode(av.VideoFrame.from_image(frame)))
            container.mux(stream.encode())
        return cls(buffer.getvalue(), Fraction(fps))

    @classmethod
    def noise(cls, size, num_frames, fps, **options):
        return cls.of((noise(size, seed) for seed in range(num_frames)), fps, **options)

    def frames(self):
        with av.open(BytesIO(self.file)) as container:
            return [frame.to_image() for frame in container.decode(video=0)]

    def part(self):
        return {"type": "video_url", "video_url": {"url": data_url(self.file, "video/mp4")}}
