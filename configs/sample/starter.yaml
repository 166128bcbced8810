# NBT and CGO on the papers' LSTM. The shipped starter model comes from configs/starter/.
_BASE_: Base-DETR.yaml
MODEL:
  CAPTION:
    HEADS: [NBT, CGO]
TEST:
  ROWS:
    - NAME: NBT
    - NAME: NBT plain search
      SET: [MODEL.CAPTION.HEADS, [NBT], MODEL.CAPTION.REPEAT_PENALTY, 0.0, MODEL.CAPTION.WORD_BONUS, 0.0]
    - NAME: NBT oracle
      SET: [MODEL.CAPTION.HEADS, [NBT], MODEL.CAPTION.SOURCE, ground_truth]
    - NAME: CGO k=1
      SET: [MODEL.CAPTION.HEADS, [CGO], MODEL.CAPTION.CGO.TOP_K, 1]
    - NAME: CGO k=3
      SET: [MODEL.CAPTION.HEADS, [CGO], MODEL.CAPTION.CGO.TOP_K, 3]
    - NAME: CGO k=5
      SET: [MODEL.CAPTION.HEADS, [CGO], MODEL.CAPTION.CGO.TOP_K, 5]
    - NAME: CGO k=10
      SET: [MODEL.CAPTION.HEADS, [CGO], MODEL.CAPTION.CGO.TOP_K, 10]
OUTPUT_DIR: output/sample_starter
