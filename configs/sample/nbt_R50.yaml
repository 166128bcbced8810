# Detector and NBT trained together on a CPU, from a few thousand COCO photos. The ResNet is
# DETR's, frozen; the FPN, the RPN, the box head and the caption head start from scratch.
_BASE_: ../Base-R101-FPN.yaml
MODEL:
  WEIGHTS: hf://facebook/detr-resnet-50
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  BACKBONE:
    FREEZE_AT: 5
  RESNETS:
    DEPTH: 50
    STRIDE_IN_1X1: False
    OUT_FEATURES: [res3, res4, res5]
  FPN:
    IN_FEATURES: [res3, res4, res5]
    OUT_CHANNELS: 128
    NORM: GN
  ANCHOR_GENERATOR:
    SIZES: [[32], [64], [128], [256]]
  RPN:
    IN_FEATURES: [p3, p4, p5, p6]
    PRE_NMS_TOPK_TRAIN: 300
    PRE_NMS_TOPK_TEST: 300
    POST_NMS_TOPK_TRAIN: 300
    POST_NMS_TOPK_TEST: 150
  ROI_HEADS:
    IN_FEATURES: [p3, p4, p5]
    BATCH_SIZE_PER_IMAGE: 128
    SCORE_THRESH_TEST: 0.02
  ROI_BOX_HEAD:
    FC_DIM: 512
    POOLER_SAMPLING_RATIO: 1
    CLS_AGNOSTIC_BBOX_REG: True
  CAPTION:
    HEADS: [NBT]
    WORD_VECTORS: ""
    WORD_DIM: 128
    MIN_WORD_COUNT: 4
    MAX_LENGTH: 16
    GT_TOP_UP_ITERS: 1400
    REGIONS:
      MAX_PER_IMAGE: 15
      SCORE_THRESH: 0.4
      GRID_SIZE: 4
    DECODER:
      EMBED_DIM: 256
      HIDDEN_DIM: 384
      ATTENTION_DIM: 192
      LOCATION_DIM: 64
      DROPOUT: 0.2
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
  MIN_SIZE_TRAIN: (288,)
  MAX_SIZE_TRAIN: 384
  MIN_SIZE_TEST: 288
  MAX_SIZE_TEST: 384
  PAD_STEP: 32
SOLVER:
  IMS_PER_BATCH: 4
  DETECTOR_OPTIMIZER: AdamW
  DETECTOR_STOP_ITER: 0
  BASE_LR: 0.0005
  WEIGHT_DECAY: 0.05
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 50
  STEPS: ()
  MAX_ITER: 2740
  CHECKPOINT_PERIOD: 1370
  CAPTION:
    BASE_LR: 0.002
    CLIP_NORM: 1.0
    # At that rate one step would swamp the layers that read 2,048 features.
    PARTS:
      - {NAME: NBT.decoder.region, BASE_LR: 0.0004}
      - {NAME: NBT.decoder.grid, BASE_LR: 0.0004}
      - {NAME: NBT.decoder.summary, BASE_LR: 0.0004}
TEST:
  EVAL_PERIOD: 685
SEED: 1
OUTPUT_DIR: output/sample_nbt_R50
