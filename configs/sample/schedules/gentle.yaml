# nbt_R101.yaml's schedule in the same proportion, with a new head. res5 trains too, so that the
# head's gradients reach the detector.
_BASE_: detector.yaml
MODEL:
  WEIGHTS: output/schedules/detector/model_final.pth
  BACKBONE:
    FREEZE_AT: 4
  CAPTION:
    WEIGHTS: new
    GT_TOP_UP_ITERS: 0
SOLVER:
  BASE_LR: 0.000005
  STEPS: ()
  DETECTOR_STOP_ITER: 113
  WARMUP_ITERS: 8
  MAX_ITER: 1690
  CAPTION:
    DECAY_PERIOD: 169
TEST:
  EVAL_PERIOD: 338
OUTPUT_DIR: output/schedules/gentle
