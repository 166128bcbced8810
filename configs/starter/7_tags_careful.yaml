# NBT goes on with a reward that also charges for places, colours, postures and counts that the
# references do not bear out.
_BASE_: 6_tags_self_critical.yaml
MODEL:
  WEIGHTS: output/starter/6_tags_self_critical/model_final.pth
  CAPTION:
    SELF_CRITICAL:
      REWARD: careful_cider
      TEMPERATURE: 0.8
SOLVER:
  MAX_ITER: 3000
  CAPTION:
    BASE_LR: 0.0004
SEED: 4
OUTPUT_DIR: output/starter/7_tags_careful
