_BASE_: Base-R101-FPN.yaml
MODEL:
  CAPTION:
    HEADS: [CGO]
    CGO:
      # Photos of train2017 that training leaves out, so that val2017 stays unseen.
      THRESHOLD_DATASET: coco_2017_train_aside
SOLVER:
  MAX_ITER: 592000
  CAPTION:
    # The paper's schedules: LSTM-L for 80 epochs, LSTM-R for 40 and the classifier for 20.
    PARTS:
      - {NAME: CGO.left, BASE_LR: 0.0001, GAMMA: 0.1, DECAY_PERIOD: 148000}
      - {NAME: CGO.right, BASE_LR: 0.0001, GAMMA: 0.1, DECAY_PERIOD: 148000, STOP_ITER: 296000}
      - {NAME: CGO.classifier, BASE_LR: 0.0001, GAMMA: 0.1, DECAY_PERIOD: 74000, STOP_ITER: 148000}
OUTPUT_DIR: output/cgo_R101
