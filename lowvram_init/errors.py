"""The errors that a user's input can cause."""

from collections.abc import Sequence

_MOST_LISTED = 40


class LowVramError(Exception):
    """A fault in the input. The message names the cause and the cure."""


class CheckpointError(LowVramError):
    """The model's files are missing, damaged, or not what its config describes."""


class OptionError(LowVramError):
    """An option or argument has a value that cannot be used."""


class BudgetError(LowVramError):
    """The model or the request does not fit the memory or disk that there is."""


class UnsupportedError(LowVramError):
    """A feature or an upstream version that this loader cannot work with."""


class NonFiniteError(LowVramError):
    """A component gave NaN or infinity in a request."""


def listed(problems: Sequence[str]) -> str:
    """One indented line per problem, cut off where the list stops being readable."""
    lines = [f"\n  - {problem}" for problem in problems[:_MOST_LISTED]]
    if len(problems) > _MOST_LISTED:
        lines.append(f"\n  - and {len(problems) - _MOST_LISTED} more")
    return "".join(lines)


def first_line(error: BaseException) -> str:
    """Another library's exception, short enough to quote in a message."""
    text = str(error).strip().partition("\n")[0][:300]
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
