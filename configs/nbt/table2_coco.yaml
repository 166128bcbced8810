# NBT's Table 2: COCO on Karpathy's split. One epoch is 5,665 iterations.
_BASE_: ../Base-Papers.yaml
SOLVER:
  MAX_ITER: 283250
  CHECKPOINT_PERIOD: 56650
  PATIENCE: 10
  CAPTION:
    BASE_LR: 0.0005
    GAMMA: 0.8
    DECAY_PERIOD: 16995
TEST:
  EVAL_PERIOD: 5665
  ROWS:
    - {NAME: NBT}
    - {NAME: NBT oracle, SET: [MODEL.CAPTION.SOURCE, ground_truth]}
OUTPUT_DIR: output/nbt_table2
