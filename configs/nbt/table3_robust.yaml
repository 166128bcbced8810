# NBT's Table 3: Robust-COCO, with Up-Down beside it. One epoch is 5,512 iterations.
_BASE_: ../Base-Papers.yaml
MODEL:
  CAPTION:
    HEADS: [NBT, UpDown]
DATASETS:
  TRAIN: ("coco_robust_train",)
  TEST: ("coco_robust_val",)
SOLVER:
  MAX_ITER: 275600
  CHECKPOINT_PERIOD: 55120
  PATIENCE: 10
  CAPTION:
    BASE_LR: 0.0005
    GAMMA: 0.8
    DECAY_PERIOD: 16536
TEST:
  EVAL_PERIOD: 5512
  ROWS_DATASET: coco_robust_test
  ROWS:
    - {NAME: NBT}
    - {NAME: NBT oracle, SET: [MODEL.CAPTION.HEADS, [NBT], MODEL.CAPTION.SOURCE, ground_truth]}
OUTPUT_DIR: output/nbt_table3
