"""Cut each grounded word's object out of a photo: word_masks.py RUN PHOTO FOLDER"""

import sys
from pathlib import Path

from detectron2.config import get_cfg
from detectron2.data.detection_utils import read_image
from detectron2.engine import DefaultPredictor
from PIL import Image

from detcap import add_detcap_config, merge_file


def main(run: str, photo: str, folder: str) -> None:
    cfg = get_cfg()
    add_detcap_config(cfg)
    merge_file(cfg, f"{run}/config.yaml")
    cfg.MODEL.WEIGHTS = f"{run}/model_best.pth"
    output = DefaultPredictor(cfg)(read_image(photo, "BGR"))

    caption, pixels = output["captions"][0], Image.fromarray(read_image(photo, "RGB"))
    print(caption.text)
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number, word in enumerate(caption.groundings):
        mask = output["instances"].pred_masks[word.instance].cpu().numpy()
        pixels.putalpha(Image.fromarray(mask).convert("L"))
        pixels.save(Path(folder, f"{number}_{word.word}.png"))


if __name__ == "__main__":
    main(*sys.argv[1:])
