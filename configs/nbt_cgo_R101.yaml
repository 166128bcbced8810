_BASE_: cgo_R101.yaml
MODEL:
  CAPTION:
    HEADS: [NBT, CGO]
SOLVER:
  CAPTION:
    # For NBT, as in nbt_R101.yaml; CGO's parts have their own schedules.
    BASE_LR: 0.0005
    GAMMA: 0.8
    DECAY_PERIOD: 22200
OUTPUT_DIR: output/nbt_cgo_R101
