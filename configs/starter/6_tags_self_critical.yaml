# NBT goes on by self-critical training, which also charges for words that the tagger doubts.
_BASE_: 5_tags_cgo.yaml
MODEL:
  WEIGHTS: output/starter/5_tags_cgo/model_final.pth
  CAPTION:
    SELF_CRITICAL:
      HEADS: [NBT]
SOLVER:
  WARMUP_ITERS: 20
  MAX_ITER: 1000
  CAPTION:
    BASE_LR: 0.0003
    WEIGHT_DECAY: 0.0
    PARTS: []
SEED: 3
OUTPUT_DIR: output/starter/6_tags_self_critical
