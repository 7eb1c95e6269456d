PYTHON ?= python3
BIN := .venv/bin
PEER := .venv-peer
LOWEST := .venv-lowest
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# Idle threads of OpenMP and OpenBLAS would otherwise spin, on the core that the other process needs.
QUIET_THREADS := OMP_WAIT_POLICY=passive OPENBLAS_THREAD_TIMEOUT=4
PYTEST := -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo docs examples figures test test-peer test-lowest lint bench-gpu reproduce peer-values clean

demo: .venv/.base
	$(BIN)/widelimit demo

examples: .venv/.examples
	for example in examples/real_data/*.py; do $(BIN)/python $$example || exit; done

# Runs the tutorials and draws their figures again, in Chromium. FLAGS may name some, such as `photos`.
figures: .venv/.dev
	$(BIN)/python tests/tutorials.py $(FLAGS)

# Many tests start Python, which may be told not to keep the bytecode that it compiles.
test: .venv/.dev
	$(BIN)/python -m compileall -q src
	$(QUIET_THREADS) $(BIN)/python $(PYTEST) $(FLAGS)

test-peer: .venv/.dev
	ALL_PEER_VALUES=1 $(BIN)/python -m pytest tests/test_peer_values.py $(FLAGS)

test-lowest: $(LOWEST)/.installed
	$(QUIET_THREADS) $(LOWEST)/bin/python $(PYTEST) $(FLAGS)

docs: .venv/.dev
	$(BIN)/mkdocs build --strict $(FLAGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Each benchmark's target, the environment that it needs, and its script in benchmarks/.
BENCHMARKS := \
	bench:bench:kernel_speed \
	bench-architectures:base:architecture_speed \
	bench-engine:bench:engine_limits \
	bench-solvers:base:solver_speed \
	bench-finite:bench:finite_networks \
	bench-features:bench:random_features \
	bench-small:dev:small_networks \
	bench-tables:bench:tables \
	bench-large-tables:bench:large_tables \
	bench-held-out:bench:held_out \
	bench-few-images:bench:few_images \
	bench-trust:bench:table_trust \
	bench-attribution:bench:attribution \
	bench-gradient-features:bench:gradient_features \
	bench-audit:bench:audit \
	bench-analysis:base:analysis \
	bench-distillation:bench:distillation \
	bench-tuning:base:tuning \
	bench-cluster:bench:cluster_speed \
	bench-explorer:dev:explorer_speed \
	bench-gpu-build:bench:gpu_build

define benchmark
.PHONY: $(word 1,$1)
$(word 1,$1): .venv/.$(word 2,$1)
	$$(BIN)/python benchmarks/$(word 3,$1).py $$(BENCH_FLAGS) $$(FLAGS)
endef
$(foreach row,$(BENCHMARKS),$(eval $(call benchmark,$(subst :, ,$(row)))))

bench bench-architectures: $(PEER)/.installed
bench bench-architectures: BENCH_FLAGS = --peer $(PEER)/bin/python
bench-gpu-build: BENCH_FLAGS = --count

# It installs nothing, since a machine with a GPU often has its own Python and no network.
bench-gpu:
	PYTHONPATH=src $(PYTHON) benchmarks/gpu_speed.py $(FLAGS)

reproduce: .venv/.bench
	$(BIN)/python benchmarks/reproduce.py $(FLAGS)

peer-values: .venv/.base $(PEER)/.installed
	$(BIN)/python benchmarks/record_peer_values.py --peer $(PEER)/bin/python $(FLAGS)

# It leaves build/, which holds hours of results from `make reproduce`.
clean:
	rm -rf .venv $(LOWEST) $(PEER) dist

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/.dev .venv/.bench .venv/.examples: .venv/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[$*]"
	touch $@

# Each library is at its lower bound in pyproject.toml, except PyTorch, which stays at the pin in constraints.txt.
# The oldest releases have wheels only for the oldest Python that the project supports, so PYTHON should be that one.
$(LOWEST)/.installed: pyproject.toml constraints.txt .ci/lowest_versions.py
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/python .ci/lowest_versions.py > $(LOWEST)/lowest.txt
	$(LOWEST)/bin/python -m pip install --quiet --only-binary :all: --constraint constraints.txt \
		--constraint $(LOWEST)/lowest.txt --editable ".[test]"
	touch $@

# Neural Tangents needs an old JAX and TensorFlow, which in turn need Python 3.11.
$(PEER)/.installed: benchmarks/peer-requirements.txt
	$(PYTHON) -m venv $(PEER)
	$(PEER)/bin/python -m pip install --quiet --requirement $<
	touch $@
