"""A 1080p JPEG to a tower's input on one core, against transformers' two processors."""

from io import BytesIO

import torch
import transformers
from PIL import Image

from benchmarks import ratios
from chiasm.models.checkpoint import Checkpoint
from chiasm.models.registry import load_family
from chiasm.preprocessor.decoding.jobs import Cut, Recipe
from chiasm.settings import DEFAULT_MODEL
from tests.support.photos import file_of, photo

ROUNDS = 15


def main():
    torch.set_num_threads(1)
    file = file_of(photo("astronaut", (1920, 1080)), "JPEG", quality=90)
    checkpoint = Checkpoint(DEFAULT_MODEL)
    recipe = Recipe("image", load_family(checkpoint).media, 10**8)
    job = Cut(recipe, recipe.open(file)[0].layout, "fingerprint", "")

    def reference(kind):
        processor = kind.from_pretrained(checkpoint.folder)
        return lambda: processor([[Image.open(BytesIO(file))]], return_tensors="pt")

    sides = {
        "Chiasm": lambda: list(job(file)),  # with each unit's hash
        "Pillow": reference(transformers.SmolVLMImageProcessorPil),
        "torchvision": reference(transformers.SmolVLMImageProcessor),
    }
    rounds = [[1000 * ratios.timed(work) for work in sides.values()] for _ in range(ROUNDS + 1)]
    ours, *others = zip(*rounds[1:], strict=True)
    print(ratios.processor())
    ratios.heading("transformers' processor", "Theirs, ms", "Chiasm, ms", "Ratio")
    for name, theirs in zip(list(sides)[1:], others, strict=True):
        ratios.row(name, theirs, ours)


if __name__ == "__main__":
    main()
