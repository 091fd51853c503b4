# `make serve` and `make test` each do all set-up on a fresh machine.
MODEL ?=
ARGS ?=
# For `make images` and `make test-cluster`.
REGISTRY ?= $(error Set REGISTRY, as in: make $@ REGISTRY=registry.example.com/team)
TAG ?= $(shell sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)
IMAGES ?= small gpu
CONTAINER ?= docker

export PATH := $(CURDIR)/.venv/bin:$(PATH)
BIN := .venv/bin
# Two workers, as a test mostly waits for one process to start. tests/parallel.py makes the groups.
PYTEST = $(BIN)/pytest -n 2 --dist loadgroup --no-loadscope-reorder $(ARGS)
BEYOND_MAIN := models or kubernetes or browser or slow
BEYOND_CI := large or cluster or clients

.PHONY: serve setup redis tools test test-quick test-models test-deploy test-slow test-rest \
  test-large test-architectures test-clients test-cluster test-crds soak chaos bench bench-stages bench-scale bench-split \
  bench-plan bench-autoscaling bench-batches gpu-check images lint format stubs reference lock

serve:
	@scripts/setup
	@scripts/get-redis || true
	@exec $(BIN)/chiasm serve $(MODEL) $(ARGS)

setup:
	@scripts/setup

redis: setup
	@scripts/get-redis
	@scripts/get-valkey

tools: redis
	@scripts/get-stores
	@scripts/get-kubernetes-tools
	@scripts/get-chromium

# The linters and the main suite, with one real engine.
test: lint redis
	$(PYTEST) -m "not ($(BEYOND_MAIN) or $(BEYOND_CI))"

# The same without the engine.
test-quick: lint redis
	$(PYTEST) -m "not (engine or $(BEYOND_MAIN) or $(BEYOND_CI))"

# Each family's engine and tower, models with vLLM's towers, and all that needs real weights.
test-models: redis
	$(PYTEST) -m "models and not (slow or $(BEYOND_CI))"

# The chart on a real control plane, and the playground in a browser.
test-deploy: tools
	$(PYTEST) -m "(kubernetes or browser) and not ($(BEYOND_CI))"

# Faults under load, several workers and nodes, the GPU's model runner, fine-tunes, speculation,
# prefillers, a short soak and installs.
test-slow: tools
	$(PYTEST) -m "slow and not ($(BEYOND_CI))"

# The three above in one run, in which they share their engines.
test-rest: tools
	$(PYTEST) -m "($(BEYOND_MAIN)) and not ($(BEYOND_CI))"

# What CI has no time for: real sizes, int4, more parallel layouts, resaved checkpoints, EAGLE3 and
# installs by pip. Those take their git URL from your last commit, not from the working tree.
test-large: tools
	$(BIN)/pytest -m large $(ARGS)

# Every multimodal architecture of vLLM's, tiny, against transformers. ARGS are parts of names.
# It rewrites the table in docs/models.md, and fails on a wrong answer or a lost match.
test-architectures: redis
	$(BIN)/python -m tests.architectures.sweep $(ARGS)

# The real Codex CLI and Claude Code. They call home, so they get a network with only loopback.
test-clients: redis
	@scripts/get-clients
	unshare --map-root-user --net sh -c 'ip link set lo up && $(BIN)/pytest -m clients tests/clients $(ARGS)'

# Installs the chart on the cluster that KUBECONFIG names. ARGS go to helm.
test-cluster: tools
	CHIASM_TEST_HELM_ARGS="--set image.registry=$(REGISTRY) --set-string image.tag=$(TAG) $(ARGS)" \
	  $(BIN)/pytest -m cluster -x -rP tests/system/cluster

# Installs the chart on a control plane that has the published CRDs in the folder CRDS: those of
# LeaderWorkerSet, KEDA (ScaledObject), Prometheus Operator (PodMonitor, PrometheusRule), the Gateway
# API (HTTPRoute, BackendTLSPolicy) and cert-manager (Certificate).
test-crds: tools
	CHIASM_TEST_CRDS=$(or $(CRDS),$(error Set CRDS)) $(BIN)/pytest tests/deploy/test_install.py $(ARGS)

# Whether memory stays flat, in a quarter of an hour on two cores.
soak: tools
	SOAK_REQUESTS=1024 $(BIN)/pytest -s tests/system/soak

# Faults in twos and threes under load, for ten minutes in each of two modes. CHAOS_SEED picks another mix.
# In the first, each request must get its right answer or a retryable error, and every budget must
# return to zero. In the second, each pool keeps a healthy replica, and no request may fail.
chaos: tools
	CHAOS_SECONDS=600 $(BIN)/pytest -s tests/system/chaos

# Against stock vLLM. bench-stages measures the towers, preprocessing and the gateway alone.
bench: setup
	@scripts/get-redis
	$(BIN)/python -m benchmarks.versus_stock $(ARGS)
	$(BIN)/python -m benchmarks.in_turns
	$(BIN)/python -m benchmarks.mixed
	$(BIN)/python -m benchmarks.rerank

bench-stages: setup
	@scripts/get-redis
	for stage in towers preprocessing resizers dtypes video overhead embedding_path fleet large_body; do \
	  $(BIN)/python -m benchmarks.$$stage || exit; done

# A conversation of 100 screenshots, with embeddings of 39 MB.
bench-scale: setup
	@scripts/get-redis
	$(BIN)/python -m benchmarks.scale $(ARGS)
	$(BIN)/python -m benchmarks.scale --stored $(ARGS)

# A stream beside long prompts, with and without a prefiller; `chiasm plan` against real loads;
# a simulated day under the autoscaler; and live requests beside a batch.
bench-split bench-plan bench-autoscaling bench-batches: setup
	@scripts/get-redis
	$(BIN)/python -m benchmarks.$(@:bench-%=%)

# Installs nothing: it takes .venv's Python, or else the machine's. Without a GPU, it is small.
gpu-check:
	python3 -c 'import torch; exit(not torch.cuda.is_available())' || export TRITON_INTERPRET=1; \
	  PYTHONPATH=services python3 -m benchmarks.gpu_check $(ARGS)

# ARGS go to the image builder.
images:
	@IMAGES="$(IMAGES)" REGISTRY="$(REGISTRY)" TAG="$(TAG)" CONTAINER="$(CONTAINER)" scripts/build-images $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint
	scripts/generate-stubs --check
	$(BIN)/python scripts/generate_reference.py --check

format: setup
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

stubs: setup
	scripts/generate-stubs

reference: setup
	$(BIN)/python scripts/generate_reference.py
	$(BIN)/python -m benchmarks.plot

# Keeps the pinned versions where it can; ARGS=--upgrade moves them.
lock:
	@test -x $(BIN)/uv || scripts/setup
	$(BIN)/uv pip compile pyproject.toml --extra gpu --extra nixl --group dev --quiet $(ARGS) \
	  --universal --python-version 3.11 --generate-hashes --no-header --no-annotate \
	  --output-file requirements/lock.txt
