"""Replace an attribute of another library for the length of a `with` block."""

import contextlib
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any


@contextlib.contextmanager
def patched(owner: object, name: str, replacement: object) -> Iterator[None]:
    original = vars(owner)[name]  # not getattr, which would unwrap a classmethod
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


def shadowed(instance: object, name: str, value: object) -> contextlib.AbstractContextManager[None]:
    """For one instance, whether the attribute is its own or its class's."""
    return entries_replaced(vars(instance), {name: value})


@contextlib.contextmanager
def entries_replaced(table: MutableMapping[str, Any], entries: Mapping[str, object]) -> Iterator[None]:
    """Those that the table had keep their places in its order."""
    before = {name: table[name] for name in entries if name in table}
    try:
        table.update(entries)
        yield
    finally:
        for name in entries.keys() - before.keys():
            table.pop(name, None)
        table.update(before)
