"""Rerankers that vLLM would serve with a wrong head."""

import json

import pytest

from tests.support.processes import Service

pytestmark = [pytest.mark.engine, pytest.mark.slow]


@pytest.mark.parametrize(
    ("family", "tokens", "cause"),
    [
        ("smolvlm", ["n", "y"], "cannot make a reranker"),
        ("qwen3-vl", ["n", "yeah"], "lacks ['yeah']"),
    ],
)
def test_a_head_that_would_be_wrong_stops_the_decoder(tiny, family, tokens, cause):
    head = {"classifier_from_token": tokens, "method": "from_2_way_softmax", "num_labels": 1}
    options = {"runner": "pooling", "convert": "classify", "hf_overrides": json.dumps(head)}
    with Service("decoder", tiny(family), max_model_len=2048, **options) as decoder:
        assert decoder.process.wait(300) == 1
        assert cause in decoder.log.splitlines()[-1]
