# Stage 4, which gives the starter: NBT goes on by self-critical training. Layouts fill half of each
# batch, since it would soon know the rewards of so few photos by heart.
_BASE_: 3_photos.yaml
MODEL:
  WEIGHTS: output/starter/3_photos/model_final.pth
  CAPTION:
    SELF_CRITICAL:
      HEADS: [NBT]
    DECODER:
      DROPOUT: 0.0
DATASETS:
  TRAIN_LAYOUTS: ("layouts_train",)
SOLVER:
  LAYOUTS_PER_BATCH: 16
  WARMUP_ITERS: 30
  MAX_ITER: 1500
  CAPTION:
    BASE_LR: 0.00007
    WEIGHT_DECAY: 0.0
    PARTS:
      - {NAME: NBT.decoder.features, BASE_LR: 0.0004}
TEST:
  EVAL_PERIOD: 500
OUTPUT_DIR: output/starter/4_photos_self_critical
