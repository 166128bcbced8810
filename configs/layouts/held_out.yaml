# Eight objects that no training caption names (NBT Table 4, CGO Table 3).
_BASE_: Base-Layouts.yaml
MODEL:
  CAPTION:
    HEADS: [CGO, NBT, UpDown]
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
    CGO:
      CLASSIFIER_LABELS: captions
      THRESHOLD_DATASET: layouts_held_out_val
DATASETS:
  DECLARE:
    - &train
      NAME: layouts_held_out_train
      CAPTIONS: coco-train2017-layouts/captions_train2017.json.gz
      INSTANCES: coco-train2017-layouts/instances_train2017.json.gz
      SPLIT: splits/nbt/split_noc_coco.json
      PART: train
    - {<<: *train, NAME: layouts_held_out_val, PART: val}
    - {<<: *train, NAME: layouts_held_out_test, PART: test}
  TRAIN: ("layouts_held_out_train",)
SOLVER:
  MAX_ITER: 1400
TEST:
  ROWS_DATASET: layouts_held_out_test
  ROWS:
    - NAME: CGO
      SET: [MODEL.CAPTION.HEADS, [CGO], MODEL.CAPTION.BEAM_SIZE, 1]
    - NAME: NBT+G
      SET: [MODEL.CAPTION.HEADS, [NBT, UpDown], MODEL.CAPTION.BEAM_SIZE, 1]
    - NAME: NBT+T2
      SET: [MODEL.CAPTION.HEADS, [NBT], MODEL.CAPTION.BEAM_SIZE, 1, MODEL.CAPTION.NBT.CONSTRAINTS, 2]
OUTPUT_DIR: output/layouts/held_out
