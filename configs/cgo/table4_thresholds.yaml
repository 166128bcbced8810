# CGO's Table 4: in-domain and out-of-domain scores by p_o. It is Table 3's model: after that run,
# `--eval-only MODEL.WEIGHTS output/cgo_table3/model_best.pth` saves training it again.
_BASE_: table3_held_out.yaml
MODEL:
  CAPTION:
    HEADS: [CGO]
TEST:
  ROWS:
    - {NAME: CGO p_o=0.5, SET: [MODEL.CAPTION.CGO.P_O, 0.5]}
    - {NAME: CGO p_o=0.7, SET: [MODEL.CAPTION.CGO.P_O, 0.7]}
    - {NAME: CGO p_o=0.9, SET: [MODEL.CAPTION.CGO.P_O, 0.9]}
OUTPUT_DIR: output/cgo_table4
