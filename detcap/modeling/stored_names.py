"""The short names that a model's parts have, as attributes and in checkpoints."""

from typing import Any

from torch import nn

_OMITTED = "caption_branch", "detector"


class StoredNames(nn.Module):
    """Leaves the children "caption_branch" and "detector" out of their own children's names.

    So `model.caption_heads` and `model.roi_heads` can be read and replaced, a detector's own
    checkpoint loads as it is, and every other key of the state dict starts with "caption".
    """

    def __init__(self) -> None:
        super().__init__()
        self._prefix = ""  # of the load that is under way
        self._register_state_dict_hook(_shorten_keys)
        self.register_load_state_dict_post_hook(_shorten_report)

    def __getattr__(self, name: str) -> Any:
        holder = self._holder(name)
        return super().__getattr__(name) if holder is None else getattr(holder, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(getattr(type(self), name, None), property):
            object.__setattr__(self, name, value)  # `Module` would hide a new child behind it
        elif (holder := self._holder(name)) is not None:
            setattr(holder, name, value)
        else:
            super().__setattr__(name, value)

    def _holder(self, name: str) -> nn.Module | None:
        """The omitted child that has a child of this name, unless the model itself has one."""
        own = vars(self).get("_modules", {})
        holders = (own[x] for x in _OMITTED if own.get(x) is not None and name not in own)
        return next((holder for holder in holders if name in holder._modules), None)

    def _stored_name(self, key: str, prefix: str) -> str:
        child, _, rest = key.removeprefix(prefix).partition(".")
        is_ours = key.startswith(prefix) and child in self._modules
        return prefix + rest if is_ours and child in _OMITTED else key

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        own = {*self._modules, *self._parameters, *self._buffers} - {"detector"}
        of_branch, moved = self.caption_branch._modules, {}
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
