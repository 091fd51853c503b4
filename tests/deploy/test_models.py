"""The chart's `models`."""

import pytest

from chiasm.gateway.fleet.models_file import gateway_models
from chiasm.wire.discovery.sources import SPEC
from tests.support.chart import EVERYTHING_ON, accepted, helm, of_kind, render

pytestmark = pytest.mark.kubernetes

ONE = {"model": {"servedNames": ["chat"], "trustRemoteCode": True, "dtype": "float16"}}
DEFAULT = {"id": "default"}
NEXT = {"id": "next", "revision": "c" * 40, "weight": 0, "gatewayFlags": {"max_images": 0}}
OCR = {"id": "ocr", "name": "team/ocr", "decoder": {"withEncoder": False, "gpu": {"count": 0}}}
TEXT = {"id": "text", "name": "team/text", "textOnly": True}


def workloads(*models):
    documents = render(values=ONE | {"models": models})
    return {name: d["spec"] for name, d in of_kind(documents, "Deployment").items()}


def settings_of(workload):
    return accepted(workload["template"]["spec"]["containers"][0])


def test_adding_a_model_or_changing_a_weight_restarts_nothing():
    alone, listed = workloads(), workloads(DEFAULT)
    assert [name for name in alone if alone[name] != listed[name]] == ["gateway"]
    assert listed.items() <= workloads(TEXT, DEFAULT | {"weight": 9}, NEXT, OCR).items()
    assert "redis" not in workloads(TEXT)
    assert workloads(TEXT).items() <= workloads(TEXT, OCR).items()


def test_another_model_inherits_no_name_and_no_trust():
    found = workloads(NEXT, OCR)
    same, other = settings_of(found["next-decoder"]), settings_of(found["ocr-decoder"])
    assert (same.served_model_name, same.trust_remote_code) == (["chat"], True)
    assert (other.served_model_name, other.trust_remote_code) == ([], False)
    assert (other.model, other.dtype) == ("team/ocr", "float16")
    assert (other.decoder_device, other.with_encoder) == ("cpu", False)
    assert (same.decoder_device, same.with_encoder) == ("cuda", True)


def test_the_gateway_finds_each_models_own_pods_and_no_others():
    documents = render(values=ONE | {"models": [DEFAULT, NEXT, OCR, TEXT]})
    pools = {name: d["spec"] for name, d in of_kind(documents, "Deployment").items()}

    def picked(selector):
        labels = {name: pool["template"]["metadata"]["labels"] for name, pool in pools.items()}
        return [name for name in pools if selector.items() <= labels[name].items()]

    def behind(peers):
        name = SPEC.fullmatch(*peers)["host"].split(".")[0].removeprefix("chiasm-")
        return picked(of_kind(documents, "Service")[name]["spec"]["selector"])

    assert all(picked(pool["selector"]["matchLabels"]) == [name] for name, pool in pools.items())
    file = of_kind(documents, "ConfigMap")["models"]["data"]["models.yaml"].encode()
    listed = gateway_models(file, settings_of(pools["gateway"]))
    assert [(m.id, m.names, m.weight, behind(m.settings.decoder_peers)) for m in listed] == [
        ("default", ["chat"], 1, ["decoder"]),
        ("next", ["chat"], 0, ["next-decoder"]),
        ("ocr", ["team/ocr"], 1, ["ocr-decoder"]),
        ("text", ["team/text"], 1, ["text-decoder"]),
    ]
    assert (listed[1].settings.revision, listed[1].settings.max_images) == ("c" * 40, 0)
    assert behind(listed[2].settings.preprocessor_peers) == ["ocr-preprocessor"]
    for name, encoders in (("next", "next-decoder"), ("ocr", "ocr-encoder")):
        assert behind(settings_of(pools[f"{name}-preprocessor"]).encoder_peers) == [encoders]
    tests = [pod["spec"]["containers"][0] for pod in of_kind(documents, "Pod").values()]
    asked = sorted(accepted(container)["served_model_name"] for container in tests)
    assert asked == sorted(["chat", "team/ocr", "team/text"] * 2)


def test_each_pool_scales_on_its_own_series():
    documents = render(values=EVERYTHING_ON | {"models": [DEFAULT, OCR]})
    for name, scaler in of_kind(documents, "ScaledObject").items():
        assert scaler["spec"]["scaleTargetRef"]["name"] == f"chiasm-{name}"
        for query in (trigger["metadata"]["query"] for trigger in scaler["spec"]["triggers"]):
            variant = "ocr" if name.startswith("ocr-") else "default"
            assert (f'variant="{variant}"' in query) == (name != "gateway")


@pytest.mark.parametrize(
    ("models", "complaint"),
    [
        ([OCR, OCR], "Two models have the id ocr"),
        ([{"name": "a/b"}], "id"),
        ([{"id": "a" * 50}], "Shorten the model's id"),
        ([{"id": "a", "revison": "b"}], "revison"),
        ([{"id": "a", "decoder": {"replicaz": 2}}], "replicaz"),
        ([{"id": f"m{n}"} for n in range(5)], "gateway.memory must be at least 2300Mi"),
    ],
)
def test_a_mistake_is_named(models, complaint):
    result = helm("template chiasm", "values.yaml", {"models": models}, "--kube-version", "1.34.0")
    assert result.returncode
    assert complaint in result.stderr
