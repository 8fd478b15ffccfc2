"""FLUX.2-dev and FLUX.2-klein."""

from lowvram_init.integrations.families.family import Base, Family, register
from lowvram_init.model.activation_traits import DenoiserTraits, Tensors

_TEXT_IN = r"(^|\.)(txt_in|context_embedder)\.weight$"
_KLEIN_4B, _KLEIN_9B, _DEV = {_TEXT_IN: (3072, 7680)}, {_TEXT_IN: (4096, 12288)}, {_TEXT_IN: (6144, 15360)}

register(
    Family(
        name="FLUX.2",
        pipelines=r"Flux2\w+",
        denoisers=("Flux2Transformer2DModel",),
        signs=(r"double_stream_modulation_img\.",),
        bases=(
            Base("black-forest-labs/FLUX.2-klein-4B", steps=4, guidance=1, shapes=_KLEIN_4B),
            Base("black-forest-labs/FLUX.2-klein-base-4B", steps=50, guidance=4, shapes=_KLEIN_4B, file_name="base"),
            Base("black-forest-labs/FLUX.2-klein-9B", steps=4, guidance=1, shapes=_KLEIN_9B),
            Base("black-forest-labs/FLUX.2-klein-base-9B", steps=50, guidance=4, shapes=_KLEIN_9B, file_name="base"),
            Base("black-forest-labs/FLUX.2-dev", steps=20, guidance=4, shapes=_DEV),
        ),
        file_names={"text_encoder": ("*qwen*3*", "*mistral*"), "vae": ("*flux*2*vae*", "*small_decoder*")},
        laid_out_as={"AutoencoderKLFlux2": "AutoencoderKL"},
        # Single-stream blocks hold the feed-forward's tensors through attention, in no layer of their own.
        denoiser=DenoiserTraits(1.6, Tensors(5, 4), Tensors(4, 2.6), batches_guidance=False, encoder_caches=False),
        rowwise=True,
    )
)
