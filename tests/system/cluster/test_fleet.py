"""Models that come and go, and a canary that is rolled back, under load from the openai SDK."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from threading import Event
from types import SimpleNamespace

import openai
import pytest
import yaml

from chiasm.runtime.host.machine import free_port
from tests.support.checkpoints import write_checkpoint
from tests.support.parity import ask, assert_matches
from tests.support.photos import noise
from tests.support.processes import Gateway, Process, wait_until
from tests.support.references import REFERENCES
from tests.system.cluster.namespace import Namespace

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(3000)]

# For each id: the served name, and a tiny checkpoint's family and seed.
VARIANTS = {
    "old": ("chat", "kimi-vl", 0),
    "new": ("chat", "kimi-vl", 1),
    "ocr": ("ocr", "kimi-k2.5", 0),
    "third": ("third", "kimi-k2.5", 1),
}
NUM_QUESTIONS = 24

namespace = Namespace()


def deploy(line, *ids):
    values = {
        "allowAnonymous": True,
        "gateway": {"memory": "2Gi", "extraArgs": ["--resizer", "pillow"]},
        "decoder": {"withEncoder": True},
        "test": {"sight": False, "expect": ""},
        "models": [
            {"id": name, "name": f"/models/{name}", "servedNames": [VARIANTS[name][0]]}
            | {"cacheClaim": "tiny", "maxModelLen": 2048}
            for name in ids
        ],
    }
    return namespace.helm(line, "-f", "-", input=json.dumps(values))


def write_checkpoints():
    """Into a claim of the cluster's default storage class, by a pod like the chart's own."""
    size = {"resources": {"requests": {"storage": "1Gi"}}, "accessModes": ["ReadWriteOnce"]}
    claim = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "tiny"}}
    namespace.run("kubectl create -f -", input=json.dumps(claim | {"spec": size}))
    (pod,) = yaml.safe_load_all(deploy("template --show-only templates/tests/ask.yaml", "old"))
    script = " && ".join(
        f"chiasm tiny-model {family} /models/{name} --seed {seed}"
        for name, (_, family, seed) in VARIANTS.items()
    )
    pod["metadata"], (container,) = {"name": "writer"}, pod["spec"]["containers"]
    container |= {"command": ["sh", "-c", script], "args": []}
    container["image"] = container["image"].replace("chiasm-small", "chiasm-cpu")
    container["volumeMounts"].append({"name": "tiny", "mountPath": "/models"})
    pod["spec"]["volumes"].append({"name": "tiny", "persistentVolumeClaim": {"claimName": "tiny"}})
    namespace.run("kubectl create -f -", input=json.dumps(pod))
    namespace.run("kubectl wait --for jsonpath={.status.phase}=Succeeded pod/writer --timeout 5m")


@contextmanager
def connected():
    port = free_port()
    with Process(
        namespace.command(f"kubectl port-forward service/chiasm-gateway {port}:8000")
    ) as p:
        wait_until(lambda: "Forwarding" in p.log)
        url = f"http://127.0.0.1:{port}/v1"
        stack = SimpleNamespace(client=openai.OpenAI(base_url=url, api_key="none", max_retries=0))
        stack.model, stack.chat = (
            "",
            lambda *messages, **more: Gateway.chat(stack, *messages, **more),
        )
        yield stack


def question(number):
    return [noise((84, 56), number), f"Question {number}"]


@contextmanager
def steady_load(stack, model, replies):
    """Adds each reply to `replies`, by the variant that it names. A failure fails the block."""
    done = Event()

    def keep_asking():
        for number in (n % NUM_QUESTIONS for n in count()):
            reply = ask(stack, question(number), max_tokens=4, model=model)
            replies.append((reply.system_fingerprint.partition("-")[0], number, reply))
            if done.wait(0.2):
                break

    with ThreadPoolExecutor(1) as pool:
        client = pool.submit(keep_asking)
        try:
            yield
        finally:
            done.set()
            client.result()


def test_no_request_fails_and_each_answer_is_its_revisions(tmp_path):
    replies = []

    def lists(*ids):
        def has_them():
            variants = [v for model in stack.client.models.list() for v in model.variants]
            return {v["id"]: v["ready"] for v in variants} == dict.fromkeys(ids, True)

        wait_until(has_them, 300, f"the gateway to list {ids}")

    def answered_by(*ids):
        first = len(replies)
        wait_until(lambda: {name for name, *_ in replies[first:]} >= {*ids}, 300, ids)

    def services():
        return namespace.pods_of("gateway", "preprocessor", "decoder").keys()

    with namespace.created():
        write_checkpoints()
        upgrade = "upgrade --install --wait --timeout 15m"
        deploy(upgrade, "old", "ocr")
        lasting = {name for name in services() if "-old-" not in name}
        with connected() as stack:
            lists("old", "ocr")
            with steady_load(stack, "chat", replies), steady_load(stack, "ocr", replies):
                before = services()
                deploy(upgrade, "old", "ocr", "third")
                lists("old", "ocr", "third")
                with steady_load(stack, "third", replies):
                    answered_by("old", "ocr", "third")

                deploy(upgrade, "old", "new", "ocr")  # Helm's revision 3
                lists("old", "new", "ocr")
                answered_by("old", "new")
                assert before <= services()
                with pytest.raises(openai.NotFoundError):
                    ask(stack, ["Hello"], model="third")
                deploy(upgrade, "new", "ocr")
                lists("new", "ocr")

                namespace.run("helm rollback chiasm 3 --wait --timeout 15m")
                answered_by("old", "new")
                namespace.run("helm rollback chiasm 1 --wait --timeout 15m")
                lists("old", "ocr")
                answered_by("old", "ocr")
        assert lasting <= services()
        assert namespace.run("helm test chiasm --timeout 10m").count("Succeeded") == 4

    print(Counter(name for name, *_ in replies))
    references = {
        name: REFERENCES[family](write_checkpoint(family, tmp_path / name, seed))
        for name, (_, family, seed) in VARIANTS.items()
    }
    for name, number, reply in replies:
        assert reply.model == VARIANTS[name][0]
        assert_matches(reply, references[name], question(number))
    _, number, reply = next(found for found in replies if found[0] == "new")
    with pytest.raises(AssertionError):
        assert_matches(reply, references["old"], question(number))
