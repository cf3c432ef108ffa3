"""Today's pipelines, tiny and random, each with the classes, scheduler and files of its real repository."""

import json

import diffusers
import transformers
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from liveloop_cli.demos import toy_pipelines as toys

WIDTH = 16  # of a text encoder
_SD_BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
_LANGUAGE = {
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
}
_QWEN_MARKERS = ["im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad"]
_QWEN_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{% endif %}"
)
_MISTRAL_TEMPLATE = "{% for turn in messages %}[INST]{{ turn.content[0].text }}[/INST]{% endfor %}"


def _chat_tokenizer(words, markers, template=None):
    """A new line is a token, as Qwen-Image counts on when it cuts off its own instructions."""
    splitter = Tokenizer(models.WordLevel(words.get_vocab(), "<unk>"))
    splitter.pre_tokenizer = pre_tokenizers.Split(Regex(r"\w+|[^\w ]"), "removed", invert=True)
    splitter.add_special_tokens(markers)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="<pad>", unk_token="<unk>", chat_template=template
    )


def _qwen_tokenizer(words):
    return _chat_tokenizer(words, [f"<|{name}|>" for name in _QWEN_MARKERS], _QWEN_TEMPLATE)


def _qwen3(kind, tokenizer):
    return kind(transformers.Qwen3Config(vocab_size=len(tokenizer), head_dim=WIDTH, **_LANGUAGE))


def _flow(**settings):
    return diffusers.FlowMatchEulerDiscreteScheduler(**settings)


def sdxl(words):
    unet = diffusers.UNet2DConditionModel(
        sample_size=4,
        block_out_channels=(16, 16),
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=2 * WIDTH,
        attention_head_dim=2,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=6 * 4 + WIDTH,
    )
    vae = toys.image_vae()
    vae.register_to_config(scaling_factor=4.0)  # a random denoiser leaves Euler's first noise, of about 4
    clip = toys.clip_config(len(words))
    return diffusers.StableDiffusionXLPipeline(
        vae=vae,
        text_encoder=transformers.CLIPTextModel(clip),
        text_encoder_2=transformers.CLIPTextModelWithProjection(clip),
        tokenizer=words,
        tokenizer_2=words,
        unet=unet,
        scheduler=diffusers.EulerDiscreteScheduler(timestep_spacing="leading", **_SD_BETAS),
    )


def sd3(words):
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=4,
        in_channels=4,
        out_channels=4,
        num_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=2 * WIDTH,
        caption_projection_dim=32,
        pooled_projection_dim=2 * WIDTH,
    )
    first, second = (transformers.CLIPTextModelWithProjection(toys.clip_config(len(words))) for _ in "12")
    t5 = transformers.T5Config(
        vocab_size=len(words), d_model=2 * WIDTH, d_kv=WIDTH, d_ff=WIDTH, num_layers=1, num_heads=1
    )
    third = transformers.T5EncoderModel(t5)
    return diffusers.StableDiffusion3Pipeline(
        transformer, _flow(shift=3.0), toys.image_vae(), first, words, second, words, third, words
    )


def flux_dev(words):
    parts = toys.flux(words, guidance_embeds=True).components
    return diffusers.FluxPipeline(**parts | {"scheduler": _flow(shift=3.0, use_dynamic_shifting=True)})


def kontext(words):
    return diffusers.FluxKontextPipeline(**flux_dev(words).components)


def _flux2_parts(**settings):
    transformer = diffusers.Flux2Transformer2DModel(
        in_channels=4 * toys.CHANNELS,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=3 * WIDTH,  # three of the text encoder's layers
        timestep_guidance_channels=32,
        axes_dims_rope=(4, 4, 4, 4),
        **settings,
    )
    vae = diffusers.AutoencoderKLFlux2(
        down_block_types=["DownEncoderBlock2D"] * 3,
        up_block_types=["UpDecoderBlock2D"] * 3,
        block_out_channels=[16] * 3,
        layers_per_block=1,
        latent_channels=toys.CHANNELS,
        norm_num_groups=1,
        mid_block_add_attention=False,
    )
    return {"transformer": transformer, "vae": vae, "scheduler": _flow(shift=3.0, use_dynamic_shifting=True)}


def flux2(words):
    tokenizer = _chat_tokenizer(words, ["[INST]", "[/INST]", "[IMG]"], _MISTRAL_TEMPLATE)
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Mistral3Config(
        text_config={"model_type": "mistral", "vocab_size": len(tokenizer), "head_dim": WIDTH, **_LANGUAGE},
        vision_config={"model_type": "pixtral", "image_size": 8, "patch_size": 4, **tower},
        image_token_index=tokenizer.convert_tokens_to_ids("[IMG]"),
    )
    encoder = transformers.Mistral3ForConditionalGeneration(config)
    return diffusers.Flux2Pipeline(text_encoder=encoder, tokenizer=tokenizer, **_flux2_parts())


def klein(words):
    """The base model, which guides by a second call."""
    tokenizer = _qwen_tokenizer(words)
    encoder = _qwen3(transformers.Qwen3ForCausalLM, tokenizer)
    parts = _flux2_parts(guidance_embeds=False)
    return diffusers.Flux2KleinPipeline(text_encoder=encoder, tokenizer=tokenizer, **parts)


def qwen_image(words):
    tokenizer = _qwen_tokenizer(words)
    ids = {name: tokenizer.convert_tokens_to_ids(f"<|{name}|>") for name in _QWEN_MARKERS}
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 3, 3]}
    ends = {"bos_token_id": 0, "eos_token_id": ids["im_end"]}
    tower = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": WIDTH}
    config = transformers.Qwen2_5_VLConfig(
        text_config={"vocab_size": len(tokenizer), "rope_parameters": rope, **ends, **_LANGUAGE},
        vision_config=tower,
        image_token_id=ids["image_pad"],
        video_token_id=ids["video_pad"],
        vision_start_token_id=ids["vision_start"],
        vision_end_token_id=ids["vision_end"],
    )
    transformer = diffusers.QwenImageTransformer2DModel(
        in_channels=4 * toys.CHANNELS,
        out_channels=toys.CHANNELS,
        num_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=WIDTH,
        axes_dims_rope=(4, 6, 6),
    )
    vae = diffusers.AutoencoderKLQwenImage(
        base_dim=16,
        z_dim=toys.CHANNELS,
        dim_mult=[1, 1, 1],
        num_res_blocks=1,
        temperal_downsample=[False, True],
        latents_mean=[0.0] * toys.CHANNELS,
        latents_std=[1.0] * toys.CHANNELS,
    )
    scheduler = _flow(use_dynamic_shifting=True, max_shift=0.9, max_image_seq_len=8192, shift_terminal=0.02)
    encoder = transformers.Qwen2_5_VLForConditionalGeneration(config)
    return diffusers.QwenImagePipeline(scheduler, vae, encoder, tokenizer, transformer)


def qwen_edit(words):
    parts = qwen_image(words).components
    return diffusers.QwenImageEditPlusPipeline(processor=parts["tokenizer"], **parts)


def z_image(words):
    tokenizer = _qwen_tokenizer(words)
    transformer = diffusers.ZImageTransformer2DModel(
        in_channels=toys.CHANNELS,
        dim=32,
        n_layers=1,
        n_refiner_layers=1,
        n_heads=2,
        n_kv_heads=2,
        cap_feat_dim=WIDTH,
        axes_dims=[4, 6, 6],
        axes_lens=[128, 32, 32],
    )
    encoder = _qwen3(transformers.Qwen3Model, tokenizer)
    return diffusers.ZImagePipeline(_flow(shift=3.0), toys.image_vae(), encoder, tokenizer, transformer)


def wan_from_text(words):
    parts = toys.wan(words, transformer=toys.wan_transformer(in_channels=toys.CHANNELS)).components
    scheduler = diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
    )
    kept = {name: parts[name] for name in ("tokenizer", "text_encoder", "vae", "transformer")}
    return diffusers.WanPipeline(scheduler=scheduler, **kept)


def save(pipeline, folder):
    """As its repository is, which names processors that cannot be built here, with no torchvision."""
    pipeline.save_pretrained(folder)
    index = json.loads((folder / "model_index.json").read_text())
    if isinstance(pipeline, diffusers.Flux2Pipeline):
        index["tokenizer"][1] = "PixtralProcessor"
    if "processor" in index:
        index["processor"][1] = "Qwen2VLProcessor"
        transformers.Qwen2VLImageProcessorPil().save_pretrained(folder / "processor")
    (folder / "model_index.json").write_text(json.dumps(index))


# The rows of the table in the docs.
TABLE = {
    "sdxl": sdxl,
    "sd3": sd3,
    "flux-dev": flux_dev,
    "flux2": flux2,
    "qwen-image": qwen_image,
    "z-image": z_image,
    "wan-t2v": wan_from_text,
}
# Of a call, where they are other than a short `max_sequence_length`.
ARGUMENTS = {
    "sdxl": {},
    "flux2": {
        "max_sequence_length": 56,
        "text_encoder_out_layers": [0, 1, 2],
    },  # its own instructions take 45
    "klein": {"max_sequence_length": 12, "text_encoder_out_layers": [0, 1, 2]},
    "z-image": {"max_sequence_length": 16},
    "kontext": {"max_sequence_length": 8, "_auto_resize": False},
}
