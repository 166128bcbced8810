import io

import numpy as np
import pytest

from detcap import BatchCaptioner
from tests.helpers import photo

pa = pytest.importorskip("pyarrow")


def test_each_kind_of_batch_gives_the_captioners_records(tiny_weights, tmp_path, monkeypatch):
    monkeypatch.setattr("detcap.predict.batches.keep_freed_memory", lambda: None)
    photo(3).save(file := io.BytesIO(), "PNG")
    (tmp_path / "a.png").write_bytes(content := file.getvalue())
    captioner = BatchCaptioner(tiny_weights, {"guide": "dog"}, precision="fp32")
    record = captioner.captioner(content, guide="dog").to_dict()
    (caption,) = record["captions"]
    expected = {"id": 1, "caption": caption["text"], "confidence": None, "keywords": []}
    expected |= {"groundings": caption["groundings"], "detections": record["detections"]}
    tables = [
        captioner(pa.table({"id": [1, 2], "image": [content, b"junk"]})),
        captioner(pa.table({"id": [1, 2], "image": [{"bytes": content, "path": "a"}, None]})),
        captioner({"id": np.array([1, 2]), "image": [np.asarray(photo(3)), b""]}),
        captioner({"id": [1, 2], "image": [content] * 2, "error": [None, "cannot read it"]}),
    ]
    for table in tables:
        good, bad = table.to_pylist()
        assert good == expected | {"error": None} and table.schema == tables[0].schema
        assert bad["caption"] is None and "cannot read" in bad["error"]
    (row,) = captioner({"image": [str(tmp_path / "a.png")]}).to_pylist()
    assert row["image"].endswith("a.png") and row["caption"] == caption["text"]
    for batch, message in ({"jpg": []}, "image_key"), ({"image": [], "caption": []}, "rename"):
        with pytest.raises(ValueError, match=message):
            captioner(batch)
