# NBT's Table 1: Flickr30k Entities on Karpathy's split. One epoch is 2,900 iterations.
_BASE_: ../Base-Papers.yaml
MODEL:
  ROI_HEADS:
    # As many as the phrases yield. The zoo's class layers do not fit, so they start afresh.
    NUM_CLASSES: 0
  CAPTION:
    FREEZE_DETECTOR: False
    GRAD_SCALE: 0.0
    GT_TOP_UP_ITERS: 29000
DATASETS:
  TRAIN: ("flickr30k_train",)
  TEST: ("flickr30k_val",)
SOLVER:
  IMS_PER_BATCH: 10
  BASE_LR: 0.005
  STEPS: (29000, 43500)
  MAX_ITER: 145000
  CHECKPOINT_PERIOD: 29000
  PATIENCE: 10
  CAPTION:
    BASE_LR: 0.0005
    GAMMA: 0.8
    DECAY_PERIOD: 8700
TEST:
  EVAL_PERIOD: 2900
  ROWS_DATASET: flickr30k_test
  ROWS:
    - {NAME: NBT}
    - {NAME: NBT oracle, SET: [MODEL.CAPTION.SOURCE, ground_truth]}
OUTPUT_DIR: output/nbt_table1
