"""Where the image families' writers put their files, and what they return."""

import importlib
import json
import shutil
from pathlib import Path
from typing import NamedTuple

from templates.writing import publish

KINDS = {"transformer": "diffusion_models", "text_encoder": "text_encoders", "vae": "vae"}


class Template(NamedTuple):
    base: Path
    files: dict[str, Path]  # By component, with the base's own values.
    quantized: dict[str, Path]  # Those that ComfyUI's template has in another format.

    def bare_base(self, folder):
        """The published base without its weights. Its configs know nothing of a narrower decoder."""
        bare = shutil.copytree(self.base, folder / self.base.name, ignore=shutil.ignore_patterns("*.safetensors"))
        config = json.loads((bare / "vae/config.json").read_text())
        config.pop("decoder_block_out_channels", None)
        (bare / "vae/config.json").write_text(json.dumps(config))
        return bare

    def as_downloaded(self, folder, base_id):
        """Leave only the template's files, and let the base's Hub id be its path from `folder`."""
        for name in self.quantized:
            self.files[name].unlink()
        (folder / base_id).parent.mkdir()
        (folder / base_id).symlink_to(self.base)


class Templates(dict):
    """By the name of its writer's module. Each is written when it is first asked for."""

    def __init__(self, folder):
        self.folder = folder

    def __missing__(self, name):
        self[name] = importlib.import_module(f"templates.{name}").write(self.folder / name)
        return self[name]


def put(out, component, name, tensors, metadata=None):
    return publish(out / "ComfyUI/models" / KINDS[component], name, tensors, metadata)
