# For fit_tagger.py and then fit_namer.py: both learn from all 9,126 photos. The decoders read only
# the tagger's log-odds, so a better tagger can take the place of the one that they trained with.
_BASE_: 5_tags_cgo.yaml
MODEL:
  WEIGHTS: output/starter/7_tags_careful/model_final.pth
  CAPTION:
    NAMER:
      COUNT: 1753
DATASETS:
  TRAIN: ("train2017_photos", "sample_train")
OUTPUT_DIR: output/starter/8_finish
