"""How far each resizer moves SmolVLM2-256M's log-probabilities from those with Pillow's pixels.

The model is transformers' in every column, so only the pixels differ.

The images are three photos and a screenshot.
"""

from dataclasses import replace
from urllib.request import urlopen

import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks import ratios, sides
from chiasm_loadtest import pictures
from tests.support.photos import photo
from tests.support.references import SmolVlmReference, continued
from tests.support.towers import cut, family_of

ANSWER_TOKENS = 24
LONGEST_EDGE = 1024  # up to five tiles, so that a run takes minutes
OPTIONS = {"size": {"longest_edge": LONGEST_EDGE}}


def images():
    """Three photos, and a screenshot full of text."""
    url = pictures.screenshot("resizers", (1920, 1080), 0)
    with urlopen(url) as file:
        screen = Image.open(file).convert("RGB")
    return [*map(photo, ("chelsea", "coffee", "rocket")), screen]


def our_pixels(rules, image):
    """As transformers' model takes them: [1, tiles, 3, height, width], from -1 to 1."""
    tiles = np.concatenate([pixels for _, pixels in cut(rules.plan_image(image.size), image)])
    return (torch.tensor(tiles).permute(0, 3, 1, 2)[None] / 255 - 0.5) / 0.5


def compare(reference, torchvision, rules, image):
    """For each resizer: its pixels' largest difference, and at each step of Pillow's greedy answer
    the change in that token's log-probability and whether the token is still the likeliest."""
    inputs = reference.inputs(("user", image, "Describe this picture."), **OPTIONS)
    exact = inputs["pixel_values"]
    output = reference.model.generate(
        **inputs,
        max_new_tokens=ANSWER_TOKENS,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    expected = torch.cat(output.logits).log_softmax(-1)
    answer = output.sequences[0, -len(expected) :]
    for pixels in (
        our_pixels(rules, image),
        torchvision([image], return_tensors="pt", **OPTIONS)["pixel_values"],
    ):
        logits = reference.model(output.sequences, pixel_values=pixels).logits
        found = continued(logits, answer)
        changes = (found - expected).gather(1, answer[:, None]).abs().flatten()
        yield float((pixels - exact).abs().max()) * 127.5, changes, found.argmax(-1) == answer


def main():
    folder = sides.model_folder()
    reference = SmolVlmReference(folder)
    torchvision = transformers.SmolVLMImageProcessor.from_pretrained(folder)
    rules = replace(family_of(folder).media.with_options(OPTIONS), resizer="fast")
    results = [list(compare(reference, torchvision, rules, image)) for image in images()]
    ratios.heading("Pixels from", "Most levels off", "Mean change", "Largest", "Same top token")
    names = ("Chiasm's fast resizer", "transformers' torchvision processor")
    for name, column in zip(names, zip(*results, strict=True), strict=True):
        levels, changes, same = zip(*column, strict=True)
        changes, same = torch.cat(changes), torch.cat(same)
        print(
            f"| {name} | {max(levels):.0f} | {changes.mean():.4f} | {changes.max():.4f} "
            f"| {int(same.sum())} of {len(same)} |"
        )


if __name__ == "__main__":
    main()
