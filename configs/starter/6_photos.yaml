# NBT goes on by self-critical training, on photos that the tagger has not learned from.
_BASE_: 5_tags_cgo.yaml
MODEL:
  WEIGHTS: output/starter/5_tags_cgo/model_final.pth
  CAPTION:
    SELF_CRITICAL:
      HEADS: [NBT]
DATASETS:
  TRAIN: ("sample_train",)
  DETECTION_FILES_TRAIN: ("datasets/coco-sample/detections/detr_train.json",)
  TRAIN_LAYOUTS: ()
SOLVER:
  IMS_PER_BATCH: 32
  LAYOUTS_PER_BATCH: 0
  WARMUP_ITERS: 20
  MAX_ITER: 600
  CAPTION:
    BASE_LR: 0.0002
    WEIGHT_DECAY: 0.0
    PARTS: []
SEED: 3
OUTPUT_DIR: output/starter/6_photos
