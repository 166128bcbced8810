# NBT learns from COCO train2017's captions and boxes, with no photo. Karpathy's val and test
# images are left out. One epoch is 1,696 iterations. projects/starter has the whole recipe.
VERSION: 2
MODEL:
  META_ARCHITECTURE: CaptionedDetector
  CAPTION:
    HEADS: [NBT]
    DETECTOR: GivenBoxes
    FREEZE_DETECTOR: True
    WORD_DIM: 48
    MIN_WORD_COUNT: 40
    MAX_LENGTH: 16
    REGIONS:
      IN_FEATURE: ""
      MAX_PER_IMAGE: 15
      SCORE_THRESH: 0.5
      GRID_SIZE: 1
    DECODER:
      NAME: TransformerDecoder
      LAYERS: 3
      HIDDEN_DIM: 160
      ATTENTION_HEADS: 5
      ATTENTION_DIM: 32
      LOCATION_DIM: 64
      DROPOUT: 0.0
    NBT:
      TARGETS: largest
    CGO:
      CLASSIFIER_LABELS: captions
DATASETS:
  ROOT: datasets
  DECLARE:
    - NAME: layouts_train
      CAPTIONS: coco-train2017-layouts/captions_train2017.json.gz
      INSTANCES: coco-train2017-layouts/instances_train2017.json.gz
      SPLIT: splits/karpathy
      PART: train
    - NAME: train2017_photos
      IMAGES: coco-train2017-photos/images
      CAPTIONS: coco-train2017-photos/captions.json.gz
      INSTANCES: coco-train2017-photos/instances.json.gz
    - NAME: sample_train
      IMAGES: coco-sample/images
      CAPTIONS: coco-sample/annotations/captions_train.json
      INSTANCES: coco-sample/annotations/instances_train.json
    - NAME: sample_val
      IMAGES: coco-sample/images
      CAPTIONS: coco-sample/annotations/captions_val.json
      INSTANCES: coco-sample/annotations/instances_val.json
    - NAME: sample_test
      IMAGES: coco-sample/images
      CAPTIONS: coco-sample/annotations/captions_test.json
      INSTANCES: coco-sample/annotations/instances_test.json
  TRAIN: ("layouts_train",)
  TEST: ("sample_val",)
  DETECTION_FILES_TEST: ("datasets/coco-sample/detections/detr_val.json",)
DATALOADER:
  NUM_WORKERS: 0
  ASPECT_RATIO_GROUPING: False
INPUT:
  BOX_NOISE: detr
  FORMAT: RGB
  MIN_SIZE_TEST: 512
  MAX_SIZE_TEST: 640
SOLVER:
  IMS_PER_BATCH: 64
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 100
  STEPS: ()
  MAX_ITER: 6000
  CHECKPOINT_PERIOD: 500
  CAPTION:
    BASE_LR: 0.006
    WEIGHT_DECAY: 0.05
    CLIP_NORM: 1.0
TEST:
  EVAL_PERIOD: 3000
  IMS_PER_BATCH: 32
  CAPTION_METRICS: [BLEU, CIDEr]
SEED: 1
OUTPUT_DIR: output/starter/1_layouts
