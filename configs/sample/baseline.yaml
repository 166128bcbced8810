# The Up-Down head, trained as the heads of starter.yaml are.
_BASE_: Base-DETR.yaml
MODEL:
  CAPTION:
    HEADS: [UpDown]
TEST:
  ROWS:
    - NAME: Baseline
    - NAME: Baseline plain search
      SET: [MODEL.CAPTION.REPEAT_PENALTY, 0.0, MODEL.CAPTION.WORD_BONUS, 0.0]
    - NAME: Baseline b=5
      SET: [MODEL.CAPTION.BEAM_SIZE, 5, MODEL.CAPTION.TOP_BEAMS, 5]
OUTPUT_DIR: output/sample_baseline
