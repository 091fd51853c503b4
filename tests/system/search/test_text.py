"""A published embedder and a published reranker at one URL, against transformers."""

import json
import subprocess

import cohere
import numpy as np
import pytest
import torch
import transformers
from langchain_openai import OpenAIEmbeddings

from tests.support import manual
from tests.support.processes import Serve, run_chiasm
from tests.support.replies import CHAT, HELLO, error_of

pytestmark = [pytest.mark.engine, pytest.mark.models]

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
TEXTS = [
    "New York is famous for its museums.",
    "Berlin has 3.5 million inhabitants, on 892 km².",
    "Naïve 图片",
]
LONG = " ".join(f"Unbelievably, sentence {n} goes on." for n in range(400))


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    models = [{"model": model} for model in (EMBEDDER, RERANKER)]
    (file := tmp_path_factory.mktemp("search") / "m.json").write_text(
        json.dumps({"models": models})
    )
    with Serve(EMBEDDER, models=file) as serve:
        yield serve.wait_ready()


def embedded(texts, side="right", **options):
    """As its model card does it: the mean over the tokens, at unit length."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(EMBEDDER, truncation_side=side)
    inputs = tokenizer(texts, padding=True, return_tensors="pt", **options)
    with torch.no_grad():
        states = transformers.AutoModel.from_pretrained(EMBEDDER)(**inputs).last_hidden_state
    sums = (states * inputs.attention_mask[..., None]).sum(1)
    return torch.nn.functional.normalize(sums).numpy(), inputs.attention_mask.sum().item()


def scored(queries, texts, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(RERANKER)
    inputs = tokenizer(queries, texts, padding=True, return_tensors="pt", **options)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(RERANKER)
    with torch.no_grad():
        return model(**inputs).logits[:, 0].numpy()


def assert_close(actual, expected):
    print(f"largest error: {np.abs(np.array(actual) - expected).max():.1e}")
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)


def embed(stack, given, **extra):
    reply = stack.client.embeddings.create(model=EMBEDDER, input=given, extra_body=extra)
    return [item.embedding for item in reply.data]


@pytest.mark.parametrize("form", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_embeddings_match_in_order(stack, form):
    texts = [*TEXTS, *(f"Text number {n}. " * (n % 7 + 1) for n in range(150))]
    reply = stack.client.embeddings.create(model=EMBEDDER, input=texts, **form)
    expected, num_tokens = embedded(texts)
    assert [item.index for item in reply.data] == list(range(len(texts)))
    assert_close([item.embedding for item in reply.data], expected)
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == num_tokens


def test_every_form_of_one_text(stack):
    ids = transformers.AutoTokenizer.from_pretrained(EMBEDDER)(QUERY).input_ids
    for given in (QUERY, [{"text": QUERY}], ids, [ids]):
        assert_close(embed(stack, given), embedded([QUERY])[0])
    client = OpenAIEmbeddings(
        model=EMBEDDER, base_url=f"{stack.url}/v1", api_key="none", check_embedding_ctx_length=False
    )
    assert_close(client.embed_documents(TEXTS), embedded(TEXTS)[0])


def test_a_typed_special_token_is_text(stack):
    assert_close(embed(stack, "a [SEP] b"), embedded(["a [SEP] b"], split_special_tokens=True)[0])


def test_a_long_text_is_refused_by_its_index_or_cut_as_asked(stack):
    error = error_of(stack.http.post("/v1/embeddings", json={"input": ["a", LONG]}))
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input[1]")
    assert "the limit is 256" in error["message"]
    for asked, length in ((-1, 256), (9, 9), (9999, 256)):
        expected, _ = embedded([LONG, "a"], truncation=True, max_length=length)
        assert_close(embed(stack, [LONG, "a"], truncate_prompt_tokens=asked), expected)
    ending = embed(stack, LONG, truncate_prompt_tokens=7, truncation_side="left")
    assert_close(ending, embedded([LONG], "left", truncation=True, max_length=7)[0])


def test_coheres_client_reranks(stack):
    expected = scored([QUERY] * 3, TEXTS)
    for kind in (cohere.ClientV2, cohere.Client):
        client = kind("none", base_url=stack.url)
        results = client.rerank(model=RERANKER, query=QUERY, documents=TEXTS, top_n=2).results
        assert [result.index for result in results] == [1, np.argsort(expected)[1]]
        assert_close([result.relevance_score for result in results], np.sort(expected)[:0:-1])


def test_scores_of_pairs_in_each_spelling(stack):
    queries = [QUERY, "What is in New York?", "Berlin"]
    for first, second in (("queries", "documents"), ("text_1", "text_2"), ("data_1", "data_2")):
        reply = stack.http.post("/score", json={"model": RERANKER, first: queries, second: TEXTS})
        assert_close([item["score"] for item in reply.json()["data"]], scored(queries, TEXTS))


def test_a_long_document_is_cut_and_the_query_kept(stack):
    def rerank(**more):
        body = {"model": RERANKER, "query": QUERY, "documents": [{"text": LONG}]}
        return stack.http.post("/rerank", json=body | more)

    assert error_of(rerank())["param"] == "documents[0]"
    # The query and the special tokens are 10.
    for asked, length in (({"truncate_prompt_tokens": -1}, 512), ({"max_tokens_per_doc": 20}, 30)):
        (result,) = rerank(**asked).json()["results"]
        expected = scored([QUERY], [LONG], truncation="only_second", max_length=length)
        assert_close([result["relevance_score"]], expected)
        assert result["document"] == {"text": LONG}


def test_an_embedder_reranks_by_cosine(stack):
    body = {"model": EMBEDDER, "queries": QUERY, "items": TEXTS}
    scores = [item["score"] for item in stack.http.post("/v1/score", json=body).json()["data"]]
    assert_close(scores, embedded(TEXTS)[0] @ embedded([QUERY])[0][0])


@pytest.mark.parametrize(
    ("route", "body", "complaint"),
    [
        (CHAT, {"messages": HELLO}, "It serves /v1/embeddings, /rerank"),
        ("/v1/embeddings", {"model": RERANKER, "input": "a"}, "It serves /rerank"),
        ("/v1/embeddings", {"input": []}, "from 1 to 2048"),
        ("/v1/embeddings", {"input": ["a", ""]}, "input[1]: It is empty"),
        ("/v1/embeddings", {"input": ["a", 3.5]}, "input[1]"),
        ("/v1/embeddings", {"input": [[1], [99999]]}, "input[1]: Token ids"),
        ("/v1/embeddings", {"input": [{"image": "data:,"}]}, "does not take image"),
        ("/v1/embeddings", {"input": "a", "dimensions": 8}, "Matryoshka"),
        ("/v1/embeddings", {"input": "a", "input_type": "query"}, "input_type is not supported"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "the limit is 2"),
        ("/score", {"queries": ["a", "b"], "documents": TEXTS}, "one for each document"),
        ("/rerank", {"query": "a", "documents": [{"title": "b"}]}, "documents[0]"),
        (
            "/rerank",
            {"model": RERANKER, "query": "a", "documents": ["b"], "instruction": "c"},
            "--chat-template",
        ),
    ],
)
def test_a_mistake_is_named(stack, route, body, complaint):
    assert complaint in error_of(stack.http.post(route, json=body))["message"]


def test_they_need_no_encoder_and_are_counted(stack):
    assert "encoder of" not in stack.log
    assert [model.task for model in stack.client.models.list()] == ["embed", "classify"]
    embed(stack, "a")
    with stack.growth("chiasm_tenant_tokens_total", kind="prompt", model=EMBEDDER) as tokens:
        embed(stack, TEXTS)
        assert tokens() == embedded(TEXTS)[1]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["ask", "verify"])
@pytest.mark.parametrize("model", [EMBEDDER, RERANKER])
def test_the_charts_own_tests_pass(stack, command, model):
    done = run_chiasm(command, "--url", stack.url, "--served-model-name", model)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.large
def test_late_interaction_sums_each_query_tokens_best_match():
    with Serve(EMBEDDER, pooler_config='{"task": "token_embed"}') as stack:
        reply = stack.wait_ready().http.post("/score", json={"queries": QUERY, "documents": TEXTS})
    tokenizer = transformers.AutoTokenizer.from_pretrained(EMBEDDER)
    model = transformers.AutoModel.from_pretrained(EMBEDDER).requires_grad_(False)
    query, *documents = (
        torch.nn.functional.normalize(model(**tokenizer(t, return_tensors="pt"))[0][0])
        for t in (QUERY, *TEXTS)
    )
    expected = np.array([(query @ rows.T).amax(1).sum() for rows in documents])
    assert_close([item["score"] for item in reply.json()["data"]], expected)


def test_the_manuals_rerank_request(stack):
    command = manual.block("sh", "documents.md", "/v1/rerank").replace(manual.URL, stack.url)
    command = command.replace('"rerank"', f'"{RERANKER}"')
    (best,) = json.loads(subprocess.check_output(f"no_proxy=* {command}", shell=True))["results"]
    assert best["index"] == scored(["Who signed?"] * 2, ["A text", "Another"]).argmax()
