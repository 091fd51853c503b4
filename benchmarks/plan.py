"""`chiasm plan`, calibrated on one light load test, against the highest rates of other workloads.

The highest rate is what the server completes with many requests always open. The plan's is the
rate at which it calls this machine full, which is before its 10% of headroom.

Uncalibrated plans against published results on GPUs, in requests a second, published then planned:

- vLLM's blog, December 2025, Qwen3-VL-4B on four A100. With one 640x640 image: plain, 23 and 45;
  an encoder pool, 24 and 40. With four images: plain, 6 and 17; an encoder pool, 12 and 17.
- vLLM's pull request 41567, Qwen3.5-35B-A3B on GB200 with MuirBench, which the plan takes as 4.3
  images of 1280x720 on a B200. Plain, on one card, 21.8 and 11; a pool, on two, 32.8 and 17.
- llm-d's blog, August 2026, Kimi-VL on one H200 with plain SGLang, four 1080p images and 8 requests
  at once: 0.32 and 4.4.
"""

import json
import tempfile
from pathlib import Path

from benchmarks import ratios
from benchmarks.sides import model_folder
from chiasm.models.checkpoint.files import Checkpoint
from chiasm.tools.plan.cards import CARDS
from chiasm.tools.plan.planner import Hardware, make_plan
from chiasm.tools.plan.sizes import Workload
from chiasm.tools.plan.topologies import MOST_UTILISATION, Topology
from tests.support.processes import Serve, flags, run_chiasm

TEXT_TOKENS = 20  # of the load test's question, in its template
CALIBRATION = {"detail": "low", "output_tokens": 16, "concurrency": 1, "requests": 12}
WORKLOADS = {
    "Three small images, 8 tokens": (
        Workload(images=3, image_size=(640, 480), low_detail=True, output_tokens=8),
        {"concurrency": 8, "requests": 32},
    ),
    "One image, 75% repeated, 64 tokens": (
        Workload(low_detail=True, repeat_share=0.75, output_tokens=64),
        {"concurrency": 48, "requests": 144},
    ),
    "One 1080p image in 13 tiles, 32 tokens": (
        Workload(image_size=(1920, 1080), output_tokens=32),
        {"concurrency": 4, "requests": 8},
    ),
}


def loadtest(stack, **options):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "result.json")
        run = run_chiasm("loadtest", *flags(url=stack.url, output=file, **options), timeout=1800)
        assert run.returncode == 0, run.stdout + run.stderr
        return json.loads(file.read_text())


def main():
    checkpoint, machine = Checkpoint(str(model_folder())), Hardware(CARDS["cpu"], CARDS["cpu"], 1)
    with Serve(checkpoint.folder, max_model_len=4096) as stack:
        calibration = loadtest(stack.wait_ready(), **CALIBRATION)
        print(ratios.processor())
        ratios.heading("Workload", "Predicted, a second", "Measured", "Ratio")
        for seed, (name, (work, load)) in enumerate(WORKLOADS.items(), 1):
            asked = Workload(**vars(work) | {"text_tokens": TEXT_TOKENS, "rate": 0.001})
            plan = make_plan(checkpoint, asked, machine, calibration)
            predicted = plan.highest[Topology.SHARED].rate / MOST_UTILISATION
            measured = loadtest(
                stack,
                scenario="repeats",
                seed=seed,
                images=work.images,
                image_size="{}x{}".format(*work.image_size),
                detail="low" if work.low_detail else "auto",
                repeat_share=work.repeat_share,
                output_tokens=work.output_tokens,
                **load,
            )["request_throughput"]
            print(
                f"| {name} | {predicted:.3g} | {measured:.3g} | {predicted / measured:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
