# CGO joins the starter, as it joined `layout`.
_BASE_: 4_tags.yaml
MODEL:
  WEIGHTS: output/starter/4_tags/model_final.pth
  CAPTION:
    HEADS: [NBT, CGO]
SOLVER:
  IMS_PER_BATCH: 64
  LAYOUTS_PER_BATCH: 64
  WARMUP_ITERS: 40
  MAX_ITER: 2000
  CAPTION:
    BASE_LR: 0.0015
    PARTS:
      - {NAME: NBT, STOP_ITER: 0}
      - {NAME: CGO.left, BASE_LR: 0.004}
      - {NAME: CGO.classifier, BASE_LR: 0.004}
OUTPUT_DIR: output/starter/5_tags_cgo
