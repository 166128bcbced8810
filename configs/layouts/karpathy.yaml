# Karpathy's split (NBT Table 2).
_BASE_: Base-Layouts.yaml
DATASETS:
  DECLARE:
    - &train
      NAME: layouts_karpathy_train
      CAPTIONS: coco-train2017-layouts/captions_train2017.json.gz
      INSTANCES: coco-train2017-layouts/instances_train2017.json.gz
      SPLIT: splits/karpathy
      PART: train
    - {<<: *train, NAME: layouts_karpathy_val, PART: val}
    - {<<: *train, NAME: layouts_karpathy_test, PART: test}
  TRAIN: ("layouts_karpathy_train",)
SOLVER:
  MAX_ITER: 1000
TEST:
  ROWS_DATASET: layouts_karpathy_test
  ROWS:
    - NAME: NBT
OUTPUT_DIR: output/layouts/karpathy
