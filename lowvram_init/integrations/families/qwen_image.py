"""Qwen-Image, with 20 billion parameters, and its models for editing."""

from lowvram_init.integrations.families import wan_vae
from lowvram_init.integrations.families.family import USUAL_PROMPT, Base, Family, register
from lowvram_init.model.activation_traits import CAUSAL_DECODER, DenoiserTraits, Tensors

VAE_FILES = ("qwenimagevae",)
_NOT_2511 = {r"__index_timestep_zero__$": None}

register(
    Family(
        name="Qwen-Image",
        pipelines=r"QwenImage[A-Z]\w+",
        denoisers=("QwenImageTransformer2DModel",),
        signs=(r"(^|\.)txt_norm\.weight$", r"transformer_blocks\.0\.img_mod\."),
        bases=(
            Base("Qwen/Qwen-Image", 20, 4, _NOT_2511, file_name=r"^qwen.?image.(bf16|fp8|int8|q\d)"),
            Base("Qwen/Qwen-Image-2512", 50, 4, _NOT_2511, file_name="2512"),
            Base("Qwen/Qwen-Image-Edit-2511", 40, 4, file_name="2511"),
            Base("Qwen/Qwen-Image-Edit-2509", 40, 4, _NOT_2511, file_name="2509"),
            Base("Qwen/Qwen-Image-Edit", 50, 4, _NOT_2511, file_name="edit"),
        ),
        file_names={"text_encoder": ("qwen25vl7b", "qwen25vl7binstruct"), "vae": VAE_FILES},
        converters={"AutoencoderKLQwenImage": wan_vae.rename, "AutoencoderKLWan": wan_vae.rename},
        denoiser=DenoiserTraits(
            held=1.5,
            attention=Tensors(12),
            feed_forward=Tensors(4, 2),
            batches_guidance=False,
            encoded_tokens=USUAL_PROMPT,
            joined_tokens=USUAL_PROMPT,
        ),
        decoders={"QwenImageDecoder3d": CAUSAL_DECODER},
        rowwise=True,
        guidance_argument="true_cfg_scale",
    )
)
