PYTHON ?= python3
BIN := .venv/bin
PEER := .venv-peer
LOWEST := .venv-lowest
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# Idle threads of OpenMP and OpenBLAS would otherwise spin, on the core that the other process needs.
QUIET_THREADS := OMP_WAIT_POLICY=passive OPENBLAS_THREAD_TIMEOUT=4
PYTEST := -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo examples test test-peer test-lowest lint bench bench-architectures bench-engine bench-solvers bench-finite bench-features bench-small bench-tables bench-large-tables bench-held-out bench-few-images bench-trust bench-audit bench-attribution bench-gradient-features bench-analysis bench-distillation bench-tuning bench-cluster bench-explorer bench-gpu bench-gpu-build reproduce peer-values clean

demo: .venv/.base
	$(BIN)/widelimit demo

examples: .venv/.examples
	for example in examples/real_data/*.py; do $(BIN)/python $$example || exit; done

# Many tests start Python, which may be told not to keep the bytecode that it compiles.
test: .venv/.dev
	$(BIN)/python -m compileall -q src
	$(QUIET_THREADS) $(BIN)/python $(PYTEST) $(FLAGS)

test-peer: .venv/.dev
	ALL_PEER_VALUES=1 $(BIN)/python -m pytest tests/test_peer_values.py $(FLAGS)

test-lowest: $(LOWEST)/.installed
	$(QUIET_THREADS) $(LOWEST)/bin/python $(PYTEST) $(FLAGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench $(PEER)/.installed
	$(BIN)/python benchmarks/kernel_speed.py --peer $(PEER)/bin/python $(FLAGS)

bench-architectures: .venv/.base $(PEER)/.installed
	$(BIN)/python benchmarks/architecture_speed.py --peer $(PEER)/bin/python $(FLAGS)

bench-engine: .venv/.bench
	$(BIN)/python benchmarks/engine_limits.py $(FLAGS)

bench-solvers: .venv/.base
	$(BIN)/python benchmarks/solver_speed.py $(FLAGS)

bench-finite: .venv/.bench
	$(BIN)/python benchmarks/finite_networks.py $(FLAGS)

bench-features: .venv/.bench
	$(BIN)/python benchmarks/random_features.py $(FLAGS)

bench-small: .venv/.dev
	$(BIN)/python benchmarks/small_networks.py $(FLAGS)

bench-tables: .venv/.bench
	$(BIN)/python benchmarks/tables.py $(FLAGS)

bench-large-tables: .venv/.bench
	$(BIN)/python benchmarks/large_tables.py $(FLAGS)

bench-held-out: .venv/.bench
	$(BIN)/python benchmarks/held_out.py $(FLAGS)

bench-few-images: .venv/.bench
	$(BIN)/python benchmarks/few_images.py $(FLAGS)

bench-trust: .venv/.bench
	$(BIN)/python benchmarks/table_trust.py $(FLAGS)

bench-attribution: .venv/.bench
	$(BIN)/python benchmarks/attribution.py $(FLAGS)

bench-gradient-features: .venv/.bench
	$(BIN)/python benchmarks/gradient_features.py $(FLAGS)

bench-audit: .venv/.bench
	$(BIN)/python benchmarks/audit.py $(FLAGS)

bench-analysis: .venv/.base
	$(BIN)/python benchmarks/analysis.py $(FLAGS)

bench-distillation: .venv/.bench
	$(BIN)/python benchmarks/distillation.py $(FLAGS)

bench-tuning: .venv/.base
	$(BIN)/python benchmarks/tuning.py $(FLAGS)

bench-cluster: .venv/.bench
	$(BIN)/python benchmarks/cluster_speed.py $(FLAGS)

bench-explorer: .venv/.dev
	$(BIN)/python benchmarks/explorer_speed.py $(FLAGS)

# It installs nothing, since a machine with a GPU often has its own Python and no network.
bench-gpu:
	PYTHONPATH=src $(PYTHON) benchmarks/gpu_speed.py $(FLAGS)

bench-gpu-build: .venv/.bench
	$(BIN)/python benchmarks/gpu_build.py --count $(FLAGS)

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
