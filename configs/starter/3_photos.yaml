# Stage 3: `layout` learns to see, from DINOv2's features of the sample's 2,741 training photos.
# Most of each batch is layouts, with features that are simulated after those photos'.
# Run it, and stage 4, with projects/starter/main.py.
_BASE_: 1_layouts.yaml
MODEL:
  WEIGHTS: layout
  CAPTION:
    FEATURES: hf://facebook/dinov2-small
    FEATURE_CACHE: output/starter/cache
    REGIONS:
      IN_FEATURE: dinov2
    DECODER:
      # Simulated features tell more of their captions than real ones do, and this hides it.
      FEATURE_DROPOUT: 0.35
DATASETS:
  TRAIN: ("sample_train",)
  DETECTION_FILES_TRAIN: ("datasets/coco-sample/detections/detr_train.json",)
  TRAIN_LAYOUTS: ("layouts_train",)
SOLVER:
  LAYOUTS_PER_BATCH: 28
  WARMUP_ITERS: 60
  MAX_ITER: 2100
  CHECKPOINT_PERIOD: 700
  CAPTION:
    BASE_LR: 0.0009
    # These start at zero, and have the most to learn.
    PARTS:
      - {NAME: NBT.decoder.features.scene, BASE_LR: 0.004}
      - {NAME: CGO.left.features.scene, BASE_LR: 0.004}
      - {NAME: CGO.right.features.scene, BASE_LR: 0.004}
      - {NAME: CGO.classifier.features, BASE_LR: 0.004}
TEST:
  EVAL_PERIOD: 700
SEED: 2
OUTPUT_DIR: output/starter/3_photos
