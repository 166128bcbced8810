"""Someone's own R-CNN, with detcap's trained heads on its own classes."""

from typing import Any

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN

from detcap import CaptionBranch, detect_proposals


@META_ARCH_REGISTRY.register()
class TalkingRCNN(GeneralizedRCNN):
    """Faster or Mask R-CNN, whose outputs have "captions" too."""

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__(cfg)
        (train,) = cfg.DATASETS.TRAIN
        sentences = [x["captions"] for x in DatasetCatalog.get(train)]
        classes = MetadataCatalog.get(train).thing_classes
        self.captions = CaptionBranch.from_pretrained(
            "layout", self.backbone.output_shape(), classes, sentences=sentences
        )

    def forward(self, inputs: list[dict[str, Any]]) -> Any:
        images = self.preprocess_image(inputs)
        features = self.backbone(images.tensor)
        truth = [x["instances"].to(self.device) for x in inputs] if self.training else None
        proposals, rpn_losses = self.proposal_generator(images, features, truth)
        found, box_losses = self.roi_heads(images, features, proposals, truth)
        if self.training:  # the ROI heads have given sampled proposals, and no detections
            found = detect_proposals(self.roi_heads, images, features, proposals)
            return rpn_losses | box_losses | self.captions(features, found, inputs)
        captions = self.captions(features, found, inputs)
        outputs = self._postprocess(found, inputs, images.image_sizes)
        return [x | {"captions": own} for x, own in zip(outputs, captions, strict=True)]
