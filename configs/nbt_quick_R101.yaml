# For one GPU: the zoo's detector stays frozen, and the shipped `layout` heads learn to read its
# RoIAlign features. Their sizes and words come from that file. One epoch is 7,400 iterations.
_BASE_: Base-R101-FPN.yaml
MODEL:
  CAPTION:
    HEADS: [NBT]
    WEIGHTS: layout
    FREEZE_DETECTOR: True
    WORD_VECTORS: ""
    MIN_WORD_COUNT: 20
    MAX_LENGTH: 16
    REGIONS:
      MAX_PER_IMAGE: 15
      GRID_SIZE: 1
    DECODER:
      DROPOUT: 0.1
      FEATURE_DROPOUT: 0.2
    NBT:
      TARGETS: largest
SOLVER:
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 50
  MAX_ITER: 37000
  CAPTION:
    BASE_LR: 0.0005
    WEIGHT_DECAY: 0.05
    CLIP_NORM: 1.0
    # These start at zero, and have the most to learn.
    PARTS:
      - {NAME: NBT.decoder.features, BASE_LR: 0.002}
TEST:
  IMS_PER_BATCH: 8
OUTPUT_DIR: output/nbt_quick_R101
