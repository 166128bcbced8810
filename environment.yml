name: detcap
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - detectron2=0.6
  - py-opencv=*=headless*
  - openjdk=17
  - pip
