# For comparison: the detector trains throughout, at the last two rates of its own schedule.
_BASE_: gentle.yaml
SOLVER:
  BASE_LR: 0.00005
  STEPS: (563,)
  DETECTOR_STOP_ITER: 0
OUTPUT_DIR: output/schedules/long
