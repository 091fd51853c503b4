"""The pictures that the checks use. They are drawn, so no file is needed."""

import random

from PIL import Image, ImageDraw, ImageFont


def shapes(size: tuple[int, int], seed: int = 0) -> Image.Image:
    """Coloured shapes with no symmetry, so that any mix-up of places or colours shows."""
    rng = random.Random(seed)

    def colour() -> tuple[int, ...]:
        return tuple(rng.randrange(256) for _ in "RGB")

    image = Image.new("RGB", size, colour())
    draw = ImageDraw.Draw(image)
    for _ in range(24):
        xs, ys = (sorted(rng.randrange(side) for _ in "ab") for side in size)
        shape = rng.choice([draw.ellipse, draw.rectangle])
        shape((xs[0], ys[0], xs[1], ys[1]), fill=colour(), outline=colour(), width=3)
    return image


def sign(text: str) -> Image.Image:
    image = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(image).text((40, 40), text, "black", ImageFont.load_default(48))
    return image
