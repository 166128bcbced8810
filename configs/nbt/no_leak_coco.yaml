# NBT's Table 2 with a detector that has seen no val or test image: it starts from ImageNet, and
# trains beside the head on Karpathy's training images, for as many epochs as the zoo's did.
_BASE_: table2_coco.yaml
MODEL:
  WEIGHTS: detectron2://ImageNetPretrained/MSRA/R-101.pkl
  CAPTION:
    FREEZE_DETECTOR: False
    GRAD_SCALE: 0.0
    GT_TOP_UP_ITERS: 56650
SOLVER:
  BASE_LR: 0.02
  STEPS: (168000, 200000)
  MAX_ITER: 216000
  PATIENCE: 0
  CAPTION:
    # Slower than the paper's, so that the head still learns once the detector is good.
    DECAY_PERIOD: 22660
OUTPUT_DIR: output/nbt_no_leak
