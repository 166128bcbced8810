# All three heads, with no training caption that names one of the papers' eight objects.
_BASE_: Base-DETR.yaml
MODEL:
  CAPTION:
    HEADS: [CGO, NBT, UpDown]
    HELD_OUT: [bottle, bus, couch, microwave, pizza, suitcase, tennis racket, zebra]
    SUBSTITUTES:
      - [bottle, cup]
      - [bus, car]
      - [couch, chair]
      - [microwave, oven]
      - [pizza, cake]
      - [suitcase, handbag]
      - [tennis racket, baseball bat]
      - [zebra, horse]
    CGO:
      CLASSIFIER_LABELS: captions
      THRESHOLD_DATASET: sample_val
SOLVER:
  MAX_ITER: 1368
TEST:
  ROWS:
    # Better on val: only held-out classes guide, and other photos get a plain caption.
    - NAME: CGO
      SET: [MODEL.CAPTION.HEADS, [CGO], MODEL.CAPTION.CGO.P_O, 1.0]
    - NAME: CGO p_o=0.9
      SET: [MODEL.CAPTION.HEADS, [CGO]]
    - NAME: NBT+G
      SET: [MODEL.CAPTION.HEADS, [NBT], MODEL.CAPTION.BEAM_SIZE, 1]
    - NAME: NBT+T1
      SET: [MODEL.CAPTION.HEADS, [NBT], MODEL.CAPTION.NBT.CONSTRAINTS, 1]
    - NAME: NBT+T2
      SET: [MODEL.CAPTION.HEADS, [NBT], MODEL.CAPTION.NBT.CONSTRAINTS, 2]
    - NAME: Baseline
      SET: [MODEL.CAPTION.HEADS, [UpDown]]
OUTPUT_DIR: output/sample_held_out
