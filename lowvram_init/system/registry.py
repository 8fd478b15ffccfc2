"""Find the members of an extension point, so that adding one is adding a file."""

import importlib
import pkgutil


def import_members(package: str) -> None:
    """Import every module of `package`. Each registers what it defines."""
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        importlib.import_module(f"{package}.{module.name}")
