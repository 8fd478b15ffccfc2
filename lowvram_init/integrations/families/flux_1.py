"""FLUX.1, and Chroma, which is cut from it."""

from lowvram_init.integrations.families.family import Base, Family, register
from lowvram_init.model.activation_traits import DenoiserTraits, Tensors

T5_FILES = ("t5xxl", "t5v11xxlencoder", "t5v11xxl")
VAE_FILES = ("ae", "fluxae", "flux1ae", "fluxvae", "flux1vae")
_SEEDS = (
    (r"transformer_blocks\.(\d+)\..*", r"double_blocks.\1.img_attn.qkv.weight"),
    (r"single_transformer_blocks\.(\d+)\..*", r"single_blocks.\1.linear1.weight"),
    (r".*\.guidance_embedder\..*", "guidance_in.in_layer.weight"),
    (r"(distilled_guidance_layer\.layers\.\d+)\..*", r"\1.in_layer.weight"),
)
_GUIDANCE = r"(guidance_in\.in_layer|guidance_embedder\.linear_1)\.weight$"
_IMAGE_IN = r"(^|\.)(img_in|x_embedder)\.weight$"
_DEV = {_GUIDANCE: (3072, 256), _IMAGE_IN: (3072, 64)}
_CONTROL, _FILL = {_IMAGE_IN: (3072, 128)}, {_IMAGE_IN: (3072, 384)}

register(
    Family(
        name="FLUX.1",
        pipelines=r"Flux[A-Z]\w+",
        denoisers=("FluxTransformer2DModel",),
        signs=(
            r"vector_in\.in_layer|time_text_embed\.text_embedder",
            r"single_(transformer_)?blocks\.",
            r"(^|\.)(txt_in|context_embedder)\.weight$",  # HunyuanVideo has the other two.
        ),
        bases=(
            Base("black-forest-labs/FLUX.1-schnell", steps=4, guidance=1, shapes={_GUIDANCE: None}),
            Base("black-forest-labs/FLUX.1-dev", 20, 3.5, _DEV, file_name=r"^(?!.*(kontext|krea)).*flux.?1?.dev"),
            Base("black-forest-labs/FLUX.1-Kontext-dev", 20, 2.5, _DEV, file_name="kontext"),
            Base("black-forest-labs/FLUX.1-Krea-dev", 20, 3.5, _DEV, file_name="krea"),
            Base("black-forest-labs/FLUX.1-Fill-dev", 20, 30, _FILL),
            Base("black-forest-labs/FLUX.1-Canny-dev", 20, 30, _CONTROL, file_name="canny"),
            Base("black-forest-labs/FLUX.1-Depth-dev", 20, 10, _CONTROL, file_name="depth"),
        ),
        file_names={"text_encoder": ("clipl",), "text_encoder_2": T5_FILES, "vae": VAE_FILES},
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
