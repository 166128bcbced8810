# CGO joins. Both of its decoders start as NBT's, which stays as it is.
_BASE_: 1_layouts.yaml
MODEL:
  WEIGHTS: output/starter/1_layouts/model_final.pth
  CAPTION:
    HEADS: [NBT, CGO]
SOLVER:
  IMS_PER_BATCH: 32
  WARMUP_ITERS: 40
  MAX_ITER: 1600
  CAPTION:
    BASE_LR: 0.002
    PARTS:
      - {NAME: NBT, STOP_ITER: 0}
      - {NAME: CGO.left, BASE_LR: 0.004}
      - {NAME: CGO.classifier, BASE_LR: 0.004}
OUTPUT_DIR: output/starter/2_layouts_cgo
