# Heads alone, over a frozen DETR, on a few thousand COCO photos. One epoch is 171 iterations.
VERSION: 2
MODEL:
  META_ARCHITECTURE: CaptionedDetector
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  RESNETS:
    STRIDE_IN_1X1: False
    OUT_FEATURES: [res5]
  CAPTION:
    DETECTOR: hf://facebook/detr-resnet-50
    FREEZE_DETECTOR: True
    FEATURE_CACHE: output/sample_cache
    WORD_DIM: 64
    MIN_WORD_COUNT: 4
    MAX_LENGTH: 16
    REPEAT_PENALTY: 3.0
    WORD_BONUS: 0.4
    REGIONS:
      MAX_PER_IMAGE: 15
      SCORE_THRESH: 0.7
      SCORE_THRESH_TEST: 0.9
      GRID_SIZE: 3
    DECODER:
      EMBED_DIM: 160
      HIDDEN_DIM: 256
      ATTENTION_DIM: 128
      LOCATION_DIM: 32
      DROPOUT: 0.3
      FEATURE_DROPOUT: 0.5
DATASETS:
  ROOT: datasets/coco-sample
  DECLARE:
    - NAME: sample_train
      IMAGES: images
      CAPTIONS: annotations/captions_train.json
      INSTANCES: annotations/instances_train.json
    - NAME: sample_val
      IMAGES: images
      CAPTIONS: annotations/captions_val.json
      INSTANCES: annotations/instances_val.json
    - NAME: sample_test
      IMAGES: images
      CAPTIONS: annotations/captions_test.json
      INSTANCES: annotations/instances_test.json
  TRAIN: ("sample_train",)
  TEST: ("sample_val",)
DATALOADER:
  NUM_WORKERS: 0
INPUT:
  FORMAT: RGB
  MIN_SIZE_TEST: 512
  MAX_SIZE_TEST: 640
SOLVER:
  IMS_PER_BATCH: 16
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 50
  STEPS: ()
  MAX_ITER: 2736
  CAPTION:
    BASE_LR: 0.003
    WEIGHT_DECAY: 0.1
    CLIP_NORM: 1.0
    # At that rate one step would swamp the layers that read 2,048 features.
    PARTS:
      - {NAME: NBT.decoder.region, BASE_LR: 0.0006}
      - {NAME: NBT.decoder.grid, BASE_LR: 0.0006}
      - {NAME: NBT.decoder.summary, BASE_LR: 0.0006}
      - {NAME: CGO.left.region, BASE_LR: 0.0006}
      - {NAME: CGO.left.grid, BASE_LR: 0.0006}
      - {NAME: CGO.left.summary, BASE_LR: 0.0006}
      - {NAME: CGO.right.region, BASE_LR: 0.0006}
      - {NAME: CGO.right.grid, BASE_LR: 0.0006}
      - {NAME: CGO.right.summary, BASE_LR: 0.0006}
      - {NAME: UpDown.decoder.region, BASE_LR: 0.0006}
      - {NAME: UpDown.decoder.grid, BASE_LR: 0.0006}
      - {NAME: UpDown.decoder.summary, BASE_LR: 0.0006}
      - {NAME: CGO.classifier, BASE_LR: 0.0006}
TEST:
  EVAL_PERIOD: 684
  IMS_PER_BATCH: 16
  ROWS_DATASET: sample_test
SEED: 1
