_BASE_: Base-DETR.yaml
