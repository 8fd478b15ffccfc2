"""What a file's name says of it, apart from its precision."""

import fnmatch
import re
from collections.abc import Sequence

_PRECISION = re.compile(
    r"(?<![a-z0-9])(u?d[-_])?i?q\d(_(k|0|1|nl|xx?s|s|m))?(_(s|m|l|xl))?(?![a-z0-9])"
    r"|(nv|mx)?fp(4|8|16|32)|(?<![a-z0-9])f(16|32)|bf16|float(16|32)|int[48]|nf4|w\da\d+|e4m3(fn)?|e5m2"
    r"|scaled|mixed|convrot|tensorwise|awq|mmproj|comfy(ui)?|(?<![a-z0-9])kj(?![a-z0-9])"
    r"| \(\d+\)$"  # A browser adds this to a second download.
)
_WORD_START = r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))"
_WORD_END = r"(?:(?![A-Za-z])|(?<=[a-z])(?=[A-Z]))"
_NOISE_LEVEL = re.compile(r"(high|low)(?=[-_ .]?noise)", re.IGNORECASE)
_BARE_LEVEL = re.compile(rf"{_WORD_START}(?i:(high|low)){_WORD_END}(?![-_ .]?(?i:vram|quality|res|step|light))")


def plain_name(name: str) -> str:
    """`qwen_3_4b_fp8_mixed.safetensors` and `Qwen3-4B-Q4_K_M.gguf` are both `qwen34b`."""
    stem = name.lower().rpartition(".")[0]
    return re.sub(r"[-_. ]", "", _PRECISION.sub("", stem))


def usualness(name: str, globs: Sequence[str]) -> int | None:
    """The place of the first glob that the name or its plain form matches."""
    forms = (name.lower(), plain_name(name))
    return next((n for n, glob in enumerate(globs) if any(fnmatch.fnmatchcase(form, glob) for form in forms)), None)


def noise_level(name: str) -> str | None:
    """`high` or `low`, for one of a pipeline's two DiTs. A name that has both words says nothing."""
    levels = {level.lower() for level in _NOISE_LEVEL.findall(name) or _BARE_LEVEL.findall(name)}
    return levels.pop() if len(levels) == 1 else None


def says_noise(name: str) -> bool:
    return _NOISE_LEVEL.search(name) is not None


def without_level(name: str) -> str:
    return (_NOISE_LEVEL if says_noise(name) else _BARE_LEVEL).sub("", name)
