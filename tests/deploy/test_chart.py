"""What the chart renders, checked by the programs that will be given it."""

import tomllib

import pytest
import yaml

from chiasm.decoder.engine.parser import parse_engine_args
from chiasm.wire.discovery.sources import SPEC
from tests.support.chart import (
    CHART,
    EVERYTHING_ON,
    SECRETS,
    VALUES_FILES,
    accepted,
    containers,
    helm,
    of_kind,
    pods,
    render,
    variables_of,
)

pytestmark = pytest.mark.kubernetes

MIB = 2**20


@pytest.mark.parametrize("values", [{}, EVERYTHING_ON], ids=["as it is", "everything on"])
@pytest.mark.parametrize("file", VALUES_FILES)
def test_the_programs_accept_what_each_values_file_gives_them(file, values):
    linted = helm("lint --strict --kube-version 1.34.0", file, values)
    assert linted.returncode == 0, linted.stdout
    documents = render(file, values)
    found = {name: accepted(c) for name, c in containers(documents).items() if name != "redis"}

    decoder = found["decoder"]
    engine = parse_engine_args(decoder.engine_args)
    limits = containers(documents)["decoder"]["resources"]["limits"]
    gpus = limits.get("nvidia.com/gpu", 1)
    assert decoder.decoder_device == ("cuda" if "nvidia.com/gpu" in limits else "cpu")
    workers = decoder.tensor_parallel_size * decoder.pipeline_parallel_size
    assert workers * decoder.data_parallel_size == gpus * engine.nnodes
    assert ("encoder" in found) != decoder.with_encoder
    if values:
        assert (engine.max_num_seqs, engine.compilation_config.custom_ops) == (8, ["all"])
        assert (found["gateway"].api_key, found["gateway"].max_images) == (["one", "two"], 16)

    gateway = found["gateway"]
    for peer in (
        gateway.preprocessor_peers + gateway.decoder_peers + found["preprocessor"].encoder_peers
    ):
        address = SPEC.fullmatch(peer)
        service = of_kind(documents, "Service")[
            address["host"].split(".")[0].removeprefix("chiasm-")
        ]
        target = containers(documents)[service["spec"]["selector"]["app.kubernetes.io/component"]]
        assert int(address["port"]) in [port["containerPort"] for port in target["ports"]]


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"decoder": {"image": None}}, "missing property 'image'"),
        ({"modle": {}}, "modle"),
        ({"encoder": {"gpu": {"cuont": 1}}}, "cuont"),
        ({"gateway": {"withEncoder": True}}, "withEncoder"),
        ({"redis": {"memory": "4GB"}}, "redis/memory"),
        ({"image": {"registry": ""}}, "Set image.registry"),
        ({"gateway": {"memory": "256Mi"}}, "gateway.memory must be at least"),
        ({"networkPolicy": {"egress": {"enabled": True}}}, "a rule for the API server"),
        ({"tls": {"peerSecret": "a", "peerIssuer": {"name": "b"}}}, "not both"),
        ({"tls": {"peerSecret": "a", "plaintextPeers": True}}, "not both"),
        ({"allowAnonymous": True, "tenantsSecret": {"name": "a"}}, "not both"),
        ({"image": {"registry": "a", "tag": "1@sha256:0"}}, "image/tag"),
        ({"image": {"registry": "a", "digests": {"small": f"sha256:{'a' * 64}"}}}, "lacks gpu"),
        ({"httpRoute": {"enabled": True}}, "Set httpRoute.parentRefs"),
        (EVERYTHING_ON | {"extraObjects": []}, "needs a BackendTLSPolicy"),
        ({"gateway": {"autoscaling": {"enabled": True, "busy": 0.5}}}, "autoscaling has no busy"),
        ({"decoder": {"nodes": 2}}, "withEncoder must be false"),
        ({"gateway": {"autoscaling": {"enabled": True}}}, "needs monitoring.podMonitor"),
    ],
)
def test_a_mistake_in_the_values_is_named(values, complaint):
    result = helm("template --kube-version 1.34.0", "values.yaml", values)
    assert result.returncode
    assert complaint in result.stderr


@pytest.mark.parametrize("gibibytes", [4, 64])
def test_budgets_follow_memory_limits(gibibytes):
    limit = {"memory": f"{gibibytes}Gi"}
    values = dict.fromkeys(["gateway", "preprocessor", "encoder", "decoder", "redis"], limit)
    found, total = containers(render("values-cpu.yaml", values)), gibibytes * 1024 * MIB

    redis = found["redis"]["args"]
    assert 0.6 < int(redis[redis.index("--maxmemory") + 1].removesuffix("mb")) * MIB / total < 0.75
    for role, budget in [
        ("gateway", "max_held_bytes"),
        ("preprocessor", "max_media_bytes"),
        ("preprocessor", "max_pixel_bytes"),
        ("encoder", "max_queued_bytes"),
        ("decoder", "max_embedding_bytes"),
    ]:
        assert 1 / 40 < getattr(accepted(found[role]), budget) / total <= 1 / 4


@pytest.mark.parametrize(("spare", "surge"), [(False, 0), (True, 1)])
def test_an_update_waits_for_a_new_pod_only_where_it_can_start(spare, surge):
    pools = of_kind(render(values={"decoder": {"gpu": {"spare": spare}}}), "Deployment")
    steps = {name: pool["spec"]["strategy"].get("rollingUpdate") for name, pool in pools.items()}
    assert steps["gateway"] == {"maxSurge": 1, "maxUnavailable": 0}
    assert steps["decoder"] == {"maxSurge": surge, "maxUnavailable": 1 - surge}


def test_a_scaler_owns_its_pools_replicas():
    documents = render("values-kimi-vl.yaml", EVERYTHING_ON)
    scalers, pools = of_kind(documents, "ScaledObject"), of_kind(documents, "Deployment")
    assert scalers.keys() == pools.keys() - {"redis"}
    assert [name for name, pool in pools.items() if "replicas" in pool["spec"]] == ["redis"]


def test_each_pool_has_its_own_cards():
    cheap = {
        "gpu": {"resourceName": "nvidia.com/mig-1g.10gb"},
        "nodeSelector": {"card": "small"},
        "tolerations": [{"key": "small", "operator": "Exists"}],
    }
    pools = of_kind(render("values-kimi-vl.yaml", {"encoder": cheap}), "Deployment")
    encoder, decoder = (pools[name]["spec"]["template"]["spec"] for name in ("encoder", "decoder"))
    assert (encoder["nodeSelector"], encoder["tolerations"]) == (*list(cheap.values())[1:],)
    assert encoder["containers"][0]["resources"]["limits"]["nvidia.com/mig-1g.10gb"] == 1
    assert "nodeSelector" not in decoder


def test_an_external_redis_replaces_ours_and_dns_needs_no_rights():
    values = {"redis": {"externalUrlSecret": {"name": "cache"}}, "discovery": "dns"}
    documents = render(values=values)
    assert "redis" not in containers(documents)
    url = accepted(containers(documents)["decoder"]).redis_url
    assert url.get_secret_value() == SECRETS["CHIASM_REDIS_URL"]
    assert of_kind(documents, "Role").keys() == {"prepare"}
    for pod in pods([d for d in documents if d["kind"] != "Job"]):
        assert (
            pod["spec"]["automountServiceAccountToken"]
            is pod["spec"]["enableServiceLinks"]
            is False
        )


def test_a_text_model_gets_only_gateways_and_decoders():
    documents = render(values={"model": {"textOnly": True}})
    assert of_kind(documents, "Deployment").keys() == {"gateway", "decoder"}
    assert of_kind(documents, "Service").keys() == {"gateway", "gateway-metrics", "decoder"}
    decoder = accepted(containers(documents)["decoder"])
    assert (decoder.with_encoder, decoder.redis_url) == (False, None)


def test_the_models_settings_reach_each_service_that_reads_them():
    options = {"size": {"longest_edge": 1048576}}
    model = {"encoderImpl": "vllm", "trustRemoteCode": True, "mmProcessorKwargs": options}
    model |= {"toolCallParser": "hermes", "reasoningParser": "glm45"}
    expected = {"encoder_impl": "vllm", "trust_remote_code": True, "mm_processor_kwargs": options}
    expected |= {"tool_call_parser": "hermes", "reasoning_parser": "glm45"}
    found = containers(
        render("values-kimi-vl.yaml", {"model": model, "prefill": {"enabled": True}})
    )
    for role in ("gateway", "preprocessor", "encoder", "decoder", "prefill"):
        settings = accepted(found[role]).model_dump(include=set(expected))
        assert settings.items() <= expected.items()
        assert ("trust_remote_code" in settings) == (role not in ("gateway", "preprocessor"))


def test_the_chart_and_the_images_name_this_release():
    root = CHART.parents[2]
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == project["version"]
    pinned = project["optional-dependencies"]["gpu"][0].removeprefix("vllm==")
    assert f"vllm/vllm-openai:v{pinned}" in (root / "deploy/docker/Dockerfile.gpu").read_text()


def test_with_tls_and_tenants_the_files_are_mounted_and_probes_have_their_port():
    documents = render("values-kimi-vl.yaml", EVERYTHING_ON)
    (name,) = of_kind(documents, "Certificate")["peers"]["spec"]["dnsNames"]
    for role in ("gateway", "preprocessor", "encoder", "decoder"):
        container = containers(documents)[role]
        settings, mounts = accepted(container), [m["mountPath"] for m in container["volumeMounts"]]
        folders = [settings.peer_tls_dir]
        if role == "gateway":
            folders += [settings.tenants.parent, settings.ssl_certfile.parent]
        else:
            assert settings.redis_password
        assert (all(str(folder) in mounts for folder in folders), settings.peer_tls_name) == (
            True,
            name,
        )
        for probe in (container[f"{kind}Probe"] for kind in ("startup", "readiness", "liveness")):
            assert (probe.get("grpc") or probe["httpGet"])["port"] == settings.probe_port


@pytest.mark.parametrize("values", [{}, EVERYTHING_ON], ids=["as it is", "everything on"])
def test_two_renderings_are_the_same_and_hold_no_secret(values):
    documents = render(values=values)
    assert documents == render(values=values)
    assert [s.keys() & {"data", "stringData"} for s in of_kind(documents, "Secret").values()] == [
        set()
    ]


def test_by_default_clients_need_a_key_and_peers_a_certificate():
    documents = render("values-kimi-vl.yaml", {"service": {"type": "LoadBalancer"}})
    found = containers(documents)
    for client in ("gateway", "test", "verify"):
        source = variables_of(found[client])["CHIASM_API_KEY"]["valueFrom"]["secretKeyRef"]
        assert source == {"name": "chiasm-generated", "key": "api-key"}
    for role in ("gateway", "preprocessor", "encoder", "decoder"):
        settings = accepted(found[role])
        assert (str(settings.peer_tls_dir), settings.peer_tls_name) == (
            "/etc/chiasm/peers",
            "chiasm",
        )
    gateway = accepted(found["gateway"])
    (public,) = of_kind(documents, "Service")["gateway"]["spec"]["ports"]
    ports = {port["name"]: port["containerPort"] for port in found["gateway"]["ports"]}
    assert ports[public["targetPort"]] == gateway.port != gateway.probe_port == ports["metrics"]


def test_an_open_api_and_plaintext_must_be_asked_for():
    values = {"allowAnonymous": True, "tls": {"plaintextPeers": True}}
    gateway = accepted(containers(render(values=values))["gateway"])
    assert (gateway.api_key, gateway.peer_tls_dir, gateway.probe_port) == ([], None, 9000)


def test_pods_that_parse_clients_input_hold_no_token_and_no_weights():
    values = {"model": EVERYTHING_ON["model"]}
    pools = of_kind(render("values-kimi-vl.yaml", values), "Deployment")
    for role in ("gateway", "preprocessor", "encoder", "decoder"):
        pod, has_weights = pools[role]["spec"]["template"]["spec"], role in ("encoder", "decoder")
        variables = variables_of(pod["containers"][0])
        assert ("HF_TOKEN" in variables) == has_weights
        assert any("persistentVolumeClaim" in volume for volume in pod["volumes"]) == has_weights
        assert ("CHIASM_MODEL_FROM_PEERS" in variables) != has_weights
        assert ("CHIASM_API_KEY" in variables) == (role == "gateway")
        (secret,) = (volume["secret"] for volume in pod["volumes"] if "secret" in volume)
        assert {item["key"] for item in secret["items"]} == {"tls.crt", "tls.key", "ca.crt"}


def test_every_pod_reads_one_commit():
    def source(**model):
        found = containers(render("values-kimi-vl.yaml", {"model": model}))
        roles = ("gateway", "preprocessor", "encoder", "decoder")
        (shared,) = {str(variables_of(found[role]).get("CHIASM_REVISION")) for role in roles}
        return shared

    pinned = [source(), source(revision="v2"), source(name="team/other")]
    assert all("configMapKeyRef" in text for text in pinned)
    assert len(set(pinned)) == 3
    assert "a" * 40 in source(revision="a" * 40)
    assert source(name="/models/own") == "None"


def test_each_alert_links_to_its_entry_in_the_runbook():
    (group,) = of_kind(render(values=EVERYTHING_ON), "PrometheusRule")["alerts"]["spec"]["groups"]
    assert len(group["rules"]) > 6
    for rule in group["rules"]:
        page, _, anchor = rule["annotations"]["runbook_url"].partition("#")
        assert f"\n### {anchor}\n" in (CHART.parents[2] / page).read_text().lower()
