"""Downloads from the Hugging Face hub."""

import contextlib
import os
from typing import Any

PREFIX = "hf://"
WEIGHTS = "model.safetensors"


def download(reference: str) -> str:
    """The local path of `hf://owner/name`, or of `hf://owner/name@revision`."""
    from huggingface_hub import hf_hub_download

    repo, _, revision = reference.removeprefix(PREFIX).partition("@")
    try:
        return hf_hub_download(repo, WEIGHTS, revision=revision or None)
    except (OSError, ValueError) as error:
        raise OSError(
            f"cannot fetch {reference}: {error}\nDownload model.safetensors from "
            f"https://huggingface.co/{repo} and set MODEL.WEIGHTS to its path."
        ) from error


def download_folder(reference: str) -> str:
    """A folder with the weights and config of a hub model. A folder is taken as it is."""
    from huggingface_hub import hf_hub_download

    names = "config.json", WEIGHTS
    if not reference.startswith(PREFIX):
        if not all(os.path.isfile(os.path.join(reference, name)) for name in names):
            raise FileNotFoundError(f"{reference} must be a folder with {' and '.join(names)}")
        return reference
    repo, _, revision = reference.removeprefix(PREFIX).partition("@")

    def fetch(offline: bool) -> str:
        options: dict[str, Any] = {"revision": revision or None, "local_files_only": offline}
        return os.path.dirname([hf_hub_download(repo, name, **options) for name in names][-1])

    # The cached copy first: it needs no network, and is what the heads were trained on.
    with contextlib.suppress(OSError, ValueError):
        return fetch(offline=True)
    try:
        return fetch(offline=False)
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        raise OSError(
            f"cannot fetch the detector {repo} ({type(error).__name__}). Download "
            f"{' and '.join(names)} from https://huggingface.co/{repo} into a folder, and name "
            "that with --detector, or as MODEL.CAPTION.DETECTOR."
        ) from error
