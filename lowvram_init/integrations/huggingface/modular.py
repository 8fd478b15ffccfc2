"""diffusers' modular pipelines, whose blocks declare the components and the inputs that a signature would show."""

from collections.abc import Collection, Mapping
from typing import Any

from lowvram_init.integrations.huggingface.classes import find_class, own_class
from lowvram_init.integrations.huggingface.pipeline_index import MODULAR, Part, PipelineIndex, is_modular


def empty_pipeline(index: PipelineIndex, left_out: Collection[str]) -> Any:
    """With its settings, and none of the components that have files. A step goes with the component of its name.

    Its own `from_pretrained` would import any module that the index names, and only logs a component that fails.
    """
    values = {name: value for name, value in index.values.items() if name not in index.names()}
    for name in index.names():
        entry = index.values[name]
        pointer = dict(entry[2]) if len(entry) == 3 else {}
        if index.repository.names(name):
            pointer |= {"pretrained_model_name_or_path": index.repository.name, "subfolder": name, "revision": None}
        hint = pointer.get("type_hint") or entry[:2]
        pointer["type_hint"] = hint if hint[0] in ("diffusers", "transformers") else [None, None]
        values[name] = [None, None, pointer]
    blocks = _blocks(index)
    for name in left_out:
        blocks.sub_blocks.pop(name, None)
    return index.pipeline_class(blocks=blocks, modular_config_dict=values)


def _blocks(index: PipelineIndex) -> Any:
    repository, path = index.repository, index.repository.folder / "modular_config.json"
    reference = repository.read_json(path).get("auto_map", {}).get("ModularPipelineBlocks") if path.exists() else None
    if reference:
        return own_class(reference, repository, "", path, index.trusted)()
    is_its_own = index.path.name == MODULAR and index.values.get("_class_name") == index.pipeline_class.__name__
    name = index.values.get("_blocks_class_name") if is_its_own else None
    blocks = find_class("diffusers", name, index.path, index.values) if name else None
    if blocks is None or not blocks.block_classes:  # Blocks that were put together by hand have only a general name.
        blocks = find_class("diffusers", index.pipeline_class.default_blocks_name, index.path, index.values)
    return blocks()


def fill(pipeline: Any, parts: Mapping[str, Part], ready: Mapping[str, Any], trusted: bool) -> Any:
    """`ready` has the models and all that the user gave. The other `parts` are tokenizers, schedulers and the like."""
    for name, part in parts.items():
        if name not in ready:
            folder = part.repository.readable_folder / part.subfolder
            options = {"trust_remote_code": trusted} if part.cls.__module__.startswith("transformers.") else {}
            pipeline.register_components(**{name: part.cls.from_pretrained(str(folder), **options)})
    pipeline.register_components(**{name: ready[name] for name in pipeline.component_names if name in ready})
    settings = ready.keys() & pipeline.config.keys() - {*pipeline.component_names}
    pipeline.update_components(**{name: ready[name] for name in settings})
    return pipeline


def call_arguments(pipeline: Any, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    """The bound `arguments` of a call, as a standard pipeline would have them, to read the request's size from."""
    if not is_modular(type(pipeline)):
        return arguments
    state = arguments["state"]
    inputs = pipeline.default_call_parameters | (state.values if state else {}) | arguments["kwargs"]
    references = [inputs.get(name) for name in ("image", "last_image", "references")]
    images = [image for own in references if own is not None for image in (own if isinstance(own, list) else [own])]
    if not images or inputs.get("strength") is None:  # One set of blocks serves both text and repainting.
        inputs.pop("strength", None)
    guider = getattr(pipeline, "guider", None)
    is_guided = guider is not None and guider.num_conditions > 1
    inputs.pop("guidance_scale", None)
    return inputs | {"image": images, "negative_prompt": "" if is_guided else None, "negative_prompt_embeds": None}
