# nbt_R101.yaml with a Transformer in place of the paper's two LSTMs.
_BASE_: nbt_R101.yaml
MODEL:
  CAPTION:
    DECODER:
      NAME: TransformerDecoder
      LAYERS: 4
      HIDDEN_DIM: 512
      ATTENTION_HEADS: 8
      ATTENTION_DIM: 128
      LOCATION_DIM: 128
      DROPOUT: 0.1
    NBT:
      TARGETS: largest
    REGIONS:
      # It reads only the grid's mean.
      GRID_SIZE: 1
SOLVER:
  CAPTION:
    BASE_LR: 0.0003
    WEIGHT_DECAY: 0.05
    CLIP_NORM: 1.0
OUTPUT_DIR: output/nbt_transformer_R101
