"""Check that all that this loader patches in other libraries, or uses of their private parts, is still there."""

import importlib
import importlib.util
import inspect
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from lowvram_init.errors import UnsupportedError, first_line, listed
from lowvram_init.integrations import families
from lowvram_init.integrations.huggingface.private_names import HUGGINGFACE_MENTIONS
from lowvram_init.integrations.libraries import refuse_a_mismatch_with_torch
from lowvram_init.integrations.omni.upstream_names import MENTIONS, PATCH_POINTS

_TESTED_VLLM = {"vllm": "0.32.0", "vllm-omni": "0.32.0rc1"}
_TESTED_HUGGINGFACE = {"diffusers": "0.43.0", "transformers": "5.19.0"}


def installed(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "not installed"


def moved() -> list[str]:
    mentions = [MENTIONS, HUGGINGFACE_MENTIONS, *(family.patch_points for family in families.FAMILIES)]
    return [*_moved_attributes(), *(problem for own in mentions for problem in _lost_mentions(own))]


def _moved_attributes() -> list[str]:
    problems = []
    for module, path, parameters in PATCH_POINTS:
        try:
            found = importlib.import_module(module)
        except Exception as error:  # a broken install raises anything
            refuse_a_mismatch_with_torch(error)
            problems.append(f"{module} cannot be imported ({first_line(error)})")
            continue
        try:
            for name in path.split("."):
                found = getattr(found, name)
        except (ImportError, AttributeError):
            problems.append(f"{module}.{path} is gone")
            continue
        have = inspect.signature(found).parameters if parameters else {}  # type: ignore[arg-type]
        problems += [f"{module}.{path} no longer takes {name}" for name in parameters if name not in have]
    return list(dict.fromkeys(problems))  # A module with several points fails to import once for each.


def _lost_mentions(mentions: Mapping[str, tuple[str, ...]]) -> list[str]:
    problems = []
    for file, names in mentions.items():
        if (text := _source_text(file)) is not None:  # an optional package, such as peft, may be absent
            problems += [f"{file} no longer has {name}" for name in names if name not in text]
    return problems


def lacks_pipeline(name: str) -> bool:
    """Whether the installed vLLM-Omni has no pipeline of this name. By its text, since importing it takes long."""
    texts = [_source_text(f"vllm_omni/diffusion/{file}") for file in ("registry.py", "data.py")]
    return all(text and f'"{name}"' not in text for text in texts)


def is_in_diffusers(name: str) -> bool:
    return f'"{name}"' in (_source_text("diffusers/__init__.py") or "")


def _source_text(file: str) -> str | None:
    """None where its package is not installed, and empty where that has no such file."""
    package = importlib.util.find_spec(file.partition("/")[0])
    if package is None or package.origin is None:
        return None
    path = Path(package.origin).parents[1] / file
    return path.read_text(encoding="utf-8") if path.exists() else ""


def refusal(problems: list[str], versions: dict[str, str] = _TESTED_VLLM) -> UnsupportedError:
    here = " and ".join(f"{name} {installed(name)}" for name in versions)
    tested = " ".join(f"{name}=={version}" for name, version in versions.items())
    return UnsupportedError(
        f"lowvram-init {installed('lowvram-init')} cannot work with {here}:{listed(problems)}\n"
        f"Upgrade lowvram-init, or install {tested}."
    )


def check() -> None:
    if problems := moved():
        raise refusal(problems)


def check_huggingface() -> None:
    if problems := _lost_mentions(HUGGINGFACE_MENTIONS):
        raise refusal(problems, _TESTED_HUGGINGFACE)
