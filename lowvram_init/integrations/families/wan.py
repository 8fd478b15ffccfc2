"""Wan2.1 and Wan2.2."""

from lowvram_init.integrations.families.family import Base, Family, register
from lowvram_init.model.activation_traits import CAUSAL_DECODER, PLAIN_ATTENTION, BlockTokens, DenoiserTraits, Tensors

_PATCHES = r"(^|\.)patch_embedding\.weight$"
_BLOCK = BlockTokens({"hidden_states": -2, "temb": -3, "rotary_emb": -3}, "attn1", pair_masks=("hidden_states_mask",))

register(
    Family(
        name="Wan",
        pipelines=r"Wan\w+",
        denoisers=("WanTransformer3DModel",),
        signs=(r"(^|\.)patch_embedding\.weight$", r"head\.modulation$|condition_embedder\.time_proj\."),
        bases=(
            Base("Wan-AI/Wan2.2-T2V-A14B-Diffusers", steps=20, guidance=3.5, shapes={_PATCHES: (5120, 16, 1, 2, 2)}),
            Base("Wan-AI/Wan2.2-I2V-A14B-Diffusers", steps=20, guidance=3.5, shapes={_PATCHES: (5120, 36, 1, 2, 2)}),
            Base("Wan-AI/Wan2.2-TI2V-5B-Diffusers", steps=20, guidance=5, shapes={_PATCHES: (3072, 48, 1, 2, 2)}),
        ),
        file_names={"text_encoder": ("*umt5*",), "vae": ("*wan*vae*",)},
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
