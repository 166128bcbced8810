import pytest

from tests.helpers import SMALL, config


@pytest.fixture
def make_cfg(scenes, tmp_path):
    """Each test's data sets have their own names, since the catalog outlives a test."""

    def make(*options, val=None):
        names = [f"{tmp_path.name}_{split}" for split in ("train", "val")]
        declared = [
            {
                "NAME": name,
                "IMAGES": "images",
                "CAPTIONS": f"captions_{split}.json",
                "INSTANCES": f"instances_{split}.json",
            }
            for name, split in zip(names, ("train", "val"), strict=True)
        ]
        declared[1] |= val or {}
        return config(
            "toy/nbt.yaml",
            *(
                *SMALL,
                "DATASETS.ROOT",
                scenes,
                "DATASETS.DECLARE",
                declared,
                "OUTPUT_DIR",
                tmp_path,
            ),
            *(
                "DATASETS.TRAIN",
                names[:1],
                "DATASETS.TEST",
                names[1:],
                "MODEL.CAPTION.LEXICON",
                scenes / "lexicon.txt",
            ),
            *options,
        )

    return make
