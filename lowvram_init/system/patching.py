"""Replace an attribute of another library for the length of a `with` block."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def patched(owner: object, name: str, replacement: object) -> Iterator[None]:
    original = vars(owner)[name]  # not getattr, which would unwrap a classmethod
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)
