# A detector that finishes a schedule like the zoo's 3x, in 1/131 of the steps.
_BASE_: ../nbt_R50.yaml
MODEL:
  CAPTION:
    PRECISION: bf16
SOLVER:
  LR_SCHEDULER_NAME: WarmupMultiStepLR
  STEPS: (1600, 1900)
  MAX_ITER: 2055
TEST:
  EVAL_PERIOD: 0
  CAPTION_METRICS: [CIDEr]
OUTPUT_DIR: output/schedules/detector
