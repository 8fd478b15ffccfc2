"""Stable Diffusion 3 and 3.5."""

from lowvram_init.integrations.families import flux_1
from lowvram_init.integrations.families.family import Base, Family, register
from lowvram_init.model.activation_traits import PLAIN_ATTENTION, DenoiserTraits, Tensors

_TEXT_IN = r"(^|\.)context_embedder\.weight$"
_LARGE, _MEDIUM = {_TEXT_IN: (2432, 4096)}, {_TEXT_IN: (1536, 4096)}

register(
    Family(
        name="Stable Diffusion 3",
        pipelines=r"StableDiffusion3\w+",
        denoisers=("SD3Transformer2DModel",),
        signs=(r"joint_blocks\.0\.x_block\.|pos_embed\.pos_embed$",),
        bases=(
            Base("stabilityai/stable-diffusion-3.5-large", steps=20, guidance=4, shapes=_LARGE),
            Base("stabilityai/stable-diffusion-3.5-large-turbo", steps=4, guidance=1, shapes=_LARGE, file_name="turbo"),
            Base("stabilityai/stable-diffusion-3.5-medium", steps=40, guidance=4.5, shapes=_MEDIUM),
        ),
        file_names={
            "text_encoder": ("*clip_l*", "*clip-l*"),
            "text_encoder_2": ("*clip_g*", "*clip-g*"),
            "text_encoder_3": flux_1.T5_FILES,
            "vae": ("*sd3*vae*", "*sd_3*vae*"),
        },
        seeds=(
            (r"transformer_blocks\.(\d+)\.(attn2?)\..*", r"joint_blocks.\1.x_block.\2.qkv.weight"),
            (r"transformer_blocks\.(\d+)\.attn\.norm_q\.weight", r"joint_blocks.\1.x_block.attn.ln_q.weight"),
        ),
        denoiser=DenoiserTraits(1.5, PLAIN_ATTENTION, Tensors(4, 2), encoded_tokens=256, joined_tokens=256 + 77),
        rowwise=True,
    )
)
