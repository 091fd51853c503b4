"""Quantised language models, whose skip lists name layers as they were published."""

import json
import subprocess
import sys

import pytest
import torch

from chiasm.models import identity
from chiasm.models.checkpoint.files import Checkpoint
from chiasm.runtime.errors import StartupError
from chiasm.tools.check import check
from tests.support.parity import ask
from tests.support.photos import noise
from tests.support.processes import Serve, Service
from tests.support.quantized import METHODS, write_quantized
from tests.support.towers import family_of

FAMILIES = ["kimi-k2.5", "qwen3.5", "smolvlm"]  # vLLM sets itself up for experts only at first


def first_mlp(layer):
    return ".layers.0.mlp." in layer and "vision" not in layer


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_quantised_language_model_passes_the_check(family, method, tmp_path, capsys):
    check(str(write_quantized(family, tmp_path, method, first_mlp)), None)
    assert "tensors match" in capsys.readouterr().out


@pytest.mark.parametrize("method", METHODS)
def test_a_quantised_tower_is_refused(method, tmp_path):
    folder = write_quantized("qwen3.5", tmp_path, method, lambda layer: "merger" in layer)
    with pytest.raises(StartupError, match="2 problems"):
        check(str(folder), None)
    with pytest.raises(StartupError, match=r"vision tower .* is quantised"):
        identity.embedding_fingerprint(Checkpoint(str(folder)), family_of(folder), "float32")


@pytest.mark.engine
@pytest.mark.slow
def test_vllm_quantises_just_the_layers_that_the_checkpoint_does(tmp_path):
    cases = [(family, method) for family in FAMILIES for method in METHODS]
    folders = [write_quantized(f, tmp_path / f"{f}-{m}", m, first_mlp) for f, m in cases]
    script = ["-m", "tests.decoder.engine.list_quantized"]
    output = subprocess.check_output([sys.executable, *script, *folders], text=True)
    found = dict(zip(cases, json.loads(output.splitlines()[-1]), strict=True))
    found = {case: [n.partition(".layers.")[2] for n in names] for case, names in found.items()}
    expected = ["0.mlp.down_proj", "0.mlp.gate_up_proj"]
    assert found == dict.fromkeys(cases, expected)


@pytest.mark.engine
@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"dtype": "float16"}, marks=pytest.mark.large),
        pytest.param({"encoder_impl": "vllm"}, marks=pytest.mark.large),
    ],
    ids=str,
)
def test_int8_answers_nearly_as_the_original(reference, tmp_path, options):
    parts = [noise((260, 150)), "Describe this."]
    folder = write_quantized("qwen3-vl", tmp_path, "int8", first_mlp)
    with Serve(folder, resizer="pillow", **options) as stack:
        (choice,) = ask(stack.wait_ready(), parts).choices
    actual = torch.tensor([step.logprob for step in choice.logprobs.content])

    def mean_error():
        _, expected = reference("qwen3-vl").score(parts, choice.token_ids)
        return (actual - expected[range(len(actual)), choice.token_ids]).abs().mean()

    # Rounding changes the answer a little. The yardstick is the loss of the quantised layer.
    mlp = reference("qwen3-vl").model.model.language_model.layers[0].mlp
    with mlp.register_forward_hook(lambda module, inputs, output: 0 * output):
        without_it = mean_error()
    print(mean_error(), without_it)
    assert mean_error() < without_it / 5


@pytest.mark.engine
@pytest.mark.large
def test_a_skip_list_that_misses_a_layer_stops_the_start(tmp_path):
    path = write_quantized("qwen3-vl", tmp_path, "int8", first_mlp) / "config.json"
    config = json.loads(path.read_text())
    config["quantization_config"]["ignore"].remove("model.language_model.layers.1.mlp.down_proj")
    path.write_text(json.dumps(config))
    with Service("decoder", tmp_path) as decoder:
        assert decoder.process.wait(300) == 1
        assert "covers language_model.model.layers.1.mlp.down_proj, but" in decoder.log
