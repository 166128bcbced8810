# CGO's Table 2: several captions from one guide. It is Table 1's model: after that run,
# `--eval-only MODEL.WEIGHTS output/cgo_table1/model_best.pth` saves training it again.
_BASE_: table1_each_object.yaml
MODEL:
  CAPTION:
    HEADS: [CGO]
TEST:
  ROWS:
    - NAME: Caption label, 2 objects
      SET: [MODEL.CAPTION.CGO.TOP_K, 20, MODEL.CAPTION.CGO.GUIDE_SOURCE, captions, MODEL.CAPTION.CGO.VARIANTS, 2]
    - NAME: Caption label, 3 objects
      SET: [MODEL.CAPTION.CGO.TOP_K, 20, MODEL.CAPTION.CGO.GUIDE_SOURCE, captions, MODEL.CAPTION.CGO.VARIANTS, 3]
    - NAME: Detection label, 2 objects
      SET: [MODEL.CAPTION.CGO.TOP_K, 20, MODEL.CAPTION.CGO.GUIDE_SOURCE, ground_truth, MODEL.CAPTION.CGO.VARIANTS, 2]
    - NAME: Detection label, 3 objects
      SET: [MODEL.CAPTION.CGO.TOP_K, 20, MODEL.CAPTION.CGO.GUIDE_SOURCE, ground_truth, MODEL.CAPTION.CGO.VARIANTS, 3]
OUTPUT_DIR: output/cgo_table2
