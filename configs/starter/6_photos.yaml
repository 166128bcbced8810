# Stage 4, which gives the starter: NBT goes on by self-critical training.
_BASE_: 3_photos.yaml
MODEL:
  WEIGHTS: output/starter/3_photos/model_final.pth
  CAPTION:
    SELF_CRITICAL:
      HEADS: [NBT]
SOLVER:
  LAYOUTS_PER_BATCH: 24
  WARMUP_ITERS: 30
  MAX_ITER: 1200
  CHECKPOINT_PERIOD: 400
  CAPTION:
    BASE_LR: 0.00008
    WEIGHT_DECAY: 0.0
    PARTS:
      - {NAME: NBT.decoder.features.scene, BASE_LR: 0.0003}
TEST:
  EVAL_PERIOD: 400
SEED: 3
OUTPUT_DIR: output/starter/4_photos_self_critical
