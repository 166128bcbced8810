# Stage 2, which gives the shipped `layout`: NBT goes on by self-critical training.
_BASE_: 1_layouts.yaml
MODEL:
  WEIGHTS: output/starter/1_layouts/model_final.pth
  CAPTION:
    SELF_CRITICAL:
      HEADS: [NBT]
SOLVER:
  WARMUP_ITERS: 30
  MAX_ITER: 2400
  CAPTION:
    BASE_LR: 0.00006
    WEIGHT_DECAY: 0.0
TEST:
  EVAL_PERIOD: 300
OUTPUT_DIR: output/starter/2_layouts_self_critical
