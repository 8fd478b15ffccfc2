"""SDXL. Other UNets share its class, and so its traits."""

from lowvram_init.integrations.families.family import Base, Family, register

_FIRST = r"(^|diffusion_model\.)(input_blocks\.0\.0|conv_in)\.weight$"
_PAINTS = {_FIRST: (320, 4, 3, 3)}

register(
    Family(
        name="SDXL",
        pipelines=r"StableDiffusionXL\w+",
        denoisers=("UNet2DConditionModel",),
        signs=(r"(input|down)_blocks\.\d", r"label_emb\.0\.0\.|add_embedding\.linear_1\."),
        bases=(
            Base("stabilityai/stable-diffusion-xl-base-1.0", 25, 7, _PAINTS, file_name=r"sd.?xl.?base"),
            Base("stabilityai/sdxl-turbo", 1, 1, _PAINTS, file_name=r"^sd.?xl.?turbo"),
            Base("stabilityai/stable-diffusion-xl-refiner-1.0", 25, 7, {_FIRST: (384, 4, 3, 3)}),
            Base("diffusers/stable-diffusion-xl-1.0-inpainting-0.1", 20, 8, {_FIRST: (320, 9, 3, 3)}),
        ),
        file_names={"text_encoder": ("clipl",), "text_encoder_2": ("clipg",), "vae": ("sdxlvae",)},
        rowwise=True,
    )
)
