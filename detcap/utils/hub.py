"""Downloads from the Hugging Face hub."""

import contextlib
import os
from collections.abc import Sequence

PREFIX = "hf://"
WEIGHTS = "model.safetensors"
# A head fits only the weights that it was trained on, so these do not follow their main branch.
REVISIONS = {
    "facebook/detr-resnet-50": "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "google/owlvit-base-patch32": "cbc355fb364588351c5d51c7f74465e8e7ec6f72",
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
}


def download(
    reference: str,
    names: Sequence[str] = (WEIGHTS,),
    option: str = "for a detector: --detector, or MODEL.CAPTION.DETECTOR",
) -> str:
    """The local folder that holds the files `names` of a model. A cached copy needs no network.

    Args:
        reference: `hf://owner/name`, `hf://owner/name@revision`, or a local folder.
        option: where the user can name a folder, for the message if the download fails.
    """
    listed = " and ".join(names)
    if not reference.startswith(PREFIX):
        if not all(os.path.isfile(os.path.join(reference, name)) for name in names):
            raise FileNotFoundError(f"{reference} must be a folder with {listed}")
        return reference
    repo, revision = _pinned(reference)
    with contextlib.suppress(OSError, ValueError):
        return _fetch(repo, revision, names, cached=True)
    try:
        return _fetch(repo, revision, names, cached=False)
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        cause = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(": .")
        raise OSError(
            f"cannot download {repo} ({cause}). Try again, or download {listed} from "
            f"https://huggingface.co/{repo}/tree/{revision} into a folder, and name that in "
            f"place of {reference} ({option})."
        ) from error


def is_local(reference: str, names: Sequence[str]) -> bool:
    """Whether `download` would need no network."""
    if not reference.startswith(PREFIX):
        return True
    with contextlib.suppress(OSError, ValueError):
        return bool(_fetch(*_pinned(reference), names, cached=True))
    return False


def _pinned(reference: str) -> tuple[str, str]:
    repo, _, revision = reference.removeprefix(PREFIX).partition("@")
    return repo, revision or REVISIONS.get(repo, "main")


def _fetch(repo: str, revision: str, names: Sequence[str], cached: bool) -> str:
    from huggingface_hub import hf_hub_download

    for name in names:
        path = hf_hub_download(repo, name, revision=revision, local_files_only=cached)
        folder = os.path.normpath(path[: -len(name)])
        revision = os.path.basename(folder)  # the commit, so that all files come from one
    return folder
