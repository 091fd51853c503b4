"""A decoded video frame, as a player shows it."""

import math
import struct
from fractions import Fraction

import av
from PIL.Image import Image, Transpose

from chiasm.preprocessor.formats.images import check_pixels

# These are FFmpeg's expressions, of a value X from 0 to 1. Its scaler's own tone mapping either
# clips whatever is brighter than paper or turns paper grey, and takes seconds to set up.
# HDR signals, by their numbers in H.273, as light in nits (BT.2100).
NITS = {
    16: "10000*(max(X^0.012683-0.835938,0)/(18.851563-18.6875*X^0.012683))^6.277395",  # PQ
    18: "766*if(lte(X,0.5),X*X/3,(exp((X-0.559911)/0.178833)+0.284669)/12)",  # HLG, by scene light
}
# Paper is 203 nits (BT.2408). Up to half of that, light stays as it is; the rest is squeezed in.
KNEE = "st(0,(NITS)/203);if(lte(ld(0),0.5),ld(0),1-0.25/ld(0))"
BT2020 = 9  # the number of these colour primaries in H.273
BT2020_TO_SRGB = (
    "rr=1.6605:rg=-0.5876:rb=-0.0728:gr=-0.1246:gg=1.1329:gb=-0.0083:"
    "br=-0.0182:bg=-0.1006:bb=1.1187"
)
SRGB_CURVE = "if(lte(X,0.0031308),12.92*X,1.055*X^(1/2.4)-0.055)"


class Display:
    def __init__(self, pixel_aspect: Fraction | None, max_pixels: int) -> None:
        self._pixel_aspect, self._max_pixels = pixel_aspect or 1, max_pixels
        self._matrix = (1, 0, 0, 1)
        self._tone_map: tuple[object, av.filter.Graph] | None = None

    def show(self, frame: av.VideoFrame) -> Image:
        size = max(1, round(frame.width * self._pixel_aspect)), frame.height
        check_pixels(size, max(self._max_pixels, 2 * frame.width * frame.height))
        if matrix := frame.side_data.get("DISPLAYMATRIX"):
            a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
            self._matrix = a, b, c, d
        if frame.color_trc in NITS:
            frame = self._tone_mapped(frame)
        image: Image = frame.to_image()
        if image.size != size:
            image = image.resize(size)
        a, b, c, d = self._matrix
        if a * d < b * c:  # a front camera's mirror image
            image, a, b = image.transpose(Transpose.FLIP_LEFT_RIGHT), -a, -b
        return image.rotate(round(-math.degrees(math.atan2(b, a))), expand=True)

    def _tone_mapped(self, frame: av.VideoFrame) -> av.VideoFrame:
        kind = (frame.width, frame.height, frame.format.name, frame.color_trc)
        if not self._tone_map or self._tone_map[0] != kind:
            self._tone_map = kind, _tone_map(frame)
        self._tone_map[1].push(frame)
        return self._tone_map[1].pull()


def _tone_map(frame: av.VideoFrame) -> av.filter.Graph:
    graph = av.filter.Graph()
    graph.threads = 1

    def curve(expression: str) -> object:
        scaled = f"maxval*({expression.replace('X', '(val/maxval)')})"
        return graph.add("lutrgb", r=scaled, g=scaled, b=scaled)

    size = {"width": frame.width, "height": frame.height}
    graph.link_nodes(
        graph.add_buffer(**size, format=frame.format, time_base=Fraction(1)),
        graph.add("format", "gbrp16le"),
        curve(KNEE.replace("NITS", NITS[frame.color_trc])),
        graph.add("colorchannelmixer", BT2020_TO_SRGB if frame.color_primaries == BT2020 else ""),
        curve(SRGB_CURVE),
        graph.add("format", "rgb24"),
        graph.add("buffersink"),
    ).configure()
    return graph
