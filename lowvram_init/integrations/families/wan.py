"""Wan2.1 and Wan2.2."""

from lowvram_init.integrations.families.family import Base, Family, register
from lowvram_init.model.activation_traits import CAUSAL_DECODER, PLAIN_ATTENTION, BlockTokens, DenoiserTraits, Tensors

_PATCHES = r"(^|\.)patch_embedding\.weight$"
_CLIP_FEATURES = r"(^|\.)(img_emb|image_embedder)\."  # Only Wan2.1 takes these of its image.
_BLOCK = BlockTokens({"hidden_states": -2, "temb": -3, "rotary_emb": -3}, "attn1", pair_masks=("hidden_states_mask",))

register(
    Family(
        name="Wan",
        pipelines=r"Wan\w+",
        denoisers=("WanTransformer3DModel",),
        signs=(r"(^|\.)patch_embedding\.weight$", r"head\.modulation$|condition_embedder\.time_proj\."),
        bases=(
            Base("Wan-AI/Wan2.2-T2V-A14B-Diffusers", 20, 3.5, {_PATCHES: (5120, 16, 1, 2, 2)}, r"2.?2|noise"),
            Base("Wan-AI/Wan2.2-I2V-A14B-Diffusers", 20, 3.5, {_PATCHES: (5120, 36, 1, 2, 2), _CLIP_FEATURES: None}),
            Base("Wan-AI/Wan2.2-TI2V-5B-Diffusers", 20, 5, {_PATCHES: (3072, 48, 1, 2, 2)}),
            Base("Wan-AI/Wan2.1-T2V-14B-Diffusers", 30, 6, {_PATCHES: (5120, 16, 1, 2, 2)}, r"wan.?2.?1"),
            Base("Wan-AI/Wan2.1-T2V-1.3B-Diffusers", 30, 6, {_PATCHES: (1536, 16, 1, 2, 2)}),
        ),
        file_names={"text_encoder": ("umt5xxl", "umt5xxlenc", "umt5xxlencoder"), "vae": ("wan21vae", "wan22vae")},
        denoiser=DenoiserTraits(
            held=1.3,
            attention=PLAIN_ATTENTION,
            feed_forward=Tensors(3, 2),
            batches_guidance=False,
            joined_tokens=0,
            block_tokens={"WanTransformerBlock": _BLOCK},
        ),
        decoders={"WanDecoder3d": CAUSAL_DECODER},
        rowwise=True,
        patch_points={"diffusers/models/transformers/transformer_wan.py": ("dispatch_attention_fn",)},
    )
)
