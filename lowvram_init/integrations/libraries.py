"""A library that is missing, too old or broken: one message, with the line that installs it."""

import contextlib
import importlib.util
import shlex
import sys
import traceback
from collections.abc import Iterator
from importlib import metadata
from types import TracebackType

from lowvram_init.errors import UnsupportedError, first_line

# What the [diffusers] extra installs.
EXTRA = ("diffusers", "ftfy", "imageio", "imageio-ffmpeg", "peft", "protobuf", "sentencepiece", "torchvision")
# diffusers and transformers do without these until a pipeline needs one.
OPTIONAL = (*(package for package in EXTRA if package != "diffusers"), "scipy", "torchsde")
_PINNED_BY_THE_SERVER = ("accelerate", "diffusers", "torch", "torchvision", "transformers")
# The modules that pip knows by another name.
_PACKAGES = {
    "bs4": "beautifulsoup4",
    "cv2": "opencv-python",
    "google": "protobuf",
    "pil": "pillow",
    "pynvml": "nvidia-ml-py",
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
}


def install_advice(*requirements: str, upgrade: bool = False) -> str:
    """lowvram-init is on no index, so its extra is named by the path of a clone."""
    flags = ["--upgrade"] if upgrade else []
    line = shlex.join(["pip", "install", *flags, *requirements])
    names = {requirement.partition(">=")[0] for requirement in requirements}
    has_server = importlib.util.find_spec("vllm_omni") is not None
    if has_server and upgrade and names.intersection(_PINNED_BY_THE_SERVER):
        return (
            "vLLM-Omni pins the release that is here, so use a second environment. There, in a clone of lowvram-init:\n"
            f"  {shlex.join(['pip', 'install', '.[diffusers]', *requirements])}"
        )
    if has_server or not names.issubset(EXTRA):  # the extra would replace the server's diffusers
        return f"Run:\n  {line}"
    return f"Run:\n  {line}\nor, for all that pipelines need, in a clone of lowvram-init:\n  pip install '.[diffusers]'"


def require(*packages: str, purpose: str) -> None:
    """Each is pip's name for a library."""
    absent = [package for package in packages if not _is_installed(package)]
    if absent:
        names, verb = " and ".join(absent), "is" if len(absent) == 1 else "are"
        message = f"{purpose} needs {names}, which {verb} not installed. {install_advice(*absent)}"
        raise UnsupportedError(message) from None


class Explained(contextlib.ContextDecorator):
    """Inside, a failure for want of a library is an UnsupportedError, however other code has wrapped it.

    The error's chain is read from its root. A library is blamed only if it is not installed and Python's own error has
    its name. An import that fails for another reason is blamed on the library that was being imported. All else passes
    unchanged. Where a library would say in its own words what it lacks, we call `require` first.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, frames: TracebackType | None) -> None:
        if not isinstance(error, Exception) or isinstance(error, UnsupportedError):
            return
        chain = list(_chain(error))
        for link in reversed(chain):
            package = _named_by(link)
            if package and package != "lowvram-init":
                require(package, purpose="This")
        if isinstance(error, ImportError) or _wraps_an_import(error):
            _refuse_broken(chain[-1])


def _wraps_an_import(error: Exception) -> bool:
    """diffusers imports its modules on first use, and turns whatever that raises into a RuntimeError."""
    if not isinstance(error, RuntimeError) or error.__cause__ is None:
        return False
    frames = traceback.walk_tb(error.__cause__.__traceback__)
    return any(frame.f_code is importlib.import_module.__code__ for frame, _ in frames)


def _failed_module(root: BaseException) -> str:
    if isinstance(root, ImportError) and root.name:
        return root.name
    frames = [frame for frame, _ in traceback.walk_tb(root.__traceback__) if frame.f_code.co_name == "<module>"]
    return frames[-1].f_globals.get("__name__", "") if frames else ""


def refuse_a_mismatch_with_torch(error: BaseException) -> None:
    """For an error from an import. It returns unless a library that is built against torch has failed."""
    root = list(_chain(error))[-1]
    package = _package(_failed_module(root))
    if package in ("torchaudio", "torchvision") and _is_installed(package):
        raise UnsupportedError(
            f"{package} cannot be imported ({first_line(root)}). It may have been built for another torch than this "
            f"one, {metadata.version('torch')}. Take both from one package index:\n"
            f"  pip install --force-reinstall --no-deps {_same_release('torch')} {_same_release(package)}"
        ) from root


def _same_release(package: str) -> str:
    """Without a build's label, such as +cpu."""
    return f"{package}=={metadata.version(package).partition('+')[0]}"


def _refuse_broken(root: BaseException) -> None:
    """Two libraries' releases do not go together."""
    refuse_a_mismatch_with_torch(root)
    module = _failed_module(root)
    if module in sys.stdlib_module_names:
        raise UnsupportedError(f"This Python was built without {module}. Use one that has it.") from root
    package = _package(module)
    if package == "lowvram-init":  # our own fault, which needs its traceback
        return
    advice = install_advice(package, upgrade=True) if package else "Install the release that this names."
    raise UnsupportedError(f"{package or 'A library'} cannot be imported ({first_line(root)}). {advice}") from root


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ if error.__suppress_context__ else error.__context__


def _named_by(error: BaseException) -> str | None:
    """diffusers imports some libraries only if they are there, and then uses them whether they were or not."""
    if isinstance(error, ModuleNotFoundError) and error.name and error.name not in sys.stdlib_module_names:
        return _package(error.name)
    return error.name if isinstance(error, NameError) and error.name in OPTIONAL else None


def _package(module: str) -> str:
    top = module.partition(".")[0].lower()
    return _PACKAGES.get(top, top.replace("_", "-"))


def _is_installed(package: str) -> bool:
    try:
        metadata.version(package)
    except metadata.PackageNotFoundError:
        return False
    return True
