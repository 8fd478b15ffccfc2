"""ERNIE-Image and ERNIE-Image-Turbo."""

from lowvram_init.integrations.families.family import Base, Family, register

register(
    Family(
        name="ERNIE-Image",
        pipelines=r"ErnieImage\w+",
        denoisers=("ErnieImageTransformer2DModel",),
        signs=(r"layers\.0\.adaLN_sa_ln\.", r"(^|\.)final_linear\.weight$"),
        bases=(
            Base("baidu/ERNIE-Image", steps=20, guidance=4, file_name=r"^ernie.image(?!.*turbo)"),
            Base("baidu/ERNIE-Image-Turbo", steps=8, guidance=1, file_name="turbo"),
        ),
        file_names={
            "text_encoder": ("ministral33b",),
            "pe": ("ernieimagepromptenhancer",),
            "vae": ("flux2vae",),
        },
    )
)
