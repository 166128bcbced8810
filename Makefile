VENV ?= .venv
RUN := PATH="$(abspath $(VENV))/bin:$$PATH"
BROWSER := build/browser
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))) $(MAMBA_EXE) $(CONDA_EXE))
BUILD ?= $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo cuda || echo cpu)
TOY := --config-file configs/toy/nbt.yaml
TRAINED := MODEL.WEIGHTS output/toy_nbt/model_best.pth DATASETS.TEST '("toy_test",)'

.PHONY: caption demo test quality gpu-check lint env

export PHOTOS
# The shell reads PHOTOS from the environment, so any folder name is safe.
caption: override PHOTOS := $(value PHOTOS)
caption: env
	@test -n "$$PHOTOS" || { echo "Name the photos: make caption PHOTOS=folder"; exit 2; }
	@$(RUN) detcap caption $(ARGS) -- "$$PHOTOS"

demo: env
	test -e datasets/toy/instances_test.json || $(RUN) python tools/make_toy_data.py
	$(RUN) python tools/train_net.py $(TOY)
	$(RUN) python tools/train_net.py $(TOY) --eval-only $(TRAINED)
	$(RUN) python tools/draw_captions.py $(TOY) $(TRAINED)

test: env $(BROWSER)/.created
	$(RUN):"$(abspath $(BROWSER))/bin" python -m pytest -n 2 -m "not quality" $(ARGS)

# The long checks that models learn, and those on Ray, which CI has no time for.
quality: env
	$(RUN) python -m pip install --quiet --editable ".[ray]"
	$(RUN) python -m pytest -m quality $(ARGS)

# The doctor, the GPU tests and the benchmark, in 8 minutes at most. Without a GPU, a rehearsal.
gpu-check: env
	$(RUN) python tools/gpu_check.py $(ARGS)

lint: env
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports

env: $(VENV)/.installed

$(VENV)/.created: environment.yml
	@test -n "$(CONDA)" || { \
	  echo "Building the environment needs micromamba, mamba or conda. Get micromamba from"; \
	  echo "https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html"; \
	  echo "or follow the pip route in README.md."; exit 1; }
	@test ! -e "$(VENV)" || test -d "$(VENV)/conda-meta" || { \
	  echo "$(VENV) exists and is not a conda environment; move it, or pass VENV=folder."; exit 1; }
	rm -rf "$(VENV)"
	mkdir -p build
	sed -e 's/detectron2=0.6$$/&=$(BUILD)*/' -e 's/#$(BUILD) //' environment.yml > build/environment.yml
	"$(CONDA)" env create --yes --quiet --prefix "$(abspath $(VENV))" --file build/environment.yml
	touch $@

$(VENV)/.installed: $(VENV)/.created pyproject.toml setup.py
	$(RUN) python -m pip install --quiet --editable ".[dev]"
	touch $@

# For the test of the gallery.
$(BROWSER)/.created:
	rm -rf "$(BROWSER)"
	"$(CONDA)" create --yes --quiet --prefix "$(abspath $(BROWSER))" --override-channels \
	  --channel conda-forge firefox geckodriver
	touch $@
