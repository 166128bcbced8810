"""A backbone small enough to train from scratch on a CPU, for the toy scenes."""

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, ResNet
from detectron2.modeling.backbone.resnet import BasicBlock, BasicStem


@BACKBONE_REGISTRY.register()
def build_detcap_toy_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    """One residual block in each of res2, res3 and res4, under an FPN."""
    widths, norm = [24, 24, 64, 80], cfg.MODEL.RESNETS.NORM
    stages = [
        [BasicBlock(widths[i], widths[i + 1], stride=2 if i else 1, norm=norm)] for i in range(3)
    ]
    stem = BasicStem(input_shape.channels, widths[0], norm)
    trunk = ResNet(stem, stages, out_features=["res2", "res3", "res4"])
    return FPN(trunk, cfg.MODEL.FPN.IN_FEATURES, cfg.MODEL.FPN.OUT_CHANNELS, cfg.MODEL.FPN.NORM)
