"""FLUX.1, and Chroma, which is cut from it."""

from lowvram_init.integrations.families.family import Base, Family, register
from lowvram_init.model.activation_traits import DenoiserTraits, Tensors

T5_FILES = ("*t5xxl*", "*t5*xxl*")
VAE_FILES = ("ae.*", "*flux*ae*")
_SEEDS = (
    (r"transformer_blocks\.(\d+)\..*", r"double_blocks.\1.img_attn.qkv.weight"),
    (r"single_transformer_blocks\.(\d+)\..*", r"single_blocks.\1.linear1.weight"),
    (r".*\.guidance_embedder\..*", "guidance_in.in_layer.weight"),
    (r"(distilled_guidance_layer\.layers\.\d+)\..*", r"\1.in_layer.weight"),
)
_GUIDANCE = r"(guidance_in\.in_layer|guidance_embedder\.linear_1)\.weight$"

register(
    Family(
        name="FLUX.1",
        pipelines=r"Flux[A-Z]\w+",
        denoisers=("FluxTransformer2DModel",),
        signs=(r"vector_in\.in_layer|time_text_embed\.text_embedder", r"single_(transformer_)?blocks\."),
        bases=(
            Base("black-forest-labs/FLUX.1-schnell", steps=4, guidance=1, shapes={_GUIDANCE: None}),
            Base("black-forest-labs/FLUX.1-dev", steps=20, guidance=3.5),
        ),
        file_names={"text_encoder": ("*clip_l*", "*clip-l*"), "text_encoder_2": T5_FILES, "vae": VAE_FILES},
        seeds=_SEEDS,
        # Single-stream blocks hold the feed-forward's tensors through attention, in no layer of their own.
        denoiser=DenoiserTraits(1.3, Tensors(11, 1), Tensors(4, 1.6), batches_guidance=False),
        rowwise=True,
        sensitive_stack="transformer_blocks.",
    )
)
register(
    Family(
        name="Chroma",
        pipelines=r"Chroma\w+",
        denoisers=("ChromaTransformer2DModel",),
        signs=(r"distilled_guidance_layer\.",),
        bases=(Base("lodestones/Chroma1-HD", steps=26, guidance=3.5),),
        file_names={"text_encoder": T5_FILES, "vae": VAE_FILES},
        seeds=_SEEDS,
    )
)
