"""A trainer's peak memory over one update on long sequences, beside TRL's GRPOTrainer.

The model is a narrow Qwen2 with Qwen's whole vocabulary. Both sides get the same random answers, so that
generating counts for neither, and both recompute activations, which is TRL's default. The figure is the whole
process's resident memory, or on a GPU what PyTorch has allocated there.
"""

import random
import resource
import sys
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.peers.apart import apart
from benchmarks.peers.device import DTYPE, HAS_GPU
from benchmarks.peers.pairs import Figures, Report, parser_for
from benchmarks.peers.servers import temporary_folder
from liveloop_cli.demos import chat

VOCABULARY, PROMPT_TOKENS, BATCH_SIZE = 151_936, 96, 2
Sequences = list[list[int]]


def build_model(folder: Path, arguments: Namespace) -> Path:
    import transformers

    from tests.tiny_models import build_tiny_model

    config = transformers.AutoConfig.from_pretrained(build_tiny_model(folder, "qwen2"))
    width, layers = arguments.width, arguments.layers
    config.update({"vocab_size": VOCABULARY, "hidden_size": width, "intermediate_size": 4 * width})
    config.update(
        {"head_dim": width // config.num_attention_heads, "max_position_embeddings": arguments.tokens}
    )
    config.update({"num_hidden_layers": layers, "layer_types": ["full_attention"] * layers})
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def ours(model: Path, sequences: Sequences) -> None:
    import liveloop_trainer.daemon  # noqa: F401  (all that a real trainer has loaded)
    from liveloop_core.config import LanguageConfig, TrainConfig
    from liveloop_policies.families import make_scorer
    from liveloop_policies.interfaces import Answer
    from liveloop_policies.training.samples import Sample
    from liveloop_proto.v1.record_pb2 import Record
    from liveloop_trainer.learner.result import PUBLISHED
    from liveloop_trainer.learner.update import Learner

    train = TrainConfig(lora_rank=chat.LORA_RANK, batch_size=BATCH_SIZE, gradient_checkpointing=True)
    scorer = make_scorer(LanguageConfig(kind="language", model=str(model), dtype=DTYPE, train=train))
    samples = []
    for at, tokens in enumerate(sequences):
        prompt, ending = tokens[:PROMPT_TOKENS], tokens[PROMPT_TOKENS:]
        record = Record(dtype=DTYPE, language={"prompt_token_ids": prompt, "sampling": {"temperature": 1}})
        output = record.outputs.add(delivered=len(ending), language={"token_ids": ending})
        with torch.no_grad():
            output.logprobs.extend(scorer.score([Answer(record)]).logprobs.tolist())
        samples.append(Sample(Answer(record), float(at)))
    if (update := Learner(scorer, train).update(samples)).outcome != PUBLISHED:
        sys.exit(f"the update ended as {update.outcome}: {update.report}")


def theirs(model: Path, sequences: Sequences) -> None:
    from benchmarks.peers.grpo import build_trainer

    def rollout(*_: Any) -> dict[str, Any]:
        prompts, endings = [s[:PROMPT_TOKENS] for s in sequences], [s[PROMPT_TOKENS:] for s in sequences]
        return {"prompt_ids": prompts, "completion_ids": endings, "logprobs": None}

    def reward(completions: list[str], **_: Any) -> list[float]:
        return list(map(float, range(len(completions))))

    # One sequence at a time, which is the least that it can hold.
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": BATCH_SIZE, "max_steps": 1}
    settings |= {"num_generations": BATCH_SIZE, "max_completion_length": len(sequences[0]) - PROMPT_TOKENS}
    with temporary_folder() as folder:
        settings["output_dir"] = str(folder)
        build_trainer(str(model), [{"prompt": "hello"}], reward, settings, rollout_func=rollout).train()


def peak_of(is_ours: bool, model: Path, tokens: int, seed: int) -> Figures:
    chance, train = random.Random(seed), ours if is_ours else theirs
    train(model, [chance.choices(range(VOCABULARY), k=tokens) for _ in range(BATCH_SIZE)])
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"peak MB": (torch.cuda.max_memory_allocated() if HAS_GPU else resident) / 1e6}


def main() -> None:
    parser = parser_for(__doc__, pairs=3)
    parser.add_argument("--tokens", type=int, default=4096, help="in a sequence")
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--layers", type=int, default=4)
    report = Report(arguments := parser.parse_args())
    with temporary_folder() as folder:
        model = apart("memory", "build_model", folder, arguments)  # a child's peak starts from its parent's
        sides = (partial(apart, "memory", "peak_of", side, model, arguments.tokens) for side in (True, False))
        report.compare(f"{BATCH_SIZE} sequences of {arguments.tokens} tokens", *sides)


if __name__ == "__main__":
    main()
