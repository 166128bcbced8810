# A small detector and CGO, trained together from scratch on the toy scenes.
_BASE_: nbt.yaml
MODEL:
  CAPTION:
    HEADS: [CGO]
SOLVER:
  MAX_ITER: 1700
OUTPUT_DIR: output/toy_cgo
