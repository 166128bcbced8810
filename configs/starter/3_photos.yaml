# Stage 3: stage 1's heads learn to see, from DINOv2's features of the sample's 2,741 training
# photos and DETR's boxes on them. One epoch is 86 iterations.
_BASE_: 1_layouts.yaml
MODEL:
  WEIGHTS: output/starter/1_layouts/model_final.pth
  CAPTION:
    FEATURES: hf://facebook/dinov2-small
    FEATURE_CACHE: output/starter/cache
    REGIONS:
      IN_FEATURE: dinov2
    DECODER:
      DROPOUT: 0.05
      FEATURE_DROPOUT: 0.3
DATASETS:
  TRAIN: ("sample_train",)
  DETECTION_FILES_TRAIN: ("datasets/coco-sample/detections/detr_train.json",)
SOLVER:
  WARMUP_ITERS: 20
  MAX_ITER: 344
  CAPTION:
    BASE_LR: 0.0003
    # The residuals start at zero, and have the most to learn.
    PARTS:
      - {NAME: NBT.decoder.features, BASE_LR: 0.003}
      - {NAME: CGO.left.features, BASE_LR: 0.003}
      - {NAME: CGO.right.features, BASE_LR: 0.003}
      - {NAME: CGO.classifier.features, BASE_LR: 0.003}
TEST:
  EVAL_PERIOD: 0
OUTPUT_DIR: output/starter/3_photos
