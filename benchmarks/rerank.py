"""Reranks 20 known pages for a new query, on stock vLLM and on Chiasm.

SmolVLM2-256M stands in for a reranker, with its real tower and its real language model. Its score
is the odds of "yes" against "no", as that of Qwen's rerankers is.
"""

import json
import tempfile
import time
from pathlib import Path

import httpx
import numpy as np

from benchmarks import ratios, sides
from chiasm.runtime.host.machine import num_cores
from tests.support.photos import image_part, noise
from tests.support.processes import Serve, flags

PAGES, ROUNDS = 20, 3
# Stock keeps a step's worth of embeddings, which is 32 of these pages.
CORPUS = [{"content": [image_part(noise((512, 512), n))]} for n in range(PAGES * ROUNDS)]
TEMPLATE = (
    '<|im_start|>User: {{ (messages | selectattr("role", "eq", "query") | first).content }}'
    '{{ (messages | selectattr("role", "eq", "document") | first).content }}'
    "Does the page answer that?<end_of_utterance>\nAssistant:"
)
HEAD = {"classifier_from_token": ["no", "yes"], "method": "from_2_way_softmax", "num_labels": 1}
OPTIONS = {
    "runner": "pooling",
    "convert": "classify",
    "hf_overrides": json.dumps(HEAD),
    "mm_processor_kwargs": json.dumps({"do_image_splitting": False}),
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
        own = sides.SHARED | options | {"engine_args": " ".join(flags(**sides.MEMORY))}
        with (
            sides.StockServer({"OMP_NUM_THREADS": str(num_cores())}, **options) as stock,
            Serve(sides.model_folder(), **own) as chiasm,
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
    print(f"\nThe scores differ by at most {error:.1e}.")


if __name__ == "__main__":
    main()
