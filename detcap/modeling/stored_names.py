"""The names that a model's weights have in checkpoints."""

from typing import Any

from torch import nn


class StoredNames(nn.Module):
    """Leaves the names of the children "caption_branch" and "detector" out of the state dict.

    So a detector's own checkpoint loads as it is, and every other key starts with "caption".
    """

    def __init__(self) -> None:
        super().__init__()
        self._prefix = ""  # of the load that is under way
        self._register_state_dict_hook(_shorten_keys)
        self.register_load_state_dict_post_hook(_shorten_report)

    def _stored_name(self, key: str, prefix: str) -> str:
        child, _, rest = key.removeprefix(prefix).partition(".")
        is_ours = key.startswith(prefix) and child in self._modules
        return prefix + rest if is_ours and child in ("caption_branch", "detector") else key

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        own = {*self._modules, *self._parameters, *self._buffers} - {"detector"}
        of_branch, moved = dict(self.get_submodule("caption_branch").named_children()), {}
        for key in [key for key in state if key.startswith(prefix)]:
            name = key.removeprefix(prefix)
            if (first := name.partition(".")[0]) in of_branch:
                moved[f"{prefix}caption_branch.{name}"] = state.pop(key)
            elif "detector" in self._modules and first not in own:
                moved[f"{prefix}detector.{name}"] = state.pop(key)
        state.update(moved)
        self._prefix = prefix
        super()._load_from_state_dict(state, prefix, *args)


def _shorten_keys(model: StoredNames, state: dict[str, Any], prefix: str, _: Any) -> None:
    entries = [(model._stored_name(key, prefix), value) for key, value in state.items()]
    state.clear()
    state.update(entries)


def _shorten_report(model: StoredNames, report: Any) -> None:
    for keys in report.missing_keys, report.unexpected_keys:
        keys[:] = [model._stored_name(key, model._prefix) for key in keys]
