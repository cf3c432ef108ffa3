"""What an update of full weights stores, and in what time, with Adam's whole state and the compact one."""

import argparse
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

import torch
import transformers

from liveloop_core.versions.store import Store
from liveloop_policies import deltas
from liveloop_policies.weights import write_tensors
from liveloop_trainer.learner.optimizer import Optimizer

SIZES = {"vocab_size": 8192, "hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 4}
TOKENS = (4, 32)  # a small batch: answers, and the tokens of each


def measure(dtype: torch.dtype, is_compact: bool, rate: float, updates: int, store: Store) -> str:
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=8, **SIZES)).to(dtype)
    parameters = dict(model.named_parameters())
    optimizer = Optimizer(parameters, {}, is_compact=is_compact)
    seconds = defaultdict(list)

    @contextmanager
    def timed(part: str) -> Iterator[None]:
        began = time.process_time()
        yield
        seconds[part].append(time.process_time() - began)

    for _ in range(updates):
        old = {name: weight.detach().clone() for name, weight in parameters.items()}
        tokens = torch.randint(SIZES["vocab_size"], TOKENS)
        with timed("undo"):
            optimizer.state()
        with timed("step"):
            optimizer.accumulate(model(tokens, labels=tokens).loss)
            optimizer.step(rate, 1.0)
        with timed("delta"):
            new = {name: weight.detach().clone() for name, weight in parameters.items()}
            deltas.checksum(new)
            delta = write_tensors(store, "weights", deltas.difference(old, new))
        with timed("state"):
            state = write_tensors(store, "optimizer", optimizer.state())
        store.delete(delta.path)
        store.delete(state.path)
    each = {part: median(own) for part, own in seconds.items()}
    return (
        f"step {each['step']:.2f} s; delta {delta.size / 1e6:.1f} MB in {each['delta']:.2f} s; "
        f"state {state.size / 1e6:.1f} MB in {each['undo'] + each['state']:.2f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=float, default=1e-5)
    parser.add_argument("--updates", type=int, default=5)
    arguments = parser.parse_args()
    print("A random Llama of 22M weights. Seconds are the CPU's, and leave out any wait for the disk.")
    with tempfile.TemporaryDirectory() as folder:
        for dtype in (torch.float32, torch.bfloat16):
            for kind in ("whole", "compact"):
                figures = measure(dtype, kind == "compact", arguments.rate, arguments.updates, Store(folder))
                print(f"{dtype}, {kind}: {figures}", flush=True)


if __name__ == "__main__":
    main()
