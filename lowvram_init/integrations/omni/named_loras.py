"""A request's LoRAs, from the names in its `lora` field and its prompt to the files that the runner applies.

vLLM-Omni's routes carry one LoRA, with a name and a path. So the field's entries travel to the engine as the name of a
LoRA whose path is `BY_NAME`. The engine puts the files into the request's batch key, where the runner reads them: two
requests can then share a batch only if they have the same LoRAs.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from lowvram_init.adapters.folder import LoraFolder
from lowvram_init.errors import OptionError
from lowvram_init.planning.options import Lora, Options, parse_lora

BY_NAME = "lowvram:by-name"
MOST_LORAS = 16
_KEY = "lowvram_loras"
_PATH_KEYS = ("path", "local_path", "lora_path", "lora_local_path")
_TAG = re.compile(r"<lora:([^<>:]*)(?::([^<>]*))?>", re.IGNORECASE)
_FORM = 'A LoRA has the form {"name": "ink", "scale": 0.8} in the lora field, or <lora:ink:0.8> in the prompt.'


def has_a_path(field: object) -> bool:
    """Whether this is upstream's own form, which is left to upstream."""
    return isinstance(field, Mapping) and any(field.get(key) for key in _PATH_KEYS)


def in_upstream_form(entries: Sequence[object]) -> dict[str, str]:
    return {"name": json.dumps(entries), "path": BY_NAME}


def split_tags(prompt: str) -> tuple[str, list[object]]:
    """The prompt as it would be written with no tags, and an entry for each tag."""
    entries: list[object] = []
    text, end = "", 0
    for tag in _TAG.finditer(prompt):
        entries.append({"name": tag[1], "scale": tag[2]})
        text += prompt[end : tag.start()]
        end = tag.end()
        if not prompt[end : end + 1].isalnum():  # The space in front may be all that parts two words.
            text = text.rstrip()
        if len(entries) > MOST_LORAS:
            break
    return ((text + prompt[end:]).strip(), entries) if entries else (prompt, [])


def find_files(entries: Sequence[object], options: Options) -> tuple[Lora, ...]:
    """In their order. One at the scale 0 must exist too, and is left out."""
    if not entries:
        return ()
    if options.lora_dir is None:
        raise OptionError("This server has no folder to look for LoRAs in. Start it with the lora_dir option.")
    if len(entries) > MOST_LORAS:
        raise OptionError(f"A request may have at most {MOST_LORAS} LoRAs.")
    folder = LoraFolder(options.lora_dir)
    named = [_parse(entry) for entry in entries]
    found = [replace(lora, path=str(folder.find(lora.path).absolute()), unused=options.unused) for lora in named]
    return tuple(lora for lora in found if lora.scale)


def _parse(entry: object) -> Lora:
    """Its `path` is still the name."""
    given = dict(entry) if isinstance(entry, Mapping) else {"name": entry}
    refusal = OptionError(f"The LoRA {str(entry)[:200]} cannot be read. {_FORM}")
    if "path" in given or not isinstance(given.get("name"), str):
        raise refusal
    given["path"] = given.pop("name")
    try:
        return parse_lora({key: value for key, value in given.items() if value is not None})
    except OptionError:
        raise refusal from None


def take_entries(request: Any) -> list[object]:
    """Those of an engine's request, which is left with neither tags nor our stand-in for upstream's LoRA."""
    params, entries = request.sampling_params, []
    if params.lora_request is not None and params.lora_request.lora_path == BY_NAME:
        entries = json.loads(params.lora_request.lora_name)
        params.lora_request = None
    prompt = request.prompt if isinstance(request.prompt, Mapping) else {"prompt": request.prompt}
    if _TAG.search(str(prompt.get("negative_prompt"))):
        raise OptionError("A LoRA changes the whole model, so its tag cannot be in the negative prompt. Move it.")
    if isinstance(prompt.get("prompt"), str):
        text, tags = split_tags(prompt["prompt"])
        if tags:
            request.prompt = text if isinstance(request.prompt, str) else {**prompt, "prompt": text}
        entries += tags
    return entries


def put_in_batch_key(request: Any, loras: Sequence[Lora]) -> None:
    if loras:
        text = json.dumps([[lora.path, lora.scale, lora.component] for lora in loras])
        request.batch_compatibility_key = (*(request.batch_compatibility_key or ()), _KEY, text)


def read_batch_key(request: Any, options: Options) -> tuple[Lora, ...]:
    key = tuple(request.batch_compatibility_key or ())
    if key[-2:-1] != (_KEY,):
        return ()
    return tuple(Lora(path, scale, component, options.unused) for path, scale, component in json.loads(key[-1]))
