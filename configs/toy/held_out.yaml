# A detector and all three heads, trained together. No training caption names a cross.
_BASE_: nbt.yaml
MODEL:
  CAPTION:
    HEADS: [CGO, NBT, UpDown]
    HELD_OUT: [cross]
    NBT:
      CONSTRAINTS: 1
      CONSTRAINT_MODE: novel
    CGO:
      THRESHOLD_DATASET: toy_val
SOLVER:
  MAX_ITER: 400
OUTPUT_DIR: output/toy_held_out
