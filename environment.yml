name: detcap
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  # The Makefile narrows this to the CUDA or the CPU build.
  - detectron2=0.6
  # Earlier releases can run code from a checkpoint. Later ones are untested.
  - pytorch>=2.10,<2.11
  # Detectron2 imports OpenCV without requiring it.
  - py-opencv=*=headless*
  # For METEOR and the tokenizer of the caption scores.
  - openjdk=17
  - pip
  # The CUDA build also gets these. Triton compiles its launcher with them at first use.
  #cuda - gcc
  #cuda - cuda-cudart-dev
