"""Architectures beyond the zoo, built small from their configs. Nothing is downloaded.

Inputs are drawn from the global generator, so each call of `Case.inputs` gives other values.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import zoo
from zoo import BATCH, SEQUENCE, Case

VOCAB = 128
PIXELS = 64
IMAGE_TOKEN = VOCAB - 1

# Every `transformers` config gets those of these keys that it has.
SMALL_VALUES: list[tuple[Any, str]] = [
    (VOCAB, "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size entity_vocab_size"),
    (32, "hidden_size d_model n_embd emb_dim embedding_size projection_dim encoder_hidden_size"),
    (32, "word_embed_proj_dim input_embedding_size output_embedding_size pooler_hidden_size"),
    (48, "intermediate_size intermediate_size_mlp d_ff dff ffn_dim d_inner ffn_hidden_size"),
    (48, "encoder_ffn_dim decoder_ffn_dim dim_feedforward mlp_dim feed_forward_size"),
    (16, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
    (2, "num_hidden_layers num_layers n_layer n_layers num_encoder_layers num_decoder_layers"),
    (2, "encoder_layers decoder_layers num_key_value_heads num_experts_per_tok"),
    (4, "num_attention_heads num_heads n_head n_heads encoder_attention_heads"),
    (4, "decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads"),
    (4, "num_experts num_local_experts n_routed_experts"),
    (8, "head_dim d_kv d_head rotary_dim sliding_window local_attention num_queries"),
    (PIXELS, "image_size"),
    (16, "patch_size"),
    (128, "max_position_embeddings n_positions"),
    (0, "pad_token_id"),
    (1, "bos_token_id decoder_start_token_id"),
    (2, "eos_token_id"),
    (IMAGE_TOKEN, "image_token_id image_token_index audio_token_id audio_token_index"),
    (False, "use_cache"),
]
SMALL = {key: value for value, keys in SMALL_VALUES for key in keys.split()}


def small_config(cls: Any, overrides: Mapping[str, Any]) -> Any:
    """A dict among the overrides goes to that part of a config. `...` keeps the default."""
    from transformers import CONFIG_MAPPING

    settings = {f.name: SMALL[f.name] for f in dataclasses.fields(cls) if f.name in SMALL}
    settings |= overrides
    for key, part in vars(cls()).items() if cls.sub_configs else ():
        if key in cls.sub_configs and part is not None:
            own = dict(overrides.get(key, {}))
            kind = CONFIG_MAPPING[own.pop("model_type")] if "model_type" in own else type(part)
            settings[key] = small_config(kind, own)
    return cls(**{key: value for key, value in settings.items() if value is not ...})


@dataclasses.dataclass(frozen=True)
class Input:
    """How to draw one argument from (batch, length), and which of its dimensions vary."""

    draw: Callable[[int, int], Tensor]
    dynamic: Mapping[int, str]


def floats(*shape: int) -> Input:
    return Input(lambda batch, _: torch.randn(batch, *shape), BATCH)


def signal(rate: int, *shape: int, last: bool = False) -> Input:
    """`rate` steps for each unit of length, in the second dimension or else in the last."""

    def draw(batch: int, length: int) -> Tensor:
        steps = rate * length
        return torch.randn(batch, *shape, steps) if last else torch.randn(batch, steps, *shape)

    return Input(draw, {0: "batch", len(shape) + 1 if last else 1: "steps"})


def padding(batch: int, length: int) -> Tensor:
    """The first row is full, and the others end in up to three positions of padding."""
    kept = (length - torch.randint(1, 4, (batch, 1))).clamp(min=1)
    kept[0] = length
    return (torch.arange(length) < kept).long()


def prompt(slots: int) -> dict[str, Input]:
    """Text that begins with `slots` positions for the features of an image or a sound."""

    def draw(batch: int, length: int) -> Tensor:
        return torch.cat([torch.full((batch, slots), IMAGE_TOKEN), IDS.draw(batch, length)], 1)

    mask = Input(lambda batch, length: padding(batch, slots + length), SEQUENCE)
    return {"input_ids": Input(draw, SEQUENCE), "attention_mask": mask}


def token_types(slots: int) -> dict[str, Input]:
    def draw(batch: int, length: int) -> Tensor:
        return (torch.arange(slots + length) > slots).long().repeat(batch, 1)

    return {"token_type_ids": Input(draw, SEQUENCE)}


IDS = Input(lambda batch, length: torch.randint(3, VOCAB - 8, (batch, length)), SEQUENCE)
TEXT = {"input_ids": IDS, "attention_mask": Input(padding, SEQUENCE)}
TARGET = {"decoder_input_ids": IDS}
IMAGE = {"pixel_values": floats(3, PIXELS, PIXELS)}
VIDEO = {"pixel_values": floats(4, 3, PIXELS, PIXELS)}
WAVE = {"input_values": signal(40)}
CHANNEL = {"input_values": signal(40, 1, last=True)}


def case_of(module: nn.Module, inputs: Mapping[str, Input]) -> Case:
    def draw(batch: int, length: int) -> zoo.Inputs:
        return (), {name: each.draw(batch, length) for name, each in inputs.items()}

    return Case(module, draw, {name: each.dynamic for name, each in inputs.items()})


def transformer(name: str, inputs: Mapping[str, Input], config: Mapping[str, Any]) -> Case:
    import transformers

    cls = getattr(transformers, name)
    return case_of(cls(small_config(cls.config_class, config)), inputs)


def image_case(module: nn.Module, shape: tuple[int, ...]) -> Case:
    return Case(module, lambda batch, _: ((torch.randn(batch, *shape),), {}), {0: BATCH})


def timm_model(name: str, options: Mapping[str, Any]) -> Case:
    import timm

    return image_case(timm.create_model(name, num_classes=10, **options), SQUARE)


def torchvision_model(name: str, shape: tuple[int, ...], options: Mapping[str, Any]) -> Case:
    from torchvision.models import get_model

    return image_case(get_model(name, **{"num_classes": 5, **options}), shape)


def detector(name: str, options: Mapping[str, Any]) -> Case:
    """It takes a list of images, so the height of one varies in place of the batch."""
    from torchvision.models import get_model

    def draw(_: int, length: int) -> zoo.Inputs:
        return ([torch.rand(3, 48 + length, PIXELS), torch.rand(SQUARE)],), {}

    module = get_model(name, weights_backbone=None, num_classes=3, **options)
    return Case(module, draw, {0: [{1: "height"}, None]})


def raft() -> Case:
    from torchvision.models.optical_flow import raft_small

    def draw(batch: int, _: int) -> zoo.Inputs:
        return (torch.randn(batch, 3, 128, 128), torch.randn(batch, 3, 128, 128), 2), {}

    return Case(raft_small(), draw, {0: BATCH, 1: BATCH, 2: None})


Table = dict[str, dict[str, Any]]


def plain(names: str, suffix: str = "") -> Table:
    return {name + suffix: {} for name in names.split()}


ENCODERS: Table = {
    **plain("Albert Roberta Electra Deberta ModernBert MPNet RoFormer ConvBert", "Model"),
    **plain("Nystromformer LayoutLM XLM FNet", "Model"),
    "DebertaV2Model": {
        "relative_attention": True,
        "position_buckets": 8,
        "pos_att_type": "p2c|c2p",
    },
    "MobileBertModel": {"intra_bottleneck_size": 16},
    "SqueezeBertModel": {},
    "XLNetModel": {"use_mems_eval": False},
    "FunnelModel": {"block_sizes": [1, 1]},
    "LongformerModel": {"attention_window": 8},
    "BigBirdModel": {"block_size": 2, "num_random_blocks": 1},
    "CanineModel": {"num_hash_buckets": 128, "local_transformer_stride": 8},
    "EsmModel": {"position_embedding_type": "rotary", "token_dropout": True, "mask_token_id": 4},
    "ReformerModel": {
        "attn_layers": ["local", "lsh"],
        "axial_pos_embds": False,
        "attention_head_size": 8,
        "local_attn_chunk_length": 4,
        "lsh_attn_chunk_length": 4,
        "num_buckets": 4,
    },
}
DECODERS: Table = {
    **plain("Mistral Gemma2 Gemma3 Phi Phi3 Falcon Bloom OPT GPTNeoX GPTJ", "ForCausalLM"),
    **plain("CodeGen GPTBigCode Mpt Olmo2 Cohere2 XGLM DiffLlama BitNet", "ForCausalLM"),
    "CTRLLMHeadModel": {},
    "GPTNeoForCausalLM": {"attention_types": [[["global", "local"], 1]], "window_size": 8},
}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8}
LATENT |= {"v_head_dim": 8, "num_key_value_heads": 4, "head_dim": ...}
MIXTURES: Table = {
    **plain("Qwen2Moe Olmoe GraniteMoe Phimoe GptOss Llama4", "ForCausalLM"),
    "JetMoeForCausalLM": {"kv_channels": 8},
    "DeepseekV2ForCausalLM": LATENT,
    "DeepseekV3ForCausalLM": {**LATENT, "first_k_dense_replace": 1, "n_group": 2, "topk_group": 1},
}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 8}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
LINEAR |= {"linear_num_value_heads": 4, "layer_types": ["linear_attention", "full_attention"]}
RECURRENT: Table = {
    **plain("Mamba FalconMamba Rwkv MiniMax", "ForCausalLM"),
    "Mamba2ForCausalLM": {"num_heads": 8, "n_groups": 2, "state_size": 8, "chunk_size": 8},
    "JambaForCausalLM": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "BambaForCausalLM": {**MAMBA, "attn_layer_indices": [1]},
    "RecurrentGemmaForCausalLM": {"num_hidden_layers": 3, "attention_window_size": 8},
    "Qwen3NextForCausalLM": LINEAR,
    "Lfm2ForCausalLM": {"layer_types": ["conv", "full_attention"]},
    "xLSTMForCausalLM": {"hidden_size": 128, "chunk_size": 8},
}
TRANSLATORS: Table = {
    **plain("Bart Pegasus M2M100 UMT5 FSMT", "ForConditionalGeneration"),
    "T5GemmaForConditionalGeneration": {"use_cache": False},
    "MarianMTModel": {},
    "ProphetNetForConditionalGeneration": {},
    "LongT5ForConditionalGeneration": {
        "encoder_attention_type": "transient-global",
        "local_radius": 3,
        "global_block_size": 4,
    },
    "PegasusXForConditionalGeneration": {"block_size": 8, "num_global_tokens": 4},
    "LEDForConditionalGeneration": {"attention_window": 8},
    "SwitchTransformersForConditionalGeneration": {
        "num_sparse_encoder_layers": 1,
        "num_sparse_decoder_layers": 1,
    },
    "NllbMoeForConditionalGeneration": {"encoder_sparse_step": 2, "decoder_sparse_step": 2},
}

STAGES = ["stage1", "stage2", "stage3", "stage4"]
RESNET = {"model_type": "resnet", "hidden_sizes": [8, 16, 24, 32], "depths": [1] * 4}
RESNET |= {"embedding_size": 8, "out_features": STAGES}
SWIN = {"embed_dim": 16, "depths": [2, 1], "num_heads": [2, 4], "patch_size": 4, "window_size": 4}
PYRAMID = {"hidden_sizes": [8, 16, 24, 32], "depths": [1] * 4, "num_attention_heads": [1, 2, 2, 4]}
NECK = {"neck_hidden_sizes": [8, 16, 24, 32], "fusion_hidden_size": 16}
VISION: Table = {
    **plain("Dinov2 DINOv3ViT ViTMAE", "Model"),
    "FocalNetModel": {"embed_dim": 16, "depths": [1] * 4, "patch_size": 4},
    "BeitModel": {"use_relative_position_bias": True},
    "Swinv2Model": SWIN,
    "Swin2SRForImageSuperResolution": {**SWIN, "patch_size": 1, "depths": [2], "num_heads": [2]},
    "DPTForDepthEstimation": {**NECK, "num_hidden_layers": 4, "backbone_out_indices": [0, 1, 2, 3]},
    "GLPNForDepthEstimation": {**PYRAMID, "decoder_hidden_size": 16},
}
DETECTION: Table = {
    "DetrForObjectDetection": {"backbone_config": RESNET},
    "ConditionalDetrForObjectDetection": {"backbone_config": RESNET},
    "DeformableDetrForObjectDetection": {"backbone_config": {**RESNET, "out_features": STAGES[1:]}},
    "RTDetrForObjectDetection": {
        "backbone_config": {**RESNET, "out_features": STAGES[1:]},
        "encoder_in_channels": [16, 24, 32],
        "decoder_in_channels": [32] * 3,
        "encoder_hidden_dim": 32,
    },
    "YolosForObjectDetection": {"image_size": [96, 96], "num_detection_tokens": 8},
    "SegformerForSemanticSegmentation": {**PYRAMID, "decoder_hidden_size": 16},
    "UperNetForSemanticSegmentation": {"backbone_config": RESNET, "use_auxiliary_head": False},
    "Mask2FormerForUniversalSegmentation": {
        "backbone_config": RESNET,
        "encoder_feedforward_dim": 48,
        **dict.fromkeys(["feature_size", "mask_feature_size", "hidden_dim"], 32),
    },
    "SuperPointForKeypointDetection": {"encoder_hidden_sizes": [8, 8, 16, 16]},
}

CONVOLUTIONS = {"conv_dim": [16] * 3, "conv_stride": [5, 2, 2], "conv_kernel": [10, 3, 3]}
CONVOLUTIONS |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
CODEC = {"num_filters": 4, "upsampling_ratios": [4, 2], "codebook_size": 16, "codebook_dim": 32}
Row = tuple[Mapping[str, Input], dict[str, Any]]
AUDIO: dict[str, Row] = {
    "Wav2Vec2ForCTC": (WAVE, CONVOLUTIONS),
    "WavLMModel": (WAVE, CONVOLUTIONS),
    "SEWDModel": (WAVE, CONVOLUTIONS),
    "Wav2Vec2ConformerModel": (WAVE, CONVOLUTIONS),
    "Wav2Vec2BertModel": ({"input_features": signal(1, 160)}, {}),
    "ASTModel": ({"input_values": floats(48, 32)}, {"max_length": 48, "num_mel_bins": 32}),
    "Speech2TextForConditionalGeneration": (
        {"input_features": signal(4, 80), **TARGET},
        {"conv_channels": 16},
    ),
    "MoonshineForConditionalGeneration": (
        {"input_values": signal(200), **TARGET},
        {f"{side}_num_hidden_layers": 2 for side in ("encoder", "decoder")}
        | {f"{side}_num_attention_heads": 2 for side in ("encoder", "decoder")},
    ),
    "ParakeetForCTC": (
        {"input_features": signal(4, 80)},
        {"encoder_config": {"subsampling_conv_channels": 8}},
    ),
    "EncodecModel": (CHANNEL, {**CODEC, "target_bandwidths": [24.0]}),
    "MimiModel": (
        CHANNEL,
        {**CODEC, "num_quantizers": 3, "upsample_groups": 32}
        | {"vector_quantization_hidden_dimension": 32},
    ),
    "DacModel": (
        CHANNEL,
        {"encoder_hidden_size": 4, "decoder_hidden_size": 16, "downsampling_ratios": [2, 4]}
        | {"n_codebooks": 2, "codebook_size": 16},
    ),
    "VitsModel": (
        TEXT,
        {"flow_size": 16, "upsample_initial_channel": 16, "spectrogram_bins": 16}
        | {"upsample_rates": [2], "upsample_kernel_sizes": [4], "prior_encoder_num_flows": 1}
        | {"duration_predictor_num_flows": 2, "duration_predictor_filter_channels": 16},
    ),
}
MULTIMODAL: dict[str, Row] = {
    "SiglipModel": (TEXT | IMAGE, {}),
    "OwlViTForObjectDetection": (TEXT | IMAGE, {}),
    "CLIPSegForImageSegmentation": (TEXT | IMAGE, {"extract_layers": [0, 1], "reduce_dim": 16}),
    "GroupViTModel": (
        TEXT | IMAGE,
        {"projection_intermediate_dim": 48, "vision_config": {"depths": [1] * 3}},
    ),
    "BlipForConditionalGeneration": (TEXT | IMAGE, {}),
    "GitForCausalLM": (TEXT | IMAGE, {}),
    "ViltModel": (TEXT | IMAGE, {}),
    "Blip2ForConditionalGeneration": (prompt(4) | IMAGE, {"num_query_tokens": 4}),
    "LlavaForConditionalGeneration": (prompt(16) | IMAGE, {}),
    # Without token types, its own code computes something else when `is_compiling()` is true.
    "PaliGemmaForConditionalGeneration": (prompt(16) | IMAGE | token_types(16), {}),
    "Gemma3ForConditionalGeneration": (prompt(4) | IMAGE, {"mm_tokens_per_image": 4}),
    "Idefics3ForConditionalGeneration": (
        prompt(4) | {"pixel_values": floats(1, 3, PIXELS, PIXELS)},
        {},
    ),
    "Qwen2AudioForConditionalGeneration": (
        prompt(8)
        | {"input_features": floats(16, 32)}
        | {"feature_attention_mask": Input(lambda batch, _: torch.ones(batch, 32).long(), BATCH)},
        {"audio_config": {"num_mel_bins": 16, "max_source_positions": 16}},
    ),
}
SERIES = {"context_length": 32, "patch_length": 8, "patch_stride": 8, "num_input_channels": 3}
SEQUENCES: dict[str, Row] = {
    "VideoMAEModel": (VIDEO, {"num_frames": 4}),
    "TimesformerModel": (VIDEO, {"num_frames": 4}),
    "VJEPA2Model": (
        {"pixel_values_videos": VIDEO["pixel_values"]},
        {"crop_size": PIXELS, "frames_per_clip": 4, "pred_hidden_size": 32}
        | {"pred_num_attention_heads": 4, "pred_num_hidden_layers": 1},
    ),
    "PatchTSTForPrediction": ({"past_values": floats(32, 3)}, SERIES),
    "PatchTSMixerForPrediction": ({"past_values": floats(32, 3)}, SERIES),
}

SQUARE = (3, PIXELS, PIXELS)
SIZED = {"img_size": PIXELS}
SHALLOW = {**SIZED, "depth": 2, "embed_dim": 48, "num_heads": 4}
TIMM: Table = {
    **plain("regnety_002 ghostnetv2_100 mobilenetv4_conv_small tf_mixnet_s test_nfnet"),
    **plain("convnextv2_atto edgenext_xx_small mobilevitv2_050 efficientvit_b0 repghostnet_050"),
    **plain("skresnet18 dla46_c pvt_v2_b0"),
    "coat_lite_tiny": {**SIZED, "serial_depths": [1] * 4},
    "resnest14d": {"channels": (32, 32, 32, 32)},
    "mambaout_femto": {"depths": (1, 1, 1, 1)},
    "davit_tiny": {"depths": (1, 1, 1, 1), "embed_dims": (24, 48, 96, 192)},
    "cait_xxs24_224": SHALLOW,
    "xcit_nano_12_p16_224": SHALLOW,
    "eva02_tiny_patch14_224": {**SHALLOW, "patch_size": 16},
    "convit_tiny": {**SHALLOW, "embed_dim": 12, "local_up_to_layer": 1},
    "tnt_s_patch16_224": {**SIZED, "depth": 2, "embed_dim": 48},
    "levit_128s": {**SIZED, "depth": (1, 1, 1)},
    "hiera_tiny_224": {"img_size": SQUARE[1:], "embed_dim": 16, "stages": (1, 1, 1, 1)},
    "maxvit_pico_rw_256": {**SIZED, "depths": (1, 1, 1, 1)},
    "sequencer2d_s": {"layers": (1, 1, 1, 1), "embed_dims": (16, 32, 32, 32)},
    "lambda_resnet26t": {},
}
BARE = {"weights_backbone": None}
TORCHVISION: dict[str, tuple[tuple[int, ...], dict[str, Any]]] = {
    "squeezenet1_1": (SQUARE, {}),
    "shufflenet_v2_x0_5": (SQUARE, {}),
    "googlenet": (SQUARE, {"aux_logits": False, "init_weights": False, "transform_input": True}),
    "mc3_18": ((3, 4, 16, 16), {}),
}
SEGMENTERS = ["lraspp_mobilenet_v3_large", "deeplabv3_mobilenet_v3_large"]
FEW = {"min_size": 64, "max_size": 96}
DETECTORS: Table = {
    "ssdlite320_mobilenet_v3_large": {"detections_per_img": 5},
    "fasterrcnn_mobilenet_v3_large_320_fpn": {
        **FEW,
        "rpn_post_nms_top_n_test": 8,
        "rpn_score_thresh": 0.0,
    },
}


def rows(table: Table, inputs: Mapping[str, Input]) -> dict[str, Row]:
    return {name: (inputs, config) for name, config in table.items()}


def transformers_of(table: Mapping[str, Row]) -> dict[str, Callable[[], Case]]:
    return {name: partial(transformer, name, *row) for name, row in table.items()}


FAMILIES: dict[str, dict[str, Callable[[], Case]]] = {
    "text encoders": transformers_of(rows(ENCODERS, TEXT)),
    "decoders": transformers_of(rows(DECODERS, TEXT)),
    "encoder-decoders": transformers_of(rows(TRANSLATORS, TEXT | TARGET)),
    "mixtures of experts": transformers_of(rows(MIXTURES, TEXT)),
    "state-space and recurrent": transformers_of(rows(RECURRENT, TEXT)),
    "vision": {
        **transformers_of(rows(VISION, IMAGE)),
        **{name: partial(timm_model, name, options) for name, options in TIMM.items()},
        **{name: partial(torchvision_model, name, *row) for name, row in TORCHVISION.items()},
    },
    "detection and segmentation": {
        **transformers_of(rows(DETECTION, IMAGE)),
        **{name: partial(torchvision_model, name, SQUARE, BARE) for name in SEGMENTERS},
        **{name: partial(detector, name, options) for name, options in DETECTORS.items()},
    },
    "audio": transformers_of(AUDIO),
    "multimodal": transformers_of(MULTIMODAL),
    "video and time series": {**transformers_of(SEQUENCES), "raft_small": raft},
}
BUILDERS = {name: build for family in FAMILIES.values() for name, build in family.items()}


@torch.no_grad()
def build(name: str) -> Case:
    """The model in eval mode, with noise on every parameter.

    As initialised, biases are zero, scales are one or almost zero, and attention is almost uniform,
    so a graph could get those wrong and still pass a comparison.
    """
    torch.manual_seed(0)
    case = BUILDERS[name]()
    for parameter in case.module.eval().parameters():
        if parameter.is_floating_point() and parameter.numel() > 0:
            fan_in = parameter[0].numel() if parameter.dim() > 1 else 1
            parameter.add_(torch.randn_like(parameter), alpha=min(0.1, fan_in**-0.5))
    for buffer in case.module.buffers():
        if buffer.is_floating_point() and buffer.dim() > 1 and not buffer.any():
            buffer.normal_(std=0.05)  # A codebook.
    zoo.enliven(case)
    return case
