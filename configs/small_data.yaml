# What `detcap fit` adds to a detector's own config: a narrow head for a few thousand captions.
# It sets the length of the run from the number of photos, and stops when val stops improving.
VERSION: 2
MODEL:
  CAPTION:
    HEADS: [NBT]
    FREEZE_DETECTOR: True
    MIN_WORD_COUNT: 2
    WORD_VECTORS: ""
    WORD_DIM: 64
    REPEAT_PENALTY: 3.0
    REGIONS:
      MAX_PER_IMAGE: 20
      GRID_SIZE: 3
    DECODER:
      EMBED_DIM: 160
      HIDDEN_DIM: 256
      ATTENTION_DIM: 128
      LOCATION_DIM: 32
      DROPOUT: 0.3
DATALOADER:
  NUM_WORKERS: 0
SOLVER:
  IMS_PER_BATCH: 16
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 50
  STEPS: ()
  PATIENCE: 5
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
  IMS_PER_BATCH: 8
  CAPTION_METRICS: [BLEU, ROUGE-L, CIDEr]
SEED: 1
