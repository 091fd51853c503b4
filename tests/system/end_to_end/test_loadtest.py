"""The load test, and vLLM's, against the real services."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import chiasm
from tests.support.processes import flags, run_chiasm

pytestmark = [pytest.mark.slow, pytest.mark.engine]


def loadtest(stack, folder, **options):
    run = run_chiasm("loadtest", *flags(url=stack.url, output=folder / "ours.json", **options))
    assert run.returncode == 0, run.stdout + run.stderr
    return json.loads((folder / "ours.json").read_text())


@pytest.mark.parametrize(
    ("scenario", "options", "hit_rate"),
    [
        ("repeats", {"requests": 10}, 8 / 10),
        ("chat", {"requests": 4}, 3 / 4),
        ("mixed", {"requests": 2}, 0),
        ("documents", {"requests": 1}, 0),
        ("video", {"requests": 1}, 0),
        # 4 x 3 tiles and an overview, of which the second request changes two.
        ("screenshots", {"requests": 2, "detail": "auto"}, 11 / 26),
    ],
)
def test_each_scenario_meets_the_cache_as_it_should(
    tiny_stack, tmp_path, scenario, options, hit_rate
):
    stack, options = tiny_stack("smolvlm"), {"detail": "low", "concurrency": 1} | options
    with stack.growth("chiasm_tokens_total", kind="completion") as generated:
        figures = loadtest(stack, tmp_path, scenario=scenario, output_tokens=3, **options)
        assert figures["total_output_tokens"] == generated() == 3 * options["requests"]
    assert figures["unit_hit_rate"] == pytest.approx(hit_rate)
    assert figures["mean_stage_ms"]["encode"] > 0
    services = {"gateway", "preprocessor", "encoder", "decoder", "decoder's engine"}
    assert figures["memory_bytes"].keys() - {"preprocessor's workers"} == services
    first = figures["requests"][0]["server_timing"]
    assert all(first[f"{stage}-work"] > 0 for stage in ("preprocess", "encode", "prefill"))
    assert first["prefill-work"] <= first["prefill"]  # the wait for the encoder is not work
    assert (figures["url"], figures["server_version"]) == (f"{stack.url}/v1", chiasm.__version__)
    assert ("text_only" in figures) == (scenario == "mixed")


@pytest.mark.large
def test_vllm_bench_serve_runs_unmodified_and_has_our_names(tiny_stack, tmp_path):
    stack = tiny_stack("smolvlm")
    options = flags(
        base_url=stack.url,
        model=stack.model,
        backend="openai-chat",
        endpoint="/v1/chat/completions",
        dataset_name="random-mm",
        random_input_len=32,
        random_output_len=8,
        random_mm_bucket_config="{(64, 64, 1): 1}",
        num_prompts=4,
        ignore_eos=True,
        percentile_metrics="ttft,tpot,itl,e2el",
        save_result=True,
        result_filename=tmp_path / "theirs.json",
    )
    subprocess.run([Path(sys.executable).with_name("vllm"), "bench", "serve", *options], check=True)
    theirs = json.loads((tmp_path / "theirs.json").read_text())
    ours = loadtest(stack, tmp_path, requests=4, output_tokens=8, detail="low")

    for name in ("completed", "failed", "total_output_tokens", "model_id"):
        assert ours[name] == theirs[name]
    assert {name for name in theirs if name.endswith(("_ms", "put"))} <= ours.keys()
