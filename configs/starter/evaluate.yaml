# For --eval-only: the shipped starter's captions, and the box AP of the DETR that it reads.
_BASE_: 8_finish.yaml
MODEL:
  WEIGHTS: starter
  CAPTION:
    DETECTOR: DetrOnDemand
    FEATURE_CACHE: ""
    REPEAT_PENALTY: 3.0
    WORD_BONUS: 0.5
    REGIONS:
      SCORE_THRESH_TEST: 0.9
    TAGGER:
      DOUBT_COST: 1.0
DATASETS:
  TEST: ("sample_test",)
  DETECTION_FILES_TEST: ()
TEST:
  IMS_PER_BATCH: 1
OUTPUT_DIR: output/starter/evaluate
