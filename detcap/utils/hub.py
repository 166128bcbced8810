"""Downloads from the Hugging Face hub."""

import os
from collections.abc import Callable, Sequence

PREFIX = "hf://"
WEIGHTS = "model.safetensors"
# A head fits only the weights that it was trained on, so these do not follow their main branch.
REVISIONS = {
    "facebook/detr-resnet-50": "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "google/owlvit-base-patch32": "cbc355fb364588351c5d51c7f74465e8e7ec6f72",
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
}
# With the SHA-256 of their weights, by which an export knows a local copy.
USUAL_DETR = (
    "facebook/detr-resnet-50",
    "830f5e2eeaada8c8c8281779dcc8ab12833972eb8514ed0a35be6c1d4420ad81",
)
USUAL_SIGLIP = (
    "google/siglip-base-patch16-224",
    "2c63cb7d1f2e95ba501893cbb8faeb4ea9a3af295498d35097126228659c2af8",
)
USUAL_DINOV2 = (
    "facebook/dinov2-small",
    "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
)


def download(
    reference: str,
    names: Sequence[str] = (WEIGHTS,),
    option: str = "for a detector: --detector, or MODEL.CAPTION.DETECTOR",
    alternative: str = "",
) -> str:
    """The local folder that holds some files of a model. With a cached copy, nothing is sent.

    Args:
        reference: `hf://owner/name`, `hf://owner/name@revision`, or a local folder.
        names: the files.
        option: where the user can name a folder, for the message if the download fails.
        alternative: a sentence with another way out, for that message.
    """
    listed = " and ".join(names)
    if not reference.startswith(PREFIX):
        if not all(os.path.isfile(os.path.join(reference, name)) for name in names):
            raise FileNotFoundError(f"{reference} must be a folder with {listed}")
        return reference
    repo, revision = _pinned(reference)
    try:
        return _folder(_cached, repo, revision, names) or _folder(_fetch, repo, revision, names)
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        cause = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(": .")
        raise OSError(
            f"cannot download {repo} ({cause}). Try again, or download {listed} from "
            f"https://huggingface.co/{repo}/tree/{revision} into a folder, and name that in "
            f"place of {reference} ({option}). {alternative}".rstrip()
        ) from error


def is_local(reference: str, names: Sequence[str]) -> bool:
    """Whether `download` would need no network."""
    return not reference.startswith(PREFIX) or bool(_folder(_cached, *_pinned(reference), names))


def _pinned(reference: str) -> tuple[str, str]:
    repo, _, revision = reference.removeprefix(PREFIX).partition("@")
    return repo, revision or REVISIONS.get(repo, "main")


def _folder(
    get: Callable[[str, str, str], object], repo: str, revision: str, names: Sequence[str]
) -> str:
    """The folder in which `get` has all the files, or "" if it lacks one."""
    for name in names:
        if not isinstance(path := get(repo, name, revision), str):
            return ""
        folder = os.path.normpath(path[: -len(name)])
        revision = os.path.basename(folder)  # the commit, so that all files come from one
    return folder


def _cached(repo: str, name: str, revision: str) -> object:
    # Not `hf_hub_download(local_files_only=True)`, which contacts the hub to build its headers.
    from huggingface_hub import try_to_load_from_cache

    return try_to_load_from_cache(repo, name, revision=revision)


def _fetch(repo: str, name: str, revision: str) -> object:
    """The user's token is sent only for a model that the hub refuses without it."""
    from huggingface_hub import get_token, hf_hub_download
    from huggingface_hub.errors import RepositoryNotFoundError  # also for private and gated ones

    try:
        return hf_hub_download(repo, name, revision=revision, token=False)
    except RepositoryNotFoundError:
        if repo in REVISIONS or not get_token():
            raise
    return hf_hub_download(repo, name, revision=revision)
