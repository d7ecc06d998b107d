PYTHON ?= python3
SEED ?= 1
DISK ?= .
GPU_PYTHON ?= 3.12
GPU_CPU ?= x86_64
BIN := .venv/bin

.PHONY: demo test test-integrations test-models test-gpu bench-gpu gpu-ready gpu-wheels
.PHONY: conformance-long cases mutants faults fuzz lint bench bench-quick clean

demo: .venv/.installed
	$(BIN)/anyshard demo

test: .venv/.installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -q -m 'not download and not integration'

test-integrations: .venv/.installed-trainers $(BIN)/ajv
	$(BIN)/pytest -n 2 --dist worksteal -q -m integration

test-models: .venv/.installed-dev
	$(BIN)/pytest -q -m download

# These use the machine's own Python, whose CuPy and PyTorch match its driver. See docs/gpu.md.
test-gpu bench-gpu gpu-ready: export PYTHONPATH := $(CURDIR)/refimpl:$(CURDIR)/conformance:$(CURDIR)/build/gpu-site:$(PYTHONPATH)

test-gpu: gpu-ready
	ANYSHARD_REQUIRE_GPU=1 $(PYTHON) -m pytest -q -n 8 -m gpu refimpl/tests/gpu refimpl/tests/state/test_reshard_plan.py

bench-gpu: gpu-ready
	$(PYTHON) refimpl/benchmarks/gpu_kernel.py
	$(PYTHON) refimpl/benchmarks/gpu_checkpoints.py

gpu-ready:
	$(PYTHON) refimpl/tests/support/gpu/preflight.py build/gpu-wheels build/gpu-site

# Run this where there is a network, for a GPU machine that has none.
gpu-wheels:
	$(PYTHON) -m pip download --quiet --requirement requirements-gpu.txt --dest build/gpu-wheels \
		--only-binary :all: --python-version $(GPU_PYTHON) \
		$(foreach tag,2_28 2_27 2_17,--platform manylinux_$(tag)_$(GPU_CPU)) --platform manylinux2014_$(GPU_CPU)

conformance-long: .venv/.installed-dev
	$(BIN)/anyshard-conformance run --impl "$(BIN)/python -m anyshard_conformance.reference" \
		--examples 100000 --seed $(SEED)

cases: .venv/.installed-dev
	$(BIN)/python -m anyshard_conformance.generate

mutants: .venv/.installed-dev
	$(BIN)/pip install --quiet cosmic-ray
	$(BIN)/python conformance/benchmarks/mutants.py

faults: .venv/.installed-dev
	ANYSHARD_FAULTS=long $(BIN)/pytest -n 2 -q refimpl/tests/faults refimpl/tests/tools/test_workers.py

fuzz: .venv/.installed-dev
	cd refimpl/tests && ../../$(BIN)/python -m fuzz.runner --seconds 180

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench-quick: .venv/.installed-bench
	$(BIN)/python refimpl/benchmarks/quick.py

bench: .venv/.installed-bench
	$(BIN)/python refimpl/benchmarks/save_load.py
	$(BIN)/python refimpl/benchmarks/save_load.py --workload gpt2 --folder $(DISK) --cold
	$(BIN)/python refimpl/benchmarks/resharding.py
	$(BIN)/python refimpl/benchmarks/overheads.py
	$(BIN)/python refimpl/benchmarks/compression.py
	$(BIN)/python refimpl/benchmarks/pytorch_job.py
	$(BIN)/python refimpl/benchmarks/exchange.py
	$(BIN)/python refimpl/benchmarks/jax_job.py
	$(BIN)/python refimpl/benchmarks/dcp_plugin.py
	$(BIN)/python refimpl/benchmarks/trainer_pause.py
	.ci/seaweedfs $(BIN)/python refimpl/benchmarks/publishing.py
	$(BIN)/python refimpl/benchmarks/convert.py
	$(BIN)/python refimpl/benchmarks/transforms.py
	$(BIN)/python refimpl/benchmarks/rust_formats.py
	$(BIN)/python refimpl/benchmarks/scale.py --disk $(DISK)
	$(BIN)/python refimpl/benchmarks/damage.py
	$(BIN)/pip install --quiet --no-deps s3torchconnector==1.5.0 s3torchconnectorclient==1.5.0 tenacity
	.ci/seaweedfs $(BIN)/python refimpl/benchmarks/buckets.py --gbits 1
	.ci/seaweedfs $(BIN)/python refimpl/benchmarks/buckets.py --gbits 1 --mib 1024 --rounds 1 --no-peer
	.ci/seaweedfs $(BIN)/python refimpl/benchmarks/buckets.py --mib 1024 --no-peer

clean:
	rm -rf .venv build dist

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

$(BIN)/ajv: | .venv/.installed
	npm install --silent --no-audit --no-fund --global --prefix .venv ajv-cli@5

.venv/.installed-dev: .venv/.installed requirements-dev.txt
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	touch $@

.venv/.installed-bench: .venv/.installed-dev requirements-bench.txt
	$(BIN)/pip install --quiet --requirement requirements-bench.txt
	touch $@

.venv/.installed-trainers: .venv/.installed-dev requirements-trainers.txt
	$(BIN)/pip install --quiet --no-deps --requirement requirements-trainers.txt
	touch $@
