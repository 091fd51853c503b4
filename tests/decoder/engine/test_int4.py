import re
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.support.processes import run_chiasm


@pytest.mark.large
def test_packed_experts_map_onto_vllms_parameters(tmp_path):
    model, saved = tmp_path / "model", tmp_path / "parameters.pt"
    run_chiasm("tiny-model", "kimi-k2.5", model, "--int4", check=True)
    subprocess.run(
        [sys.executable, "-m", "tests.decoder.engine.load_int4", model, saved], check=True
    )
    result, published = torch.load(saved), load_file(model / "model-00001-of-00003.safetensors")
    parameters = result["parameters"]
    # vLLM also makes room for the scales of a quantised KV cache, which this checkpoint lacks.
    unloaded = set(parameters) - set(result["loaded"])
    assert all(re.search(r"mla_attn\.[qkv]_(scale|zero_point)$", name) for name in unloaded)

    # The ignore list leaves only the routed experts quantised.
    packed = {name.rpartition(".")[2]: name for name in parameters if "packed" in name}
    assert sorted(packed) == ["w13_weight_packed", "w2_weight_packed"]
    assert sum("packed" in name for name in parameters) == 2
    for kind in ("packed", "scale"):
        for target, sources in {"w13": ["gate_proj", "up_proj"], "w2": ["down_proj"]}.items():
            actual = parameters[packed[f"{target}_weight_packed"].replace("packed", kind)]
            for expert in range(8):
                prefix = f"language_model.model.layers.1.mlp.experts.{expert}"
                expected = torch.cat([published[f"{prefix}.{s}.weight_{kind}"] for s in sources])
                assert torch.equal(actual[expert], expected.to(actual.dtype))
