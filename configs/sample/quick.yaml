# nbt_quick_R101.yaml's heads and rates over DETR's features, for three epochs of the sample.
# With MODEL.CAPTION.WEIGHTS new, heads of the same sizes start from scratch.
_BASE_: Base-DETR.yaml
MODEL:
  CAPTION:
    HEADS: [NBT]
    WEIGHTS: layout
    WORD_DIM: 48
    REGIONS:
      GRID_SIZE: 1
    DECODER:
      NAME: TransformerDecoder
      LAYERS: 3
      HIDDEN_DIM: 160
      ATTENTION_HEADS: 5
      ATTENTION_DIM: 32
      LOCATION_DIM: 64
      DROPOUT: 0.1
      FEATURE_DROPOUT: 0.2
    NBT:
      TARGETS: largest
SOLVER:
  MAX_ITER: 513
  CAPTION:
    BASE_LR: 0.0005
    WEIGHT_DECAY: 0.05
    PARTS:
      - {NAME: NBT.decoder.features, BASE_LR: 0.002}
TEST:
  EVAL_PERIOD: 171
  CAPTION_METRICS: [BLEU, CIDEr]
  ROWS:
    - NAME: NBT
OUTPUT_DIR: output/sample_quick
