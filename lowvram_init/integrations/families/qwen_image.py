"""Qwen-Image, with 20 billion parameters, and its models for editing."""

from lowvram_init.integrations.families.family import USUAL_PROMPT, Base, Family, register
from lowvram_init.model.activation_traits import CAUSAL_DECODER, DenoiserTraits, Tensors

VAE_FILES = ("*qwen*image*vae*",)

register(
    Family(
        name="Qwen-Image",
        pipelines=r"QwenImage[A-Z]\w+",
        denoisers=("QwenImageTransformer2DModel",),
        signs=(r"(^|\.)txt_norm\.weight$", r"transformer_blocks\.0\.img_mod\."),
        bases=(
            Base("Qwen/Qwen-Image", steps=20, guidance=4),
            Base("Qwen/Qwen-Image-Edit-2511", steps=40, guidance=4, file_name=r"edit.*2511"),
            Base("Qwen/Qwen-Image-Edit-2509", steps=40, guidance=4, file_name=r"edit.*2509"),
            Base("Qwen/Qwen-Image-Edit", steps=50, guidance=4, file_name="edit"),
        ),
        file_names={"text_encoder": ("*qwen*2.5*vl*",), "vae": VAE_FILES},
        laid_out_as={"AutoencoderKLQwenImage": "AutoencoderKLWan"},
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
