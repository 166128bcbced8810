# The zoo's Mask R-CNN R50-FPN 3x, frozen, with an NBT head. One epoch is 7,400 iterations.
_BASE_: ../../configs/nbt_R101.yaml
MODEL:
  WEIGHTS: detectron2://COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_3x/137849600/model_final_f10217.pkl
  MASK_ON: True
  RESNETS:
    DEPTH: 50
  ROI_MASK_HEAD:
    NUM_CONV: 4
  CAPTION:
    FREEZE_DETECTOR: True
OUTPUT_DIR: output/masks
