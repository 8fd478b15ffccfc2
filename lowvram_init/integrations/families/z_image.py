"""Z-Image and Z-Image-Turbo."""

from lowvram_init.integrations.families import flux_1
from lowvram_init.integrations.families.family import USUAL_PROMPT, Base, Family, register
from lowvram_init.model.activation_traits import PLAIN_ATTENTION, DenoiserTraits, Tensors

register(
    Family(
        name="Z-Image",
        pipelines=r"ZImage\w+",
        denoisers=("ZImageTransformer2DModel",),
        signs=(r"cap_pad_token$",),
        bases=(
            Base("Tongyi-MAI/Z-Image-Turbo", steps=8, guidance=1, file_name=r"(?<!de)(?<!de.)turbo"),
            Base(
                "Tongyi-MAI/Z-Image", 25, 4, file_name=r"base|de.?turbo|^z.?image.(bf16|f16|fp8|int8|nvfp4|q\d|safet)"
            ),
        ),
        file_names={"text_encoder": ("qwen34b",), "vae": (*flux_1.VAE_FILES, "zimagevae", "zimageae")},
        # The padding is dropped after the encoder. Both halves of the gated layer, the activation and the product
        # are alive together.
        denoiser=DenoiserTraits(2.2, PLAIN_ATTENTION, Tensors(3, 4), joined_tokens=USUAL_PROMPT),
        rowwise=True,
        batched_in_omni=True,
        unguided_scale=0,
    )
)
