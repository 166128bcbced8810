# A small detector and NBT, trained together from scratch on tools/make_toy_data.py's scenes.
VERSION: 2
MODEL:
  META_ARCHITECTURE: CaptionRCNN
  PIXEL_MEAN: [50.0, 50.0, 50.0]
  PIXEL_STD: [60.0, 60.0, 60.0]
  BACKBONE:
    NAME: build_detcap_toy_backbone
  RESNETS:
    NORM: BN
  FPN:
    IN_FEATURES: [res3, res4]
    OUT_CHANNELS: 32
  ANCHOR_GENERATOR:
    SIZES: [[24]]
    ASPECT_RATIOS: [[0.6, 1.0]]
  RPN:
    IN_FEATURES: [p3]
    BATCH_SIZE_PER_IMAGE: 64
    PRE_NMS_TOPK_TRAIN: 100
    PRE_NMS_TOPK_TEST: 100
    POST_NMS_TOPK_TRAIN: 40
    POST_NMS_TOPK_TEST: 24
    NMS_THRESH: 0.5
  ROI_HEADS:
    NAME: StandardROIHeads
    IN_FEATURES: [p3]
    NUM_CLASSES: 5
    BATCH_SIZE_PER_IMAGE: 24
    POSITIVE_FRACTION: 0.5
  ROI_BOX_HEAD:
    NAME: FastRCNNConvFCHead
    NUM_FC: 1
    FC_DIM: 128
    POOLER_RESOLUTION: 4
    POOLER_SAMPLING_RATIO: 1
    CLS_AGNOSTIC_BBOX_REG: True
  CAPTION:
    LEXICON: datasets/toy/lexicon.txt
    GRAD_SCALE: 1.0
    GT_TOP_UP_ITERS: 300
    MAX_LENGTH: 12
    WORD_DIM: 32
    REGIONS:
      IN_FEATURE: res3
      MAX_PER_IMAGE: 10
      GRID_SIZE: 2
    DECODER:
      EMBED_DIM: 64
      HIDDEN_DIM: 96
      ATTENTION_DIM: 64
      LOCATION_DIM: 64
      DROPOUT: 0.0
DATASETS:
  ROOT: datasets/toy
  DECLARE:
    - {NAME: toy_train, IMAGES: images, CAPTIONS: captions_train.json, INSTANCES: instances_train.json}
    - {NAME: toy_val, IMAGES: images, CAPTIONS: captions_val.json, INSTANCES: instances_val.json}
    - {NAME: toy_test, IMAGES: images, CAPTIONS: captions_test.json, INSTANCES: instances_test.json}
  TRAIN: ("toy_train",)
  TEST: ("toy_val",)
DATALOADER:
  NUM_WORKERS: 0
INPUT:
  MIN_SIZE_TRAIN: (96,)
  MAX_SIZE_TRAIN: 96
  MIN_SIZE_TEST: 96
SOLVER:
  IMS_PER_BATCH: 8
  DETECTOR_OPTIMIZER: AdamW
  BASE_LR: 0.003
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 20
  MAX_ITER: 900
  STEPS: ()
  CAPTION:
    BASE_LR: 0.005
    CLIP_NORM: 1.0
TEST:
  IMS_PER_BATCH: 8
  CAPTION_METRICS: [BLEU, ROUGE-L, CIDEr]
SEED: 1
OUTPUT_DIR: output/toy_nbt
