"""SDXL. Other UNets share its class, and so its traits."""

from lowvram_init.integrations.families.family import Base, Family, register

register(
    Family(
        name="SDXL",
        pipelines=r"StableDiffusionXL\w+",
        denoisers=("UNet2DConditionModel",),
        signs=(r"(input|down)_blocks\.\d", r"label_emb\.0\.0\.|add_embedding\.linear_1\."),
        bases=(Base("stabilityai/stable-diffusion-xl-base-1.0", steps=25, guidance=7),),
        file_names={"text_encoder": ("*clip_l*",), "text_encoder_2": ("*clip_g*",), "vae": ("*xl*vae*",)},
        rowwise=True,
    )
)
