"""`chiasm verify --url`, on real deployments: sound ones, and one whose encoder is at fault."""

import json
import os

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.processes import Serve, run_chiasm

pytestmark = [pytest.mark.engine, pytest.mark.slow]

PATHS = ["cached prefix", "cached embedding", "inline embedding", "batched", "second turn"]
PATHS += ["streaming", "schema", "tool"]
# In every process, as sitecustomize. It passes the check at start, whose batch is small.
LEAKY_KERNEL = """
import sys
if "encoder" in sys.orig_argv:
    from chiasm.models.native.layers import attention
    def leaky(query, key, value, *segments):
        if len(query) > 400:
            segments = [attention.Segments.of([len(x)], x.device) for x in (query, key)]
        return attention.sdpa(query, key, value, *segments)
    attention.KERNELS["sdpa"] = leaky
"""


@pytest.fixture
def verify(tmp_path):
    def run(stack, *arguments):
        """The names of the checks, by their results."""
        file = tmp_path / "report.json"
        done = run_chiasm("verify", "--url", stack.wait_ready().url, "--json", file, *arguments)
        print(done.stdout)
        results = {"pass": [], "fail": [], "skip": [], "info": []}
        for check in json.loads(file.read_text())["checks"]:
            results[check["result"]].append(check["name"])
        assert done.returncode == bool(results["fail"])
        return results

    return run


@pytest.mark.large
@pytest.mark.parametrize(
    "model", ["HuggingFaceTB/SmolVLM2-256M-Video-Instruct", "ibm-granite/granite-docling-258M"]
)
def test_real_weights_pass(verify, model):
    with Serve(model, max_model_len=2048) as stack:
        assert verify(stack)["pass"] == ["sight", *PATHS]
        assert stack.metric("chiasm_decoder_units_total", origin="inline") == 1


def test_random_weights_a_leaky_kernel_and_other_weights(verify, tiny, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(LEAKY_KERNEL)
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    other = write_checkpoint("qwen3-vl", tmp_path / "other", seed=1)
    options = {"max_model_len": 4096, "max_batch_patches": 8192}
    with Serve(tiny("qwen3-vl"), **options) as sound, Serve(other, env, **options) as faulty:
        assert verify(sound)["fail"] == ["sight"]
        assert verify(sound, "--no-sight", "--against", sound.url)["fail"] == []
        failed = verify(faulty, "--no-sight", "--against", sound.url)["fail"]
    assert "batched" in failed
    assert failed[-3:] == ["against: text", "against: an image", "against: two turns"]
