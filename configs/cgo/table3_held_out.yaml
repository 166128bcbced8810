# CGO's Table 3: eight objects that no training caption names. One epoch is 4,140 iterations.
_BASE_: ../Base-Papers.yaml
MODEL:
  CAPTION:
    HEADS: [CGO, UpDown]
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
      THRESHOLD_DATASET: coco_held_out_val
DATASETS:
  TRAIN: ("coco_held_out_train",)
  TEST: ("coco_held_out_val",)
SOLVER:
  MAX_ITER: 331200
  CHECKPOINT_PERIOD: 41400
  CAPTION:
    # LSTM-L for 80 epochs, LSTM-R and the baseline for 40, and the classifier for 20.
    PARTS:
      - {NAME: CGO.left, BASE_LR: 0.0001, GAMMA: 0.1, DECAY_PERIOD: 82800}
      - {NAME: CGO.right, BASE_LR: 0.0001, GAMMA: 0.1, DECAY_PERIOD: 82800, STOP_ITER: 165600}
      - {NAME: UpDown, BASE_LR: 0.0001, GAMMA: 0.1, DECAY_PERIOD: 82800, STOP_ITER: 165600}
      - {NAME: CGO.classifier, BASE_LR: 0.0001, GAMMA: 0.1, DECAY_PERIOD: 41400, STOP_ITER: 82800}
TEST:
  EVAL_PERIOD: 20700
  ROWS_DATASET: coco_held_out_test
  ROWS:
    - {NAME: CGO}
OUTPUT_DIR: output/cgo_table3
