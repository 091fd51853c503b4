"""A 1080p JPEG to a tower's input on one core, against transformers' two processors."""

import cProfile
import pstats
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
    our_blocks = Image.core.get_blocks_max()

    def milliseconds(name):
        """The second of two runs. Only our side has Pillow's block cache, as in real use."""
        Image.core.set_blocks_max(our_blocks * (name == "Chiasm"))
        sides[name]()
        return 1000 * ratios.timed(sides[name])

    rounds = [list(map(milliseconds, sides)) for _ in range(ROUNDS)]
    ours, *others = zip(*rounds, strict=True)
    print(ratios.processor())
    ratios.heading("transformers' processor", "Theirs, ms", "Chiasm, ms", "Ratio")
    for name, theirs in zip(list(sides)[1:], others, strict=True):
        ratios.row(name, theirs, ours)

    with cProfile.Profile() as profile:
        sides["Chiasm"]()
    steps = pstats.Stats(profile).get_stats_profile()
    for name, step in sorted(steps.func_profiles.items(), key=lambda item: -item[1].tottime)[:3]:
        print(f"{step.tottime / steps.total_tt:.0%} of our time is in {name}")


if __name__ == "__main__":
    main()
