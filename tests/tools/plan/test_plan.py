"""`chiasm plan`: its arithmetic against references, and its advice in clear cases."""

import json
import math
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
import yaml
from torch.utils.flop_counter import FlopCounterMode

from chiasm.models.checkpoint.files import Checkpoint
from chiasm.tools.plan import queues, search
from chiasm.tools.plan.cards import CARDS
from chiasm.tools.plan.planner import Hardware, make_plan
from chiasm.tools.plan.sizes import ImageSizes, LanguageSizes, Workload
from chiasm.tools.plan.speeds import Speeds
from chiasm.tools.plan.topologies import Topology
from tests.support.chart import accepted, containers, of_kind, render, variables_of
from tests.support.checkpoints import FAMILY_NAMES, merged, tower_sizes, write_checkpoint
from tests.support.photos import noise
from tests.support.processes import run_chiasm
from tests.support.towers import cut, encode, family_of, runner_of

H100, L40S = CARDS["h100"], CARDS["l40s"]
# The sizes of Qwen3-VL-30B-A3B, whose card gives 30.5B parameters with 3.3B active.
TEXT = {"hidden_size": 2048, "num_hidden_layers": 48, "vocab_size": 151936, "head_dim": 128}
TEXT |= {"num_attention_heads": 32, "num_key_value_heads": 4, "moe_intermediate_size": 768}
TEXT |= {"num_experts": 128, "num_experts_per_tok": 8, "max_position_embeddings": 262144}
TEXT |= {"decoder_sparse_step": 1, "mlp_only_layers": []}
TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "depth": 27, "num_heads": 16}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Its configuration alone is large."""
    folder = write_checkpoint("qwen3-vl-moe", tmp_path_factory.mktemp("large"))
    changes = {"text_config": TEXT, "vision_config": TOWER | {"out_hidden_size": 2048}}
    file = folder / "config.json"
    file.write_text(json.dumps(merged(json.loads(file.read_text()), changes)))
    for shard in folder.glob("*.safetensors"):
        shard.unlink()
    return folder


def test_a_language_models_sizes_are_the_published_ones(large):
    sizes = LanguageSizes.of(Checkpoint(str(large)), family_of(large))
    assert sizes.weight_bytes / 2 == pytest.approx(30.5e9, rel=0.01)
    active = (sizes.token_flops + sizes.other_bytes) / 2
    assert active == pytest.approx(3.3e9, rel=0.03)
    assert sizes.kv_bytes == 96 * 1024


@pytest.mark.parametrize("name", [*FAMILY_NAMES, "qwen3-vl"])
def test_an_images_work_is_what_torch_counts(tmp_path, name):
    sizes = tower_sizes(num_hidden_layers=27, depth=27)
    folder = write_checkpoint(name, tmp_path / "model", config=sizes)
    family, image = family_of(folder), noise((640, 480))
    units, runner = (
        cut(family.media.plan_image(image.size), image),
        runner_of(folder, torch.float32, "meta"),
    )
    with FlopCounterMode(display=False) as counter:
        encode(runner, units)
    estimated = ImageSizes.of(family, image.size, low_detail=False).tower_flops
    assert estimated == pytest.approx(counter.get_total_flops(), rel=0.05)


@pytest.mark.parametrize("load", [0.5, 0.7, 0.9])
def test_the_tail_of_a_queue_is_that_of_a_simulated_one(load):
    wait, waits = 0, []
    for gap in np.random.default_rng(0).exponential(1 / load, 400_000):
        waits.append(wait := max(0, wait + 1 - gap))
    assert queues.tail_wait_s(load, 1) == pytest.approx(np.percentile(waits, 99), rel=0.2)
    assert queues.erlang_c(2, 1) == pytest.approx(1 / 3)
    assert queues.tail_wait_s(1, 1) == math.inf


SCREENS = Workload(40, 4, (1920, 1080), output_tokens=20)


@pytest.mark.parametrize(
    ("work", "encoder_card", "topologies"),
    [
        (Workload(40, 0, output_tokens=1000), H100, [Topology.PLAIN]),
        (replace(SCREENS, repeat_share=0.9), H100, [Topology.SHARED, Topology.SEPARATE]),
        (
            Workload(30, 0, text_tokens=20000, output_tokens=300, limits_s={"tpot": 0.008}),
            H100,
            [Topology.SPLIT],
        ),
    ],
)
def test_the_advice_follows_the_workload(large, work, encoder_card, topologies):
    plan = make_plan(Checkpoint(str(large)), work, Hardware(H100, encoder_card))
    assert plan.advice in topologies
    assert all(found.price <= plan.budget for found in filter(None, plan.highest.values()))
    sizing = plan.sizing
    assert search.size(sizing.system, work.rate, sizing.price - 0.01) is None
    assert max(sizing.outcome.utilisation.values()) <= 0.9


def test_a_load_tests_times_come_back_as_the_costs(large):
    family, checkpoint = family_of(large), Checkpoint(str(large))
    timing = {"preprocess": 90, "preprocess-work": 80, "encode": 500, "encode-work": 400}
    timing |= {"prefill": 350, "prefill-work": 300, "encoded-units": 2}
    request = {"failure": None, "e2el_ms": 1000, "prompt_tokens": 2000, "server_timing": timing}
    result = {
        "requests": [request] * 3,
        "duration": 3,
        "median_tpot_ms": 20,
        "total_input_tokens": 6000,
    }
    result["plan"] = {
        "scenario": "new-images",
        "images": 2,
        "image_size": [800, 600],
        "detail": "auto",
    }
    model, image = LanguageSizes.of(checkpoint, family), ImageSizes.of(family, (800, 600), False)
    speeds = Speeds.estimate(model, H100, H100, 1).calibrated(result, family, model)
    assert image.pixels / speeds.pixel_rate == pytest.approx(0.04)
    assert image.tower_flops / speeds.encoder_flops == pytest.approx(0.2)
    assert speeds.decode_step_s(model, 1, 2000) == pytest.approx(0.02)
    assert model.prefill_flops(2000) / speeds.engine_flops + 0.02 == pytest.approx(0.3)


@pytest.mark.kubernetes
@pytest.mark.parametrize(
    ("arguments", "pools"),
    [
        ("--rate 2", {"decoder"}),
        (
            "--rate 30 --images 0 --prompt-tokens 20000 --goodput tpot:8",
            {"encoder", "prefill", "decoder"},
        ),
        (
            "--card cpu --detail low --rate 0.1 --load-test tests/loadtest/version-1.json",
            {"decoder"},
        ),
    ],
)
def test_the_chart_takes_the_values(large, tiny, tmp_path, arguments, pools):
    model, file = tiny("smolvlm") if "cpu" in arguments else large, tmp_path / "values.yaml"
    run = run_chiasm("plan", model, *arguments.split(), "--output", file)
    assert run.returncode == 0, run.stderr
    assert ("measured, and scaled" in run.stdout) == ("--load-test" in arguments)
    assert "(estimated)" in run.stdout
    values = yaml.safe_load(file.read_text())
    documents = render(values=values)
    deployed = of_kind(documents, "Deployment")
    assert deployed.keys() - {"gateway", "preprocessor", "redis"} == pools
    for pool in pools:
        assert deployed[pool]["spec"]["replicas"] == values[pool]["replicas"]
        assert accepted(containers(documents)[pool]).model == str(model)


@pytest.mark.kubernetes
def test_a_load_beyond_one_redis_demands_a_cluster(large, tmp_path):
    """An embedding is 2,040 rows of 4 x 2,048 values in 2 bytes. Writing and reading 80 a second
    takes 42.8 Gbit/s, which is five links of 10 at 86%."""
    load = "--rate 40 --images 2 --image-size 1920x1080 --encoder-card L40S"
    run = run_chiasm("plan", large, *load.split(), "--output", file := tmp_path / "values.yaml")
    assert re.search(r"redis +5 .* 86%", run.stdout)
    assert "Redis Cluster of 5 primaries" in file.read_text()
    found = containers(render(values=yaml.safe_load(file.read_text())))
    assert "redis" not in found
    source = variables_of(found["decoder"])["CHIASM_REDIS_URL"]["valueFrom"]["secretKeyRef"]
    assert source == {"name": "chiasm-redis-cluster", "key": "url"}


def test_a_model_without_known_arithmetic_is_named(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gemma3"}')
    assert "known only for the tuned families" in run_chiasm("plan", tmp_path).stderr


def test_a_plan_for_cpus_speaks_of_machines_and_of_float32(tiny):
    model = tiny("smolvlm")
    arguments = "--card cpu --detail low --rate 0.1 --load-test tests/loadtest/version-1.json"
    printed = run_chiasm("plan", model, *arguments.split()).stdout
    assert "1 CPU machine" in printed
    assert "GPU" not in printed
    text = json.loads((model / "config.json").read_text())["text_config"]
    head_size = text["hidden_size"] // text["num_attention_heads"]
    values = 2 * text["num_hidden_layers"] * text["num_key_value_heads"] * head_size
    assert f"{4 * values / 1024:.1f} KiB" in printed


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--card T1000", "choose the nearest of L4"),
        ("--card cpu", "needs --load-test"),
        ("--card L4 --engine-cards 2", "no engine of 2 L4 can hold"),
        ("--rate 500 --cards 2", "2 H100 are too few"),
        ("--goodput ttft:1", "a request alone takes about"),
        ("--goodput e2el:1", "must be ttft or tpot"),
        ("--images 1000", "and the context 262,144"),
        ("--load-test README.md", "not a result of chiasm loadtest"),
    ],
)
def test_what_cannot_be_planned_gets_its_reason(large, arguments, complaint):
    run = run_chiasm("plan", large, *arguments.split())
    assert run.returncode == 1
    assert complaint in run.stderr
    assert "Traceback" not in run.stderr
