"""Tiny random pipelines of the real classes, and policies that serve them."""

import io
import threading
from contextlib import contextmanager

import av
import diffusers
import numpy as np
import torch
import transformers
from PIL import Image

from liveloop_cli.demos import toy_pipelines as toys
from liveloop_core.config import Config, parse_config
from liveloop_core.versions.expiring import ExpiringFiles
from liveloop_policies.diffusion import finishing
from liveloop_policies.diffusion.abilities import Wish
from liveloop_policies.diffusion.index import Index
from liveloop_policies.diffusion.processors import load_processors
from liveloop_policies.diffusion.sampler import DiffusionSampler, Run
from liveloop_policies.diffusion.tensors import spill
from liveloop_policies.families import make_scorer
from liveloop_policies.interfaces import Answer
from liveloop_policies.training.samples import Sample
from liveloop_policies.weights import ComponentWeights, Weights
from liveloop_proto.v1.record_pb2 import Record
from liveloop_trainer.daemon import run_trainer
from liveloop_trainer.learner.update import Learner
from tests.diffusion import tiny

PROMPT = "a red wall"
IMAGE = Image.fromarray(np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8))


def _wan21(words):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1}
    return toys.wan(
        words,
        transformer=toys.wan_transformer(image_dim=8, added_kv_proj_dim=36),
        image_encoder=transformers.CLIPVisionModel(
            transformers.CLIPVisionConfig(image_size=16, patch_size=8, **sizes)
        ),
        image_processor=transformers.CLIPImageProcessor(size=16, crop_size=16),
    )


def _ddpm(_):
    unet = diffusers.UNet2DModel(
        sample_size=8,
        block_out_channels=(8, 8),
        layers_per_block=1,
        norm_num_groups=2,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    return diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())


def _sd_from_image(words):
    """It takes no size, and works at its image's."""
    unet = diffusers.UNet2DConditionModel(
        sample_size=4,
        block_out_channels=(8, 8),
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=16,
        attention_head_dim=2,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
    )
    encoder = transformers.CLIPTextModel(toys.clip_config(len(words)))
    scheduler = diffusers.DDIMScheduler(clip_sample=False, steps_offset=1)
    return diffusers.StableDiffusionImg2ImgPipeline(
        toys.image_vae(), encoder, words, unet, scheduler, None, None, requires_safety_checker=False
    )


# These skip the first steps of their schedule.
FROM_IMAGE = {
    "flux-img2img": lambda words: diffusers.FluxImg2ImgPipeline(**toys.flux(words).components),
    "sd-img2img": _sd_from_image,
}
BUILDERS = {
    "flux": toys.flux,
    "wan": toys.wan,
    "wan2.1": _wan21,
    "wan2.2": lambda words: toys.wan(words, transformer_2=toys.wan_transformer(), boundary_ratio=0.6),
    "wan2.2-ti2v": lambda words: toys.wan(
        words, transformer=toys.wan_transformer(in_channels=4), expand_timesteps=True
    ),
    "ddpm": _ddpm,
    **tiny.TABLE,
}
# Further kinds that are given pictures to refer to.
REFERRING = {"klein": tiny.klein, "kontext": tiny.kontext, "qwen-edit": tiny.qwen_edit}


def build(kind, folder, change=lambda pipeline: None):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        pipeline = (BUILDERS | FROM_IMAGE | REFERRING)[kind](toys.tokenizer(f"{PROMPT} blue sky".split()))
    change(pipeline)
    tiny.save(pipeline, folder)
    return folder


def arguments_of(kind):
    return tiny.ARGUMENTS.get(kind, {"max_sequence_length": 8})


def table(folder, algorithm="flow_grpo", **settings):
    """A policy's config. Its folder is named after its kind."""
    settings["train"] = {"algorithm": algorithm} | settings.get("train", {})
    common = {"kind": "diffusion", "model": str(folder), "steps": 4}
    if folder.name not in ("ddpm", "sd-img2img"):
        common |= {"size": "16x16", "arguments": arguments_of(folder.name) | settings.pop("arguments", {})}
    return common | ({"frames": 5} if folder.name.startswith("wan") else {}) | settings


class Rig:
    """A sampler and a learner, with no server between them."""

    def __init__(self, folder, store, **settings):
        self.config = parse_config({"policies": {"p": table(folder, **settings)}}).policies["p"]
        self.store = store
        self.sampler, self.learner = (
            DiffusionSampler(self.config),
            Learner(make_scorer(self.config, store), self.config.train),
        )
        self.scorer, self.files = self.learner.scorer, ExpiringFiles(store, "p/samples", 3600, 2**30)

    def run(self, seed=0, weights=None, explores=True, **wish):
        plan = self.sampler.abilities.plan(Wish(PROMPT, **wish))
        image = IMAGE if self.sampler.abilities.needs_image else None
        return Run(
            plan, self.sampler.stage(weights or Weights()), seed, seed + 99 if explores else None, image
        )

    def answer(self, seed=0, weights=None, **wish):
        """With its pixels."""
        return self.answers([self.run(seed, weights, **wish)])[0]

    def answers(self, runs):
        """Of runs that are made together."""
        found = []
        for run, (frames, output) in zip(runs, self.sampler.generate_all(runs), strict=True):
            for step in output.diffusion.steps:
                spill(step, self.files.put)
            output.delivered = len(output.logprobs)
            if output.diffusion.HasField("finished"):
                finishing.spill(output.diffusion.finished, self.files.put)
                output.delivered = 1
            record = Record(
                id=f"run-{run.seed}", version=run.weights.version, dtype=self.sampler.dtype, outputs=[output]
            )
            found.append((Answer(record), frames))
        return found

    def samples(self, rewards, weights=None):
        return [Sample(self.answer(at, weights)[0], reward, 0, at) for at, reward in enumerate(rewards)]

    def shaken(self, version=1, scale=0.05):
        """A version that changes every denoiser."""
        noise = torch.Generator().manual_seed(version)
        self.scorer.load(Weights())
        with torch.no_grad():
            for parameter in self.scorer.parameters().values():
                parameter += (scale * torch.randn(parameter.shape, generator=noise)).to(parameter)
        parts = {name: ComponentWeights(p.tensors, p.lora) for name, p in self.scorer.weights().items()}
        self.scorer.load(self.learner.weights)
        return Weights(version, parts)


def gap(scorer, answers):
    """The largest between a step's log-probability as it was served and as the trainer finds it."""
    with torch.no_grad():
        found = scorer.score(answers).logprobs
    return (found - torch.tensor([p for answer in answers for p in answer.behaviour])).abs().max().item()


def load_stock(folder):
    loader = diffusers.DDIMPipeline if folder.name == "ddpm" else diffusers.DiffusionPipeline
    processors = load_processors(Index(folder.name, folder))
    pipeline = loader.from_pretrained(folder, **dict.fromkeys(processors))
    vars(pipeline).update(processors)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def stock(folder, seed, pipeline=None, **arguments):
    """What diffusers alone makes."""
    pipeline = pipeline or load_stock(folder)
    if folder.name != "ddpm":
        arguments = {"prompt": PROMPT, "width": 16, "height": 16} | arguments_of(folder.name) | arguments
    if folder.name.startswith("wan"):
        arguments = {"num_frames": 5} | ({} if folder.name == "wan-t2v" else {"image": IMAGE}) | arguments
    if folder.name.startswith("qwen"):
        arguments = {"negative_prompt": ""} | arguments  # without which it does not guide
    generator = torch.Generator().manual_seed(seed)
    made = pipeline(num_inference_steps=4, generator=generator, output_type="pil", **arguments)[0][0]
    return np.stack(made if isinstance(made, list) else [made])


def as_file(image=IMAGE, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def pixels(png):
    return np.asarray(Image.open(io.BytesIO(png), formats=["PNG"]))


def played(mp4):
    with av.open(io.BytesIO(mp4)) as video:
        assert "mp4" in video.format.name and video.streams.video[0].codec_context.name == "h264"
        return np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])


@contextmanager
def training(server):
    policies, stop = server.service.policies, threading.Event()
    config = Config(policies={name: policy.config for name, policy in policies.items()})
    arguments = (config, server.policy.client, server.policy.registry.store, stop)
    (thread := threading.Thread(target=run_trainer, args=arguments)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
