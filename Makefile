PYTHON ?= python3
DATA ?= ../shared/data

.PHONY: demo test test-services test-oldest bench gpu

demo: .venv-demo/ready
	.venv-demo/bin/python examples/demo.py

test: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/pytest -n 2

test-services: .venv/services-ready build/services/bin/weed
	.venv/bin/pytest tests/services

test-oldest: .venv-oldest/ready
	.venv-oldest/bin/pytest -n 2

bench: .venv-bench/ready
	.venv-bench/bin/python benchmarks/run.py $(DATA) $(ONLY)

# In the environment that is active, since it needs a build of torch for CUDA: pip install ".[dev]" there first.
gpu:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'torch finds no CUDA device.'"
	$(PYTHON) -m pytest tests/feed/test_devices.py tests/integrations/test_attention.py
	$(PYTHON) benchmarks/training.py $(DATA) --width 512 --layers 8 --vocabulary 32768 --steps 500

.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable .
	touch $@

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable ".[dev]"
	touch $@

.venv/services-ready: .venv/ready
	.venv/bin/pip install --quiet --editable ".[dev,ray]" s3fs
	touch $@

build/services/bin/weed:
	micromamba create --yes --quiet --prefix $(CURDIR)/build/services --channel conda-forge seaweedfs

.venv-bench/ready: pyproject.toml benchmarks/requirements.txt benchmarks/requirements-bare.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet --editable . --requirement benchmarks/requirements.txt
	.venv-bench/bin/pip install --quiet --no-deps --requirement benchmarks/requirements-bare.txt
	touch $@

# The tests need a recent TRL, which asks for a datasets that does not go with the oldest pyarrow.
.venv-oldest/ready: pyproject.toml tests/oldest.txt
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet --editable ".[dev]" --constraint tests/oldest.txt
	.venv-oldest/bin/pip install --quiet --no-deps "trl>=1.20"
	touch $@
