# What `detcap fit` puts over the config of the trained model that it starts from.
VERSION: 2
MODEL:
  CAPTION:
    FREEZE_DETECTOR: True
    COMPACT_CACHE: False
    GT_TOP_UP_ITERS: 0
    HELD_OUT: []
    LANGUAGE: ""
    TOKENIZER: written
    MIN_WORD_COUNT: 2
    CAPTIONS_PER_IMAGE: 1
    SELF_CRITICAL:
      HEADS: []
    # Your captions decide which words and names are used.
    GENDERED: True
    TAGGER:
      DOUBT_COST: 0.0
      GENDER_MARGIN: -100.0
    NAMER:
      THRESH: 1.0
DATASETS:
  DECLARE: []
  TRAIN: ()
  TRAIN_LAYOUTS: ()
  TEST: ()
  DETECTION_FILES_TRAIN: ()
  DETECTION_FILES_TEST: ()
DATALOADER:
  NUM_WORKERS: 0
SOLVER:
  IMS_PER_BATCH: 32
  ACCUMULATION_STEPS: 1
  REFERENCE_WORLD_SIZE: 0
  LAYOUTS_PER_BATCH: 0
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 10
  STEPS: ()
  MAX_ITER: 100000
  # Rounds after the first that may pass without a gain.
  PATIENCE: 1
  CAPTION:
    BASE_LR: 0.0003
    WEIGHT_DECAY: 0.0
    CLIP_NORM: 1.0
    DECAY_PERIOD: 0
    # A few photos would only teach it that most classes are never there.
    PARTS:
      - {NAME: CGO.classifier, BASE_LR: 0.0}
TEST:
  # The steps of a round. 0: chosen from the number of captions.
  EVAL_PERIOD: 0
  ROWS: []
  EXPECTED_RESULTS: []
SEED: 1
