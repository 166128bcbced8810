# The robust split (NBT Table 3).
_BASE_: Base-Layouts.yaml
DATASETS:
  DECLARE:
    - &train
      NAME: layouts_robust_train
      CAPTIONS: coco-train2017-layouts/captions_train2017.json.gz
      INSTANCES: coco-train2017-layouts/instances_train2017.json.gz
      SPLIT: splits/nbt/split_robust_coco.json
      PART: train
    - {<<: *train, NAME: layouts_robust_val, PART: val}
    - {<<: *train, NAME: layouts_robust_test, PART: test}
  TRAIN: ("layouts_robust_train",)
SOLVER:
  MAX_ITER: 1000
TEST:
  ROWS_DATASET: layouts_robust_test
  ROWS:
    - NAME: NBT
OUTPUT_DIR: output/layouts/robust
