PYTHON ?= python3
DATA ?= ../shared/data

.PHONY: demo test test-services test-oldest bench gpu gpu-on-cpu

demo: .venv-demo/ready
	.venv-demo/bin/python examples/demo.py

test: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/pytest -n 2

test-services: .venv/services-ready build/services/bin/weed
	.venv/bin/pytest tests/services

# Transformers has three floors: for feeding a trainer from a Loader, for the other integrations, and for text.
# Two tests cannot judge 5.12: there the plain Trainer evaluates one to NaN, and the other's gradients are huge.
test-oldest: .venv-oldest/ready
	.venv-oldest/bin/pip install --quiet transformers==5.25.1
	.venv-oldest/bin/pytest -n 2
	.venv-oldest/bin/pytest tests/services/test_ray.py
	.venv-oldest/bin/pip install --quiet transformers==5.12.0
	.venv-oldest/bin/pip uninstall --quiet --yes kernels  # It came with the later version, and breaks this one.
	.venv-oldest/bin/pytest -n 2 $(foreach name,*attention compact attach losses models,tests/integrations/test_$(name).py) \
		-k "not (model_init or right_on_images and gemma3)"
	.venv-oldest/bin/pip install --quiet transformers==4.57.1
	.venv-oldest/bin/pytest -n 2 tests/text

bench: .venv-bench/ready
	.venv-bench/bin/python benchmarks/run.py $(DATA) $(ONLY)

# In the environment that is active, since it needs a build of torch for CUDA. That must have the dependencies of
# ".[transformers,jax,plot]", pytest, pytest-xdist and hypothesis. It needs no network. With TRL, it has more cases.
gpu:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'torch finds no CUDA device.'"
	$(call on_device,-n 4,--width 512 --layers 8 --vocabulary 32768 --steps 200,)

# The same programs at a small size, to see that they run before a GPU is paid for.
gpu-on-cpu:
	$(call on_device,,--layers 1 --steps 2 --only steps attach,--width 64 --layers 1 --vocabulary 256)

gpu gpu-on-cpu: export PYTHONPATH := src:$(PYTHONPATH)
define on_device
	$(PYTHON) -m pytest $(1) tests/feed/test_devices.py tests/integrations/test_*attention.py
	$(PYTHON) benchmarks/sharing.py $(3)
	$(PYTHON) benchmarks/training.py $(2)
endef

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

# The tests need a recent TRL and sentence-transformers, whose requirements do not go with the oldest versions.
.venv-oldest/ready: pyproject.toml tests/oldest.txt
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet --editable ".[test]" ray==2.49.0 --constraint tests/oldest.txt
	.venv-oldest/bin/pip install --quiet --no-deps "trl==1.21.*" "sentence-transformers==6.3.*"
	touch $@
