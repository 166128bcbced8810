_BASE_: Base-R101-FPN.yaml
MODEL:
  CAPTION:
    HEADS: [NBT]
SOLVER:
  CAPTION:
    # The paper's Adam schedule: 5e-4, times 0.8 every three epochs.
    BASE_LR: 0.0005
    GAMMA: 0.8
    DECAY_PERIOD: 22200
OUTPUT_DIR: output/nbt_R101
