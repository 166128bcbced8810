import importlib
import sys

import pytest

from tests.helpers import ROOT


@pytest.fixture
def project(monkeypatch):
    """Imports a project's module, whose entries leave the registry again after the test."""

    def load(folder, module, registry):
        monkeypatch.syspath_prepend(ROOT / "projects" / folder)
        monkeypatch.setattr(registry, "_obj_map", dict(registry))
        sys.modules.pop(module, None)
        return importlib.import_module(module)

    return load
