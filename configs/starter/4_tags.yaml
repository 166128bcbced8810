# The starter's NBT head learns to read a word tagger. No batch has a photo: the layouts get
# features that are simulated after those of the 6,385 photos. One epoch is 2,120 iterations.
_BASE_: 1_layouts.yaml
MODEL:
  WEIGHTS: output/starter/4_tags/with_tagger.pth
  CAPTION:
    FEATURES: hf://google/siglip-base-patch16-224
    FEATURE_CACHE: output/starter/cache
    REGIONS:
      IN_FEATURE: siglip
    DECODER:
      # Simulated features have less noise than real ones, and this makes up for it.
      FEATURE_DROPOUT: 0.15
    TAGGER:
      WORDS: 3000
DATASETS:
  TRAIN: ("train2017_photos",)
  TRAIN_LAYOUTS: ("layouts_train",)
SOLVER:
  IMS_PER_BATCH: 128
  LAYOUTS_PER_BATCH: 128
  MAX_ITER: 5000
  CAPTION:
    BASE_LR: 0.004
TEST:
  EVAL_PERIOD: 2500
SEED: 2
OUTPUT_DIR: output/starter/4_tags
