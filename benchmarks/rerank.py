"""Reranks 20 known pages for a new query, on stock vLLM and on Chiasm.

The reranker is a Qwen3-VL with random weights: the tower of the 2B model, before a language model
of about the size of SmolVLM2-256M's.

The corpus has 60 pages of 64 tokens, and stock's cache holds 32 of them.
"""

import json
import tempfile
import time
from pathlib import Path

import httpx
import numpy as np

from benchmarks import ratios, sides
from chiasm.runtime.host.machine import num_cores
from tests.support.checkpoints import write_checkpoint
from tests.support.photos import image_part, noise
from tests.support.processes import Serve, flags
from tests.system.search.test_pages import HEAD, TEMPLATE

PAGES, ROUNDS = 20, 3
# Stock keeps a step's worth of embeddings, which is 32 of these pages.
CORPUS = [{"content": [image_part(noise((256, 256), n))]} for n in range(PAGES * ROUNDS)]
TOWER = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16}
TOWER |= {"deepstack_visual_indexes": [5, 11, 17], "out_hidden_size": 576}
LANGUAGE = {"num_hidden_layers": 30, "hidden_size": 576, "intermediate_size": 1536}
OPTIONS = {
    "runner": "pooling",
    "hf_overrides": json.dumps(HEAD),
    "mm_processor_kwargs": json.dumps({"max_pixels": 256 * 256}),
    "limit_mm_per_prompt": json.dumps({"video": 0}),
    "max_model_len": 2048,
    "max_num_batched_tokens": 2048,
}


def rerank(url, query, number):
    """Its seconds, and the scores."""
    body = {"queries": query, "documents": CORPUS[number * PAGES : (number + 1) * PAGES]}
    began = time.perf_counter()
    reply = httpx.post(f"{url}/score", json=body, timeout=900)
    assert reply.is_success, reply.text
    return time.perf_counter() - began, [item["score"] for item in reply.json()["data"]]


def see_all(url):
    for number in range(ROUNDS):
        rerank(url, "What is this?", number)


def main():
    print(ratios.processor())
    with tempfile.TemporaryDirectory() as folder:
        (template := Path(folder, "template.jinja")).write_text(TEMPLATE)
        options = OPTIONS | {"chat_template": template}
        sizes = {"vision_config": TOWER, "text_config": LANGUAGE}
        model = write_checkpoint("qwen3-vl", Path(folder, "model"), config=sizes)
        own = sides.SHARED | options | {"engine_args": " ".join(flags(**sides.MEMORY))}
        with (
            sides.StockServer(
                {"OMP_NUM_THREADS": str(num_cores())}, model=model, **options
            ) as stock,
            Serve(model, **own) as chiasm,
        ):
            for server in (stock.wait_ready(), chiasm.wait_ready()):
                see_all(server.url)
            with chiasm.growth("chiasm_encoded_units_total") as encoded:
                rounds = [
                    [rerank(s.url, f"Who signed contract {n}?", n) for s in (stock, chiasm)]
                    for n in range(ROUNDS)
                ]
                print(f"Chiasm encoded {encoded():.0f} pages.")
    ratios.heading("Work", "Stock vLLM", "Chiasm", "Ratio")
    theirs, ours = ([pair[side][0] for pair in rounds] for side in (0, 1))
    ratios.row(f"Reranking {PAGES} known pages for a new query, s", theirs, ours)
    error = max(np.abs(np.subtract(a[1], b[1])).max() for a, b in rounds)
    span = np.ptp([theirs[1] for theirs, _ in rounds])
    print(f"\nThe scores span {span:.2f}, and the two sides differ by at most {error:.1e}.")


if __name__ == "__main__":
    main()
