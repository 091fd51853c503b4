"""A small Qwen3-VL as an embedder and as a reranker of images, against transformers."""

import json
import os
import subprocess
import sys

import pytest
import torch

from chiasm.runtime.settings import DEFAULT_MODEL
from tests.support.checkpoints import write_checkpoint
from tests.support.documents import file_part, pdf
from tests.support.photos import image_part, noise, user
from tests.support.processes import Serve, run_chiasm
from tests.support.references import REFERENCES
from tests.support.replies import error_of
from tests.system.end_to_end.test_examples import EXAMPLES
from tests.system.search.test_text import assert_close

pytestmark = [pytest.mark.engine, pytest.mark.models, pytest.mark.slow]

# They need no resizing, in which vLLM's processor would differ from the reference's Pillow.
PAGES = [noise((256 + 32 * seed, 256), seed) for seed in range(3)]
IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
FRAME = "<|im_start|>user\nTask: {}\nQuery: {}\nPage: {}<|im_end|>\n<|im_start|>assistant"
TEMPLATE = FRAME.format(
    '{{ instruction | default("Find it.") }}',
    *(
        f'{{{{ (messages | selectattr("role", "eq", "{role}") | first).content }}}}'
        for role in ("query", "document")
    ),
)
# As vLLM's documentation has it for Qwen's rerankers. The tiny vocabulary has no "yes".
HEAD = {
    "architectures": ["Qwen3VLForSequenceClassification"],
    "classifier_from_token": ["n", "y"],
    "is_original_qwen3_reranker": True,
}


@pytest.fixture(scope="module", params=["native", pytest.param("vllm", marks=pytest.mark.large)])
def stack(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    model = write_checkpoint("qwen3-vl", folder / "model")
    matryoshka = {"is_matryoshka": True}
    models = [
        {"id": "embed", "runner": "pooling", "hf_overrides": matryoshka},
        {"id": "rerank", "runner": "pooling", "hf_overrides": HEAD, "chat_template": TEMPLATE},
    ]
    models = [own | {"model": str(model), "served_model_name": own["id"]} for own in models]
    models.append({"id": "chat", "model": DEFAULT_MODEL})
    (folder / "m.json").write_text(json.dumps({"models": models}))
    options = {"resizer": "pillow", "max_model_len": 2048, "encoder_impl": request.param}
    with Serve("embed", models=folder / "m.json", **options) as serve:
        serve.reference = REFERENCES["qwen3-vl"](model)
        yield serve.wait_ready()


def last_state(stack, text, images):
    inputs = stack.reference.processor(text=text, images=images or None, return_tensors="pt")
    return stack.reference.model.model(**inputs).last_hidden_state[0, -1]


def embedded(stack, text, *images, system="", dimensions=None):
    opening = f"<|im_start|>system\n{system}<|im_end|>\n" if system else ""
    state = last_state(stack, f"{opening}<|im_start|>user\n{text}<|im_end|>\n", list(images))
    return torch.nn.functional.normalize(state[:dimensions], dim=0).numpy()


def scored(stack, query, page, *images, task="Find it."):
    logits = stack.reference.model.lm_head(
        last_state(stack, FRAME.format(task, query, page), list(images))
    )
    no, yes = stack.reference.processor.tokenizer.convert_tokens_to_ids(["n", "y"])
    return (logits[yes] - logits[no]).sigmoid().item()


def embed(stack, **body):
    reply = stack.http.post("/v1/embeddings", json={"model": "embed"} | body)
    assert reply.is_success, reply.text
    return [item["embedding"] for item in reply.json()["data"]]


def rerank(stack, query, documents, **more):
    body = {"model": "rerank", "query": query, "documents": documents} | more
    return stack.http.post("/v2/rerank", json=body)


def scores_of(reply):
    assert reply.is_success, reply.text
    return [r["relevance_score"] for r in sorted(reply.json()["results"], key=lambda r: r["index"])]


def test_images_are_embedded_in_each_vendors_form(stack):
    expected = [embedded(stack, IMAGE, page) for page in PAGES]
    assert abs(expected[0] - expected[1]).max() > 0.01
    parts = list(map(image_part, PAGES))
    assert_close(
        embed(stack, input=[{"image": part["image_url"]["url"]} for part in parts]), expected
    )
    assert_close(embed(stack, input=[[user(page)] for page in PAGES]), expected)
    assert_close(embed(stack, input=[{"content": [part]} for part in parts]), expected)
    vectors = embed(stack, messages=[user(PAGES[0], "A")], instruction="Look.", dimensions=8)
    assert_close(vectors, [embedded(stack, f"{IMAGE}A", PAGES[0], system="Look.", dimensions=8)])


def test_a_pdfs_pages_are_embedded_one_by_one(stack):
    file = pdf("One", "Two", size=(200, 150))
    first, second = embed(stack, input=[file_part(file, pages=n, detail="low") for n in "12"])
    assert abs(torch.tensor(first) - torch.tensor(second)).max() > 1e-3
    assert_close(
        embed(stack, input=[file_part(pdf("Two", size=(200, 150)), detail="low")]), [second]
    )


def test_known_pages_are_reranked_for_a_new_query_with_no_encoding(stack):
    documents = [*({"content": [image_part(page)]} for page in PAGES), "No picture"]
    for query, task in (("A cat?", {}), ("A dog?", {"task": "Judge."})):
        reply = rerank(stack, query, documents, instruction=task.get("task"))
        expected = [scored(stack, query, IMAGE, page, **task) for page in PAGES]
        assert_close(scores_of(reply), [*expected, scored(stack, query, "No picture", **task)])
    assert "cached-units;desc=3, encoded-units;desc=0" in reply.headers["server-timing"]


def test_truncation_keeps_the_template_and_the_image(stack):
    document = {"content": [image_part(PAGES[0]), {"type": "text", "text": "~" * 3000}]}
    assert error_of(rerank(stack, "A", ["B", document]))["param"] == "documents[1]"
    bare = rerank(stack, "A", [image_part(PAGES[0])]).json()["usage"]["prompt_tokens"]
    reply = rerank(stack, "A", [document], truncate_prompt_tokens=bare + 5)
    assert_close(scores_of(reply), [scored(stack, "A", IMAGE + "~" * 5, PAGES[0])])


def test_a_bad_file_is_named_and_a_typed_placeholder_is_text(stack):
    error = error_of(rerank(stack, "A", [image_part(PAGES[0]), {"image": "data:;base64,AAAA"}]))
    assert error["param"] == "documents[1].image"
    assert len(scores_of(rerank(stack, IMAGE, [image_part(PAGES[0]), IMAGE]))) == 2


def test_the_example_finds_a_page_and_answers_from_it(stack, tmp_path):
    """Random weights choose the page, so the test asks them too. Real ones read it."""
    question, pages = "What word is written on the page?", {}
    for name, words in {"a.pdf": ["Apple", "Tiger", "River"], "b.pdf": ["Candle", "Moon"]}.items():
        (tmp_path / name).write_bytes(pdf(*words, size=(220, 160)))
        for number, word in enumerate(words, 1):
            part = file_part(pdf(word, size=(220, 160)), detail="low")
            pages[f"({name}, page {number})", word] = part
    (query,), vectors = embed(stack, input=question), embed(stack, input=list(pages.values()))
    order = (torch.tensor(vectors) @ torch.tensor(query)).topk(3).indices
    nearest = [list(pages)[n] for n in order]
    scores = scores_of(rerank(stack, question, [pages[page] for page in nearest]))
    place, word = nearest[scores.index(max(scores))]

    command = [sys.executable, EXAMPLES / "search_documents.py", question, "a.pdf", "b.pdf"]
    variables = os.environ | {"CHIASM_URL": stack.url}
    answer = subprocess.check_output(command, cwd=tmp_path, env=variables, text=True)
    assert answer.endswith(f"{place}\n")
    assert word.lower() in answer.lower()


@pytest.mark.parametrize("model", ["embed", "rerank"])
def test_verify_passes(stack, model):
    done = run_chiasm("verify", "--url", stack.url, "--served-model-name", model, "--no-sight")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "inline embedding" in done.stdout
