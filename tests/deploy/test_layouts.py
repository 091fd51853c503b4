"""The chart's layouts for large models: their sizes, their names and their pods' extras."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support.chart import CHART, EVERYTHING_ON, containers, helm, of_kind, pods, render
from tests.support.kubernetes import tool

pytestmark = pytest.mark.kubernetes

# The assumptions behind the rates in docs/kubernetes.md. An answer's token costs as much as five of
# a prompt's, and a preprocessor's core handles 10 images a second. An L4 is a third of an L40S.
L40S, A100, DECODER_CARD = 120, 180, 175  # TFLOP/s
ANSWER_TOKENS, ANSWER_TOKEN_COST, IMAGES_A_CORE, GATEWAY_TOKENS = 200, 5, 10, 8400
PRESETS = {  # active parameters in billions, an image's tokens and patches, the encoders' cards
    "kimi-vl": (2.8, 1050, 4200, L40S),
    "qwen3-vl": (3.3, 2040, 8160, L40S),
    "qwen3.5": (3, 2040, 8160, L40S),
    "aria": (3.5, 256, 2800, A100),
    "kimi-k2.5": (32, 2691, 10764, L40S),
    "multi-node": (32, 2691, 10764, A100),
    "data-parallel": (32, 2691, 10764, L40S),
}


@pytest.mark.parametrize("preset", PRESETS)
def test_no_pool_of_a_preset_is_slower_than_its_decoder(preset):
    parameters, tokens, patches, card = PRESETS[preset]
    documents = render(f"values-{preset}.yaml")
    resources = {name: container["resources"] for name, container in containers(documents).items()}
    replicas = {name: d["spec"]["replicas"] for name, d in of_kind(documents, "Deployment").items()}
    cards = resources["decoder"]["limits"]["nvidia.com/gpu"] * (1 if "decoder" in replicas else 2)
    request_teraflop = 2e-3 * parameters * (tokens + ANSWER_TOKENS * ANSWER_TOKEN_COST)
    image_teraflop = 27 * patches * 1152 * (8 * 1152 + 4 * 4304 + 4 * patches) / 1e12
    rates = {
        "decoder": cards * DECODER_CARD / request_teraflop,
        "encoder": replicas["encoder"] * card / image_teraflop,
        "preprocessor": replicas["preprocessor"]
        * int(resources["preprocessor"]["requests"]["cpu"])
        * IMAGES_A_CORE,
        "gateway": replicas["gateway"] * GATEWAY_TOKENS / ANSWER_TOKENS,
    }
    print(preset, {name: round(rate) for name, rate in rates.items()})
    assert min(rates, key=rates.get) == "decoder"


@pytest.mark.parametrize(("file", "serving"), [("multi-node", 1), ("data-parallel", 2)])
def test_the_decoder_service_picks_the_nodes_that_take_requests(file, serving):
    documents = render(f"values-{file}.yaml")
    selector = of_kind(documents, "Service")["decoder"]["spec"]["selector"].items()
    assert sum(selector <= pod["metadata"]["labels"].items() for pod in pods(documents)) == serving


def test_a_long_release_name_fits_a_leader_worker_set():
    result = helm(f"template {'r' * 53}", "values-multi-node.yaml", EVERYTHING_ON)
    documents = list(filter(None, yaml.safe_load_all(result.stdout)))
    (name,) = of_kind(documents, "LeaderWorkerSet")
    assert len(name) <= 51
    assert name in [
        d["spec"]["scaleTargetRef"]["name"] for d in of_kind(documents, "ScaledObject").values()
    ]


def test_labels_accounts_rdma_and_the_compile_cache_reach_the_pods():
    own = {"serviceAccountName": "mine", "podLabels": {"team": "1"}}
    decoder = own | {"rdma": {"resourceName": "rdma/ib", "count": 2}}
    documents = render(values={"gateway": own, "decoder": decoder, "model": {"cacheClaim": "m"}})
    for name in ("gateway", "decoder"):
        pod = of_kind(documents, "Deployment")[name]["spec"]["template"]
        assert (pod["spec"]["serviceAccountName"], pod["metadata"]["labels"]["team"]) == (
            "mine",
            "1",
        )
    assert "mine" in [s["name"] for s in of_kind(documents, "RoleBinding")["discovery"]["subjects"]]
    container = containers(documents)["decoder"]
    assert container["resources"]["limits"]["rdma/ib"] == 2
    assert {"name": "CHIASM_COMPILE_CACHE_DIR", "value": "/models/compiled"} in container["env"]


def test_the_prefill_pool_is_off_by_default_and_has_its_own_cards_and_parallelism():
    assert "prefill" not in json.dumps(containers(render())).lower()
    prefill = {"enabled": True, "nodes": 2, "gpu": {"count": 4, "resourceName": "a.example/gpu"}}
    documents = render("values-kimi-vl.yaml", {"prefill": prefill})
    found = containers(documents)
    settings = {
        k: {v["name"]: v.get("value") for v in c.get("env") or ()} for k, c in found.items()
    }
    assert settings["gateway"]["CHIASM_PREFILLER_PEERS"].endswith("chiasm-prefill.default:8003")
    assert [settings[name]["CHIASM_ROLE"] for name in ("decoder", "prefill")] == [
        "decode",
        "prefill",
    ]
    assert settings["prefill-worker"]["CHIASM_TENSOR_PARALLEL_SIZE"] == "4"
    assert found["prefill"]["resources"]["limits"]["a.example/gpu"] == 4
    assert "prefill" in of_kind(documents, "Service")


@pytest.mark.parametrize(
    ("decoder", "complaint"),
    [
        ({"dataParallel": 3}, "multiple of decoder.nodes"),
        ({"dataParallel": 6}, "divide the decoder's GPUs"),
        ({"engineArgs": ["--data-parallel-size", 16]}, "set decoder.dataParallel"),
        ({"podLabels": {"app.kubernetes.io/name": "x"}}, "cannot set app.kubernetes.io/name"),
    ],
)
def test_what_cannot_work_is_refused(decoder, complaint):
    assert (
        complaint in helm("template chiasm", "values-multi-node.yaml", {"decoder": decoder}).stderr
    )


def test_the_first_releases_values_alone_still_render(tmp_path):
    """As after `helm upgrade --reuse-values`, which leaves out every default that is new."""
    subprocess.run(["cp", "-r", CHART, tmp_path], check=True)
    first = Path(__file__).with_name("first-values")
    shutil.copy(first / "values.yaml", tmp_path / "chiasm")
    for file in ("values.yaml", "values-multi-node.yaml"):
        given = (first / file).read_bytes()
        command = [tool("helm"), "template", "chiasm", tmp_path / "chiasm", "-f", "-"]
        text = subprocess.check_output([*command, "--set", "image.registry=r"], input=given)
        assert containers(list(filter(None, yaml.safe_load_all(text))))["verify"]["args"] == [
            "verify",
            "--sight",
        ]
