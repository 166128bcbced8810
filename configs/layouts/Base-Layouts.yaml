# The papers' experiments without pixels: small Transformer heads, trained briefly on the true boxes
# and captions of COCO train2017, and tested on true boxes too.
VERSION: 2
MODEL:
  META_ARCHITECTURE: CaptionedDetector
  CAPTION:
    TOKENIZER: words
    HEADS: [NBT, UpDown]
    DETECTOR: GivenBoxes
    FREEZE_DETECTOR: True
    WORD_DIM: 32
    MIN_WORD_COUNT: 60
    MAX_LENGTH: 16
    REGIONS:
      IN_FEATURE: ""
      MAX_PER_IMAGE: 15
      GRID_SIZE: 1
    DECODER:
      NAME: TransformerDecoder
      LAYERS: 2
      HIDDEN_DIM: 96
      ATTENTION_HEADS: 3
      ATTENTION_DIM: 32
      LOCATION_DIM: 64
      DROPOUT: 0.0
    NBT:
      TARGETS: largest
DATASETS:
  ROOT: datasets
  TEST: ()
DATALOADER:
  NUM_WORKERS: 0
  ASPECT_RATIO_GROUPING: False
INPUT:
  BOX_NOISE: ""
SOLVER:
  IMS_PER_BATCH: 32
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 100
  STEPS: ()
  CHECKPOINT_PERIOD: 1000
  CAPTION:
    BASE_LR: 0.005
    WEIGHT_DECAY: 0.05
    CLIP_NORM: 1.0
TEST:
  IMS_PER_BATCH: 64
  CAPTION_METRICS: [BLEU, CIDEr]
SEED: 1
