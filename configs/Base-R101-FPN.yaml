# The model zoo's R101-FPN 3x Faster R-CNN, trained on with caption heads on COCO 2017.
# One epoch is 7,400 iterations.
VERSION: 2
MODEL:
  META_ARCHITECTURE: CaptionRCNN
  WEIGHTS: detectron2://COCO-Detection/faster_rcnn_R_101_FPN_3x/137851257/model_final_f6e8b1.pkl
  BACKBONE:
    NAME: build_resnet_fpn_backbone
  RESNETS:
    DEPTH: 101
    OUT_FEATURES: [res2, res3, res4, res5]
  FPN:
    IN_FEATURES: [res2, res3, res4, res5]
  ANCHOR_GENERATOR:
    SIZES: [[32], [64], [128], [256], [512]]
  RPN:
    IN_FEATURES: [p2, p3, p4, p5, p6]
    PRE_NMS_TOPK_TRAIN: 2000
    PRE_NMS_TOPK_TEST: 1000
    POST_NMS_TOPK_TRAIN: 1000
    POST_NMS_TOPK_TEST: 1000
  ROI_HEADS:
    NAME: StandardROIHeads
    IN_FEATURES: [p2, p3, p4, p5]
  ROI_BOX_HEAD:
    NAME: FastRCNNConvFCHead
    NUM_FC: 2
    POOLER_RESOLUTION: 7
  CAPTION:
    WORD_VECTORS: https://nlp.stanford.edu/data/glove.6B.zip
DATASETS:
  TRAIN: ("coco_2017_train_captions",)
  TEST: ("coco_2017_val_captions",)
INPUT:
  MIN_SIZE_TRAIN: (640, 672, 704, 736, 768, 800)
  PAD_STEP: 64
SOLVER:
  IMS_PER_BATCH: 16
  # The detector has finished its schedule. It adapts for two epochs at its last rate, and the
  # heads then go on alone.
  BASE_LR: 0.0002
  STEPS: ()
  DETECTOR_STOP_ITER: 14800
  MAX_ITER: 222000
  CHECKPOINT_PERIOD: 22200
TEST:
  EVAL_PERIOD: 7400
