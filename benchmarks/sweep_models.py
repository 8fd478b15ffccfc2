"""Tiny configs and inputs for sweep_classes.py. An argument's name gives its value, unless the class has its own."""

import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import diffusers
import torch
import transformers
from diffusers.models.transformers.transformer_wan_animate_2 import WanAnimate2KVCache
from torch import Tensor, nn

Arguments = dict[str, Any]
W, C, TEXT = 64, 4, 8  # every width, the latent channels, and the prompt's length


@dataclass(frozen=True)
class Case:
    library: str
    name: str
    build: Callable[[], nn.Module]
    inputs: Callable[[], Arguments]
    wrap: Callable[[nn.Module], nn.Module] = lambda model: model  # for a class that cannot be called by itself


def noise(*shape: int) -> Tensor:
    return torch.randn(shape).bfloat16()


def ones(*shape: int) -> Tensor:
    return torch.ones(shape, dtype=torch.bool)


def zeros(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.long)


def positions(count: int, axes: int = 3) -> Tensor:
    return torch.arange(count)[:, None].repeat(1, axes)


# The first pattern that matches the whole name of an integer argument gives its size.
SIZES = {
    r"(num|n)_(\w+_)?(layers|blocks)|(dit_|LFE_)?depth|mmdit_layers|approximator_layers|n_controlnet_blocks": 2,
    r"(\w+_)?heads": 2,
    r"(\w+_)?head_dim|\w+_dim_head|d_kv": 32,
    r"(audio_)?(in|out|io|latent)_channels?|(in|out)_(visual_)?dim|latent_dim": C,
    r"sample_(size|height|width)|pos_embed_max_size": 8,
    r"text_len(_t5)?|max_text_seq_length|num_embeddings": TEXT,
    r"\w*(dim|dims|dim2|dim_t5|hidden_size|intermediate_size)|(caption|model)_channels": W,
    r"d_model|d_ff|\w*(vocab|book)_size": W,
}
ROPE_AXES = r"axes_dims?(_rope)?|rope_(axes_dim|dim|dim_list)"
PATCHED = {"in_channels": C, "out_channels": C, "patch_size": 2}
SPATIAL = {"in_channels": W, "cross_attention_dim": W}
DOWN, UP = ("CrossAttnDownBlock2D", "DownBlock2D"), ("UpBlock2D", "CrossAttnUpBlock2D")
UNET = {"block_out_channels": (W, W), "down_block_types": DOWN, "layers_per_block": 1, "attention_head_dim": 2}
UNET |= {"conditioning_embedding_out_channels": (8, 8)}
HUNYUAN = {"in_channels": C, "patch_size": 2, "activation_fn": "gelu-approximate"}
CONFIGS: dict[str, Arguments] = {
    "AceStepTransformer1DModel": {"in_channels": 3 * C, "audio_acoustic_hidden_dim": C},
    "AnyFlowFARTransformer3DModel": {"chunk_partition": (1, 1)},
    "BriaFiboTransformer2DModel": {"text_encoder_dim": W},
    "CogVideoXTransformer3DModel": {"sample_frames": 5},
    "CogView4Transformer2DModel": {"rope_axes_dim": (16, 16)},
    "ConsisIDTransformer3DModel": {"sample_frames": 5},
    "ControlNetModel": UNET,
    "ControlNetUnionModel": UNET | {
        "num_trans_channel": W, "num_proj_channel": W, "addition_time_embed_dim": 8,
    },
    "ControlNetXSAdapter": {
        "base_block_out_channels": (W, W), "block_out_channels": (W, W), "down_block_types": DOWN,
        "conditioning_embedding_out_channels": (8, 8),
    },
    "Cosmos3OmniTransformer": {"patch_latent_dim": 4 * C, "rope_axes_dim": (4, 6, 6)},
    "CosmosControlNetModel": {"in_channels": C + 2, "latent_channels": C + 2},
    "DreamLiteTransformer2DModel": SPATIAL,
    "EasyAnimateTransformer3DModel": PATCHED,
    "FluxControlNetModel": {"num_mode": 2},
    "HiDreamImageTransformer2DModel": PATCHED | {
        "caption_channels": [W, W], "llama_layers": [0, 1, 2, 3], "axes_dims_rope": (8, 12, 12),
        "max_resolution": (4, 4),
    },
    "HunyuanDiT2DControlNetModel": HUNYUAN | {"transformer_num_layers": 6},
    "HunyuanDiT2DModel": HUNYUAN | {"num_layers": 4},
    "HunyuanVideoFramepackTransformer3DModel": {"has_clean_x_embedder": True, "has_image_proj": True},
    "Ideogram4Transformer2DModel": {"mrope_section": (6, 5, 5)},
    "LatteTransformer3DModel": PATCHED | {
        "cross_attention_dim": W, "caption_channels": W, "norm_type": "ada_norm_single", "video_length": 2,
    },
    "LuminaNextDiT2DModel": {"num_kv_heads": 2},
    "MiniMaxH3Transformer3DModel": {"rope_freq_dim": 4},
    "MiniMaxMusic3Transformer1DModel": {"rotary_dim": 16},
    "NucleusMoEImageTransformer2DModel": {"num_experts": 4, "num_layers": 4},
    "OmniGenTransformer2DModel": {
        "pad_token_id": 0, "rope_scaling": {"long_factor": [1] * 16, "short_factor": [1] * 16},
    },
    "PRXTransformer2DModel": {"axes_dim": [16, 16]},
    "PixArtTransformer2DModel": {"caption_channels": W},
    "SparseControlNetModel": UNET | {"down_block_types": ("CrossAttnDownBlockMotion", "DownBlockMotion")},
    "StableAudio3DiTModel": {"num_memory_tokens": 4},
    "Transformer2DModel": SPATIAL,
    "TransformerTemporalModel": SPATIAL,
    "UNetControlNetXSModel": {
        "block_out_channels": (W, W), "down_block_types": DOWN, "up_block_types": UP, "ctrl_block_out_channels": (8, 8),
        "ctrl_conditioning_embedding_out_channels": (8, 8), "ctrl_max_norm_num_groups": 2,
    },
    "WanAnimate2Transformer3DModel": {"use_img_emb": False},
    "WanAnimateTransformer3DModel": {
        "in_channels": 2 * C + 4, "motion_encoder_size": 16,
        "motion_encoder_channel_sizes": {"4": 16, "8": 16, "16": 16}, "motion_dim": 4, "inject_face_latents_blocks": 2,
    },
    "WanVACETransformer3DModel": {"vace_layers": [0, 1], "vace_in_channels": C},
    "ZImageControlNetModel": {
        "control_in_dim": C, "control_layers_places": [0, 1], "control_refiner_layers_places": [0, 1],
    },
}  # fmt: skip


def tiny_config(cls: type) -> Arguments:
    config = {}
    for name, parameter in inspect.signature(cls.__init__).parameters.items():
        if type(parameter.default) is int:
            config |= next(({name: size} for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), {})
        elif isinstance(parameter.default, list | tuple) and re.fullmatch(ROPE_AXES, name):
            config[name] = {2: [16, 16], 3: [8, 12, 12], 4: [8, 8, 8, 8]}[len(parameter.default)]
    return config | CONFIGS.get(cls.__name__, {})


def own_inputs() -> dict[str, Arguments]:
    """By a pattern for the class's name."""
    tokens, video, mask = noise(1, 16, C), noise(1, C, 2, 8, 8), ones(1, TEXT)
    frames_first, sound, per_frame = video.transpose(1, 2), noise(1, C, 16), torch.full((1, 2), 0.5)
    picture, wide = noise(1, 3, 16, 16), noise(2, W, 4, 4)
    return {
        "AceStep.*": {"hidden_states": tokens, "timestep_r": noise(1), "context_latents": noise(1, 16, 2 * C)},
        "AnyFlow.*": {
            "hidden_states": frames_first, "timestep": per_frame, "r_timestep": per_frame, "chunk_partition": [1, 1],
        },
        "BriaFibo.*": {"text_encoder_layers": [noise(1, TEXT, W)] * 4},
        "CogVideoX.*|ConsisID.*": {"hidden_states": frames_first},
        "ControlNetModel|UNetControlNetXS.*": {"controlnet_cond": picture},
        "ControlNetUnion.*": {"controlnet_cond": [picture], "control_type": noise(1, 6), "control_type_idx": [0]},
        "Cosmos(Control|Trans).*": {"padding_mask": noise(1, 1, 8, 8)},
        "CosmosControl.*": {"controls_latents": video, "latents": video, "condition_mask": noise(1, 1, 2, 8, 8)},
        "Cosmos3.*": {
            "input_ids": torch.arange(TEXT), "text_indexes": torch.arange(TEXT), "position_ids": positions(TEXT + 32).T,
            "und_len": TEXT, "sequence_length": TEXT + 32, "vision_tokens": [video], "vision_token_shapes": [(2, 4, 4)],
            "vision_sequence_indexes": torch.arange(32) + TEXT, "vision_mse_loss_indexes": torch.arange(32) + TEXT,
            "vision_timesteps": torch.ones(32), "vision_noisy_frame_indexes": [torch.arange(2)],
        },
        "DiTTransformer.*": {"class_labels": zeros(1)},
        "DreamLite.*|Transformer2DModel": {"hidden_states": wide[:1], "timestep": None},
        "TransformerTemporal.*": {"hidden_states": wide, "num_frames": 2, "encoder_hidden_states": noise(16, TEXT, W)},
        "EasyAnimate.*": {"encoder_hidden_states_t5": None},
        "Ernie.*": {"text_bth": noise(1, TEXT, W), "text_lens": torch.tensor([TEXT])},
        "Flux2.*": {"img_ids": positions(16, 4), "txt_ids": positions(TEXT, 4), "guidance": noise(1)},
        "FluxControl.*": {"controlnet_mode": zeros(1, 1)},
        "GlmImage.*": {"prior_token_id": zeros(1, 16), "prior_token_drop": ~ones(1)},
        "Helios.*": {
            "indices_hidden_states": positions(2, 1).T, "latents_history_short": video, "latents_history_mid": video,
            "latents_history_long": noise(1, C, 4, 8, 8), "indices_latents_history_short": positions(2, 1).T,
            "indices_latents_history_mid": positions(2, 1).T, "indices_latents_history_long": positions(4, 1).T,
        },
        "HiDream.*": {
            "hidden_states": noise(1, C, 8, 8), "img_ids": None, "timesteps": noise(1), "pooled_embeds": noise(1, W),
            "encoder_hidden_states_llama3": noise(4, 1, TEXT, W),
        },
        "HunyuanDiT.*": {
            "text_embedding_mask": mask, "text_embedding_mask_t5": mask, "image_meta_size": noise(1, 6),
            "style": zeros(1),
        },
        "HunyuanVideo(Frame|Trans).*": {"guidance": noise(1)},
        "HunyuanVideo15.*": {
            "encoder_hidden_states_2": noise(1, TEXT, W), "encoder_attention_mask_2": mask,
            "image_embeds": noise(1, 4, W),
        },
        "HunyuanVideoFrame.*": {
            "image_embeds": noise(1, 4, W), "indices_latents": torch.arange(2), "latents_clean": video,
            "indices_latents_clean": torch.arange(2), "latents_history_2x": video,
            "indices_latents_history_2x": torch.arange(2), "latents_history_4x": noise(1, C, 4, 8, 8),
            "indices_latents_history_4x": torch.arange(4),
        },
        "Ideogram.*": {
            "hidden_states": tokens, "encoder_hidden_states": noise(1, 16, W), "position_ids": positions(16)[None],
            "segment_ids": zeros(1, 16) + 1, "indicator": torch.tensor([[3] * 8 + [2] * 8]),
        },
        "JoyImageEditPlus.*": {"hidden_states": noise(1, 16, C, 1, 2, 2), "shape_list": [[(1, 4, 4)]]},
        "Kandinsky5.*": {
            "hidden_states": video.movedim(1, -1), "text_rope_pos": torch.arange(TEXT),
            "visual_rope_pos": [torch.arange(2), torch.arange(4), torch.arange(4)],
        },
        "Krea2.*": {
            "hidden_states": tokens, "encoder_hidden_states": noise(1, TEXT, 2, W),
            "position_ids": positions(TEXT + 16),
        },
        "LTX.*": {"hidden_states": tokens, "num_frames": 1, "height": 4, "width": 4},
        "LTX2.*": {
            "audio_hidden_states": tokens, "audio_encoder_hidden_states": noise(1, TEXT, W), "audio_num_frames": 16,
        },
        "Latte.*": {"encoder_attention_mask": None},
        "LongCatAudio.*": {"hidden_states": tokens, "attention_mask": ones(1, 16)},
        "LuminaNext.*": {
            "encoder_mask": mask, "image_rotary_emb": torch.randn(8, 8, 16, dtype=torch.complex64),
            "cross_attention_kwargs": {},
        },
        "MiniMaxH3.*": {
            "hidden_states": noise(1, 16, 4 * C), "audio_hidden_states": tokens, "timestep_indices": zeros(TEXT + 32),
            "token_tags": torch.tensor([1] * TEXT + [0] * 16 + [2] * 16), "position_ids": positions(TEXT + 32),
            "text_indices": torch.arange(TEXT), "video_indices": torch.arange(16) + TEXT,
            "audio_indices": torch.arange(16) + TEXT + 16,
        },
        "MiniMaxMusic3.*": {
            "inputs_embeds": noise(1, TEXT, W), "hidden_states": sound, "encoder_hidden_states": noise(1, 16, W),
        },
        "OmniGen.*": {
            "input_ids": zeros(1, TEXT) + 1, "input_img_latents": [], "input_image_sizes": {},
            "attention_mask": noise(1, TEXT + 17, TEXT + 17) * 0 + 1, "position_ids": positions(TEXT + 17, 1).T,
        },
        "Prior.*": {"hidden_states": noise(1, W), "proj_embedding": noise(1, W)},
        "SparseControl.*": {
            "sample": video, "controlnet_cond": video, "conditioning_mask": noise(1, 1, 2, 8, 8),
            "encoder_hidden_states": noise(2, TEXT, W),
        },
        "StableAudio3.*": {"hidden_states": sound, "global_hidden_states": noise(1, W)},
        "StableAudioDiT.*": {
            "hidden_states": sound, "global_hidden_states": noise(1, 1, W),
            "rotary_embedding": (noise(17, 16), noise(17, 16)),
        },
        "T5Film.*": {
            "encodings_and_masks": [(noise(1, TEXT, W), mask)], "decoder_input_tokens": noise(1, 16, W),
            "decoder_noise_time": torch.tensor([0.5]),
        },
        "WanAnimate2.*": {
            "hidden_states": [video[0, :2]], "condition_latents": [video[0, 2:]], "kv_cache": WanAnimate2KVCache(2),
            "kv_cache_mode": "extract", "seq_len": 32, "encoder_hidden_states": [noise(TEXT, W)],
            "offset_grid_sizes": torch.tensor([[2, 4, 4]]),
        },
        "WanAnimateTrans.*": {
            "hidden_states": noise(1, 2 * C + 4, 3, 8, 8), "pose_hidden_states": video,
            "face_pixel_values": noise(1, 3, 5, 16, 16),
        },
        "WanVACE.*": {"control_hidden_states": video},
        "ZImage.*": {
            "x": [noise(C, 1, 8, 8)], "t": noise(1), "cap_feats": [noise(TEXT, W)],
            "control_context": [noise(C, 1, 8, 8)],
        },
    }  # fmt: skip


def diffusers_inputs(cls: Any) -> Arguments:
    taken = inspect.signature(cls.forward).parameters
    shape = (16, C) if taken.keys() & {"img_ids", "img_shapes"} else (C, 2, 8, 8) if "3D" in cls.__name__ else (C, 8, 8)
    inputs: Arguments = {name: noise(1, *shape) for name in ("hidden_states", "sample", "controlnet_cond")}
    inputs |= {name: noise(1, TEXT, W) for name in ("encoder_hidden_states", "encoder_hidden_states_t5")}
    inputs |= {name: noise(1, 2) for name in ("original_size", "target_size", "crop_coords")}
    inputs |= {"timestep": torch.ones(1).bfloat16(), "pooled_projections": noise(1, W), "img_shapes": [(1, 4, 4)]}
    inputs |= {"img_ids": positions(16), "txt_ids": positions(TEXT), "encoder_attention_mask": ones(1, TEXT)}
    for pattern, own in own_inputs().items():
        inputs |= own if re.fullmatch(pattern, cls.__name__) else {}
    return {name: value for name, value in inputs.items() if name in taken}


def container_inputs(cls: Any, inner: type) -> Arguments:
    inputs = diffusers_inputs(inner) | {"conditioning_scale": 1.0, "controlnet_mode": zeros(1)}
    for name in inputs.keys() & {
        "controlnet_cond",
        "conditioning_scale",
        "controlnet_mode",
        "control_type",
        "control_type_idx",
    }:
        inputs[name] = [inputs[name]]
    inputs["return_dict"] = False
    return {name: value for name, value in inputs.items() if name in inspect.signature(cls.forward).parameters}


def with_its_transformer(controlnet: Any) -> nn.Module:
    cls = diffusers.ZImageTransformer2DModel
    return controlnet.from_transformer(controlnet, cls(**tiny_config(cls)).to(controlnet.device, controlnet.dtype))


def with_its_unet(adapter: Any) -> nn.Module:
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(W, W), down_block_types=DOWN, up_block_types=UP, cross_attention_dim=W,
        use_linear_projection=True,
    )  # fmt: skip
    return diffusers.UNetControlNetXSModel.from_unet(unet, adapter).to(adapter.device, adapter.dtype)


def diffusers_case(cls: Any) -> Case:
    case = Case("diffusers", cls.__name__, lambda: cls(**tiny_config(cls)), lambda: diffusers_inputs(cls))
    if case.name == "ZImageControlNetModel":
        return replace(case, wrap=with_its_transformer)
    if case.name == "ControlNetXSAdapter":
        return replace(case, wrap=with_its_unet, inputs=lambda: diffusers_inputs(diffusers.UNetControlNetXSModel))
    if "MultiControlNet" in case.name:  # a list of ControlNets, with no files of its own
        inner = getattr(diffusers, case.name.replace("Multi", ""))
        build = diffusers_case(inner).build
        return replace(case, build=build, inputs=lambda: container_inputs(cls, inner), wrap=lambda model: cls([model]))
    return case


TRANSFORMERS = """
    AlbertModel BartForConditionalGeneration BertForTokenClassification BertModel BloomForCausalLM CLIPModel
    CLIPTextModel CLIPTextModelWithProjection CLIPVisionModelWithProjection CohereForCausalLM DebertaV2Model Dinov2Model
    DistilBertModel ElectraModel FalconForCausalLM GPT2LMHeadModel GPTNeoXForCausalLM Gemma2Model Gemma3ForCausalLM
    Gemma3ForConditionalGeneration GemmaForCausalLM GlmModel GptOssForCausalLM GraniteForCausalLM LlamaForCausalLM
    MT5EncoderModel MambaForCausalLM Mistral3ForConditionalGeneration MistralForCausalLM MixtralForCausalLM
    ModernBertModel OPTForCausalLM Olmo2ForCausalLM Phi3ForCausalLM PhiForCausalLM Qwen2ForCausalLM Qwen2MoeForCausalLM
    Qwen2_5_VLForConditionalGeneration Qwen3ForCausalLM Qwen3MoeForCausalLM Qwen3VLForConditionalGeneration RobertaModel
    SiglipTextModel SiglipVisionModel SmolLM3ForCausalLM StableLmForCausalLM Starcoder2ForCausalLM T5EncoderModel
    T5ForConditionalGeneration UMT5EncoderModel ViTModel Wav2Vec2Model WhisperModel XLMRobertaModel
"""
TRANSFORMERS_SIZES = {
    r"num_(hidden_|decoder_)?layers|depth|n_layers?|(en|de)coder_layers|\w*_heads?|num_experts_per_tok": 2,
    r"num_(local_)?experts": 4,
    r"head_dim|d_kv": 32,
    r"\w*(hidden|intermediate|embedding|projection|vocab)_size": W,
    r"d_model|d_ff|n_embd|(\w*(ffn|hidden|proj|projection)_)?dim": W,
    r"image_size": 16,
    r"patch_size|num_mel_bins|max_source_positions": 8,
    r"\w+_token_id": 1,
}


def tiny_transformers_config(config_class: Any) -> Any:
    config: Arguments = {}
    for name, value in (default := config_class()).to_dict().items():
        if name in config_class.sub_configs:
            config[name] = tiny_transformers_config(type(getattr(default, name))).to_dict()
        elif name == "rope_parameters" and config_class.model_type == "qwen2_5_vl_text":
            config[name] = value | {"mrope_section": [4, 6, 6]}
        elif name == "conv_dim":
            config[name] = [W] * len(value)
        elif type(value) is int:
            config |= next(({name: n} for pattern, n in TRANSFORMERS_SIZES.items() if re.fullmatch(pattern, name)), {})
    return config_class(**config)


def transformers_inputs(cls: Any) -> Arguments:
    ids = torch.randint(2, W, (1, TEXT))
    inputs = {"input_ids": ids, "decoder_input_ids": ids, "pixel_values": noise(1, 3, 16, 16)}
    if hasattr(cls, "generate") and "vision_config" in cls.config_class.sub_configs:  # as a text encoder
        return {"input_ids": ids}
    inputs |= {"input_values": noise(1, 2000), "input_features": noise(1, 8, 16)}
    return {name: value for name, value in inputs.items() if name in inspect.signature(cls.forward).parameters}


def transformers_case(cls: Any) -> Case:
    def build() -> nn.Module:
        return cls(tiny_transformers_config(cls.config_class))

    return Case("transformers", cls.__name__, build, lambda: transformers_inputs(cls))


def cases() -> Iterator[Case]:
    for name in sorted(dir(diffusers.models)):
        cls = getattr(diffusers.models, name)
        is_model = isinstance(cls, type) and issubclass(cls, diffusers.ModelMixin)
        if is_model and re.search(r"\.(transformers|controlnets)\.", cls.__module__):
            yield diffusers_case(cls)
    for name in TRANSFORMERS.split():
        yield transformers_case(getattr(transformers, name))
