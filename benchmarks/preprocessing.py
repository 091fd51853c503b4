"""A 1080p JPEG to each family's tower input on one core, against transformers' processors.

Theirs is the default one, which uses torchvision. Our time includes the hashes for the cache.
Decoding the JPEG costs both sides the same, and Kimi-K2.5 does not resize an image of this size.
"""

from dataclasses import replace
from io import BytesIO

import torch
import transformers
from PIL import Image

from benchmarks import ratios
from chiasm.models.native.aria.media import AriaRules
from chiasm.models.native.kimi.media import KimiK25Rules, KimiVlRules
from chiasm.models.native.qwen.media import IMAGE_AREAS, QwenRules
from chiasm.models.native.smolvlm.media import SmolVlmRules
from chiasm.preprocessor.workers.jobs import DecodeJob, DecodeOptions
from tests.support.photos import file_of, photo

ROUNDS = 15


def families():
    """Our rules and transformers' torchvision processor, both with the published settings."""
    smolvlm = {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}}
    kimi = {"patch_size": 14, "size": {"max_height": 512, "max_width": 512}}
    return {
        "SmolVLM2-256M": (
            SmolVlmRules.parse(smolvlm, tile_rows=64),
            transformers.SmolVLMImageProcessor(**smolvlm),
        ),
        "Kimi-VL": (
            KimiVlRules(patch_size=14, merge_side=2, max_patches=4096),
            transformers.Kimi_K25ImageProcessor(max_patches=4096, **kimi),
        ),
        "Kimi-K2.5": (
            KimiK25Rules(patch_size=14, merge_side=2, max_patches=16384),
            transformers.Kimi_K25ImageProcessor(max_patches=16384, **kimi),
        ),
        "Aria": (
            AriaRules(980, 336, split=False, patch_size=14, rows_by_crop_size={980: 256}),
            transformers.AriaImageProcessor(max_image_size=980, min_image_size=336),
        ),
        "Qwen3-VL and Qwen3.5": (
            QwenRules.parse({}, {}, step=32, usual_rows=16384),
            transformers.Qwen2VLImageProcessor(patch_size=16, merge_size=2, size=IMAGE_AREAS),
        ),
    }


def milliseconds(work, kept_blocks):
    """The second of two runs, with so many freed blocks in Pillow's cache."""
    Image.core.set_blocks_max(kept_blocks)
    work()
    return 1000 * ratios.timed(work)


def compare(name, rules, processor, file, our_blocks):
    def ours(resizer):
        """As a worker does it, with each unit's hash."""
        options = DecodeOptions("image", replace(rules, resizer=resizer), 10**8)
        job = DecodeJob(options, options.open(file)[0].layout, "fingerprint", "")
        return milliseconds(lambda: list(job(file)), our_blocks)

    def theirs():
        return milliseconds(lambda: processor([Image.open(BytesIO(file))], return_tensors="pt"), 0)

    rounds = [(theirs(), ours("fast"), ours("pillow")) for _ in range(ROUNDS)]
    torchvision, fast, pillow = zip(*rounds, strict=True)
    ratios.row(name, torchvision, fast, ratios.spread(pillow))


def main():
    torch.set_num_threads(1)
    file = file_of(photo("astronaut", (1920, 1080)), "JPEG", quality=90)
    our_blocks = Image.core.get_blocks_max()
    print(ratios.processor())
    ratios.heading("Family", "transformers, ms", "Chiasm, ms", "Ratio", "--resizer pillow, ms")
    for name, (rules, processor) in families().items():
        compare(name, rules, processor, file, our_blocks)
    decoding = [milliseconds(lambda: Image.open(BytesIO(file)).load(), 0) for _ in range(ROUNDS)]
    print(f"\nOn each side, decoding the JPEG takes {ratios.spread(decoding)} ms.")


if __name__ == "__main__":
    main()
