# NBT's Table 4: eight objects that no training caption names. One epoch is 4,140 iterations.
_BASE_: ../Base-Papers.yaml
MODEL:
  CAPTION:
    HELD_OUT: [bottle, bus, couch, microwave, pizza, suitcase, tennis racket, zebra]
    SUBSTITUTES:
      - [bottle, cup]
      - [bus, car]
      - [couch, chair]
      - [microwave, oven]
      - [pizza, cake]
      - [suitcase, handbag]
      - [tennis racket, baseball bat]
      - [zebra, horse]
DATASETS:
  TRAIN: ("coco_held_out_train",)
  TEST: ("coco_held_out_val",)
SOLVER:
  MAX_ITER: 207000
  CHECKPOINT_PERIOD: 41400
  PATIENCE: 10
  CAPTION:
    BASE_LR: 0.0005
    GAMMA: 0.8
    DECAY_PERIOD: 12420
TEST:
  EVAL_PERIOD: 4140
  ROWS_DATASET: coco_held_out_test
  ROWS:
    - {NAME: NBT+G, SET: [MODEL.CAPTION.BEAM_SIZE, 1]}
    - {NAME: NBT+T1, SET: [MODEL.CAPTION.NBT.CONSTRAINTS, 1]}
    - {NAME: NBT+T2, SET: [MODEL.CAPTION.NBT.CONSTRAINTS, 2]}
OUTPUT_DIR: output/nbt_table4
