# The Up-Down captioner on stored bottom-up features, with Karpathy's split. No photo is read.
# Run it with projects/bottom_up/main.py.
VERSION: 2
MODEL:
  META_ARCHITECTURE: CaptionedDetector
  CAPTION:
    HEADS: [UpDown]
    DETECTOR: GivenRegions
    FREEZE_DETECTOR: True
    REGIONS:
      IN_FEATURE: regions
      CHANNELS: 2048
      NMS_THRESH: 1.0
      GRID_SIZE: 1
DATASETS:
  ROOT: datasets
  DECLARE:
    - {NAME: regions_train, PART: train, CAPTIONS: dataset_coco.json}
    - {NAME: regions_val, PART: val, CAPTIONS: dataset_coco.json}
    - {NAME: regions_test, PART: test, CAPTIONS: dataset_coco.json}
  REGION_FEATURES: ("trainval_36/trainval_resnet101_faster_rcnn_genome_36.tsv",)
  TRAIN: ("regions_train",)
  TEST: ("regions_val",)
DATALOADER:
  ASPECT_RATIO_GROUPING: False
SOLVER:
  IMS_PER_BATCH: 20
  STEPS: ()
  MAX_ITER: 170000
  CAPTION:
    DECAY_PERIOD: 17000
TEST:
  EVAL_PERIOD: 5665
  IMS_PER_BATCH: 32
OUTPUT_DIR: output/bottom_up
