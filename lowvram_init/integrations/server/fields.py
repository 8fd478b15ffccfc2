"""Complete a request's fields before upstream's route reads them: its model, seed, LoRAs and mask."""

import io
import json
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

from fastapi import HTTPException, Request
from PIL import Image, ImageOps
from starlette.datastructures import FormData, UploadFile

from lowvram_init.errors import OptionError, first_line
from lowvram_init.integrations.omni import named_loras
from lowvram_init.integrations.plugin import ANY_MODEL
from lowvram_init.planning.options import Options


class ServerSettings(NamedTuple):
    """What the command line said."""

    options: Options
    model_names: Sequence[str]  # Upstream's routes know only the first.
    default_seed: int | None


class CompletedRequest(Request):
    """The same request, with other fields. FastAPI reads a body only through `json` and `form`."""

    def __init__(self, original: Request, settings: ServerSettings) -> None:
        super().__init__(original.scope, original.receive)
        self._settings = settings
        self._fields: dict[str, Any] = {}
        self._completed: Any = None

    @property
    def seed(self) -> int | None:
        """Read it only once upstream has accepted the fields."""
        return _whole_number(self._fields.get("seed"))

    @property
    def count(self) -> int:
        """Of the images that it asks for."""
        is_chat = "messages" in self._fields
        return _whole_number(self._fields.get("num_outputs_per_prompt" if is_chat else "n")) or 1

    async def json(self) -> Any:
        if self._completed is None:
            body = await super().json()
            if isinstance(body, dict):
                nested = body.get("extra_body") if "messages" in body else None  # Chat takes a field in either place.
                nested = nested if isinstance(nested, dict) else {}
                self._fields = body | {name: value for name, value in nested.items() if value is not None}
                for name, value in self._changes().items():
                    (nested if name in nested else body)[name] = value
            self._completed = body
        return self._completed

    async def form(self, **limits: Any) -> FormData:  # type: ignore[override]
        if self._completed is None:
            form = await super().form(**limits)
            self._fields = {name: value for name, value in form.items() if value != ""}
            if "lora" in self._fields:
                self._fields["lora"] = _from_text(self._fields["lora"])
            changes: dict[str, Any] = {name: _as_text(value) for name, value in self._changes().items()}
            if "mask" in self._fields:
                changes["mask_image"] = await self._upstreams_mask()
            kept = [(name, value) for name, value in form.multi_items() if name not in changes]
            self._completed = FormData([*kept, *changes.items()])
        return self._completed

    def _changes(self) -> dict[str, object]:
        fields, names = self._fields, self._settings.model_names
        changes: dict[str, object] = {}
        if fields.get("model") is not None and (ANY_MODEL in names or fields["model"] in names):
            changes["model"] = names[0]
        if fields.get("seed") is None:
            default = self._settings.default_seed
            changes["seed"] = fields["seed"] = random.getrandbits(32) if default is None else default
        if fields.get("size") == "auto":  # This is OpenAI's default, which only the edit route knows.
            changes["size"] = None
        lora = fields.get("lora")
        if lora is None or named_loras.has_a_path(lora):
            entries = []
        else:
            entries = lora if isinstance(lora, list) else [lora] * (lora != "")
            changes["lora"] = named_loras.in_upstream_form(entries)
        try:  # The engine looks again, but a video's job would have been accepted by then.
            tags = named_loras.split_tags(str(fields.get("prompt")))[1]
            named_loras.find_files([*entries, *tags], self._settings.options)
        except OptionError as error:
            raise HTTPException(400, str(error)) from None
        return changes

    async def _upstreams_mask(self) -> UploadFile:
        """OpenAI's `mask` is transparent where the image may change, and upstream's `mask_image` is white there."""
        mask = self._fields["mask"]
        if "mask_image" in self._fields or not isinstance(mask, UploadFile):
            raise HTTPException(400, "The mask must be one uploaded image, as mask or as mask_image.")
        try:
            image = Image.open(io.BytesIO(await mask.read())).convert("RGBA")
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise HTTPException(400, f"The mask is no image ({first_line(error)}). Send a PNG.") from None
        finally:
            await mask.close()
        changing = ImageOps.invert(image.getchannel("A"))
        converted = io.BytesIO()
        (changing if changing.getbbox() else image.convert("L")).save(converted, "PNG")
        converted.seek(0)
        return UploadFile(converted, filename="mask.png")


def _from_text(value: object) -> object:
    """A form's `lora` is JSON, or a bare name."""
    text = str(value).strip()
    try:
        return json.loads(text) if text.startswith(("{", "[")) else text
    except (ValueError, RecursionError) as error:
        raise HTTPException(400, f"The lora field is not JSON ({first_line(error)}).") from None


def _as_text(value: object) -> str:
    """In a form, an empty field counts as absent."""
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value)


def _whole_number(value: object) -> int | None:
    try:
        return int(str(value).partition(".")[0])
    except ValueError:
        return None
