# NBT goes on by self-critical training, which gives the shipped `layout`.
_BASE_: 2_layouts_cgo.yaml
MODEL:
  WEIGHTS: output/starter/2_layouts_cgo/model_final.pth
  CAPTION:
    SELF_CRITICAL:
      HEADS: [NBT]
SOLVER:
  WARMUP_ITERS: 30
  MAX_ITER: 2400
  CAPTION:
    BASE_LR: 0.0002
    WEIGHT_DECAY: 0.0
    PARTS: []
TEST:
  EVAL_PERIOD: 1200
OUTPUT_DIR: output/starter/3_layouts_self_critical
