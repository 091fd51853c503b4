# `make serve` and `make test` each do all set-up on a fresh machine.
MODEL ?=
ARGS ?=

export PATH := $(CURDIR)/.venv/bin:$(PATH)
BIN := .venv/bin

.PHONY: serve setup test test-quick test-slow lint format stubs lock

serve:
	@scripts/setup
	@scripts/get-redis || true
	@exec $(BIN)/chiasm serve $(MODEL) $(ARGS)

setup:
	@scripts/setup

test: lint
	@scripts/get-redis
	$(BIN)/pytest -m "not slow" $(ARGS)

# Everything that needs no engine.
test-quick: lint
	@scripts/get-redis
	$(BIN)/pytest -m "not slow and not engine" $(ARGS)

test-slow: setup
	@scripts/get-redis
	$(BIN)/pytest -m slow $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint
	scripts/generate-stubs --check

format: setup
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

stubs: setup
	scripts/generate-stubs

# Keeps the pinned versions where it can; ARGS=--upgrade moves them.
lock:
	@test -x $(BIN)/uv || scripts/setup
	for extra in cpu gpu; do \
	  $(BIN)/uv pip compile pyproject.toml --extra $$extra --group dev --quiet $(ARGS) \
	    --override requirements/overrides.txt --universal --python-version 3.11 \
	    --generate-hashes --no-header --no-annotate --output-file requirements/$$extra.txt || exit; \
	done
