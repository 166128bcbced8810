# What the papers' experiments share: a frozen detector, 16 words, and one test of the best on val.
# Their batches count captions, five to an image, so 20 images are a batch of 100.
_BASE_: Base-R101-FPN.yaml
MODEL:
  CAPTION:
    FREEZE_DETECTOR: True
    TOKENIZER: words
    MAX_LENGTH: 16
    MIN_WORD_COUNT: 5
DATASETS:
  TRAIN: ("coco_karpathy_train",)
  TEST: ("coco_karpathy_val",)
SOLVER:
  IMS_PER_BATCH: 20
  DETECTOR_STOP_ITER: 0
TEST:
  IMS_PER_BATCH: 8
  ROWS_DATASET: coco_karpathy_test
