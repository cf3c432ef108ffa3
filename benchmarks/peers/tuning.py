"""liveloop beside itself, less one piece of tuning that is private to a library or changes the whole process.

prepacking  the fastest of some passes over one token for each of 1, 8 and 32 sequences
freeze      a full garbage collection, with a model loaded
httpx       `liveloop status` on a port that refuses it, with and without httpx's own command line
import-gc   the same, with and without garbage collection during its imports
"""

import gc
import resource
import socket
import subprocess
import sys
import time
import timeit
from functools import partial
from typing import Any

import torch

from benchmarks.peers.pairs import Figures, Report, cores, parser_for
from liveloop_core.config import LanguageConfig
from liveloop_policies.language.checkpoint import Checkpoint
from liveloop_policies.language.prepacking import prepack

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The code that turns each off, before the command starts.
UNDOING = {"httpx": "gc.disable(); import httpx", "import-gc": "gc.disable = gc.freeze = lambda: None"}


def load_model() -> Any:
    return Checkpoint(LanguageConfig(kind="language", model=MODEL, device="cpu")).load_model()


def compare_layouts(report: Report) -> None:
    packed = load_model()
    if not prepack(packed, partial(one_pass, packed, 1)):
        sys.exit("this machine does not prepack")
    # The fastest layout that torch's public API gives.
    transposed = load_model()
    for layer in transposed.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight = torch.nn.Parameter(layer.weight.T.contiguous().T, requires_grad=False)
    for name, other in (("plain", load_model()), ("transposed", transposed)):
        report.compare(f"prepacked, beside {name}", partial(passes, packed), partial(passes, other))


def one_pass(model: Any, sequences: int) -> torch.Tensor:
    return model(torch.arange(sequences)[:, None], use_cache=False).logits


def passes(model: Any, _pair: int) -> Figures:
    return {
        f"ms for {sequences}": 1000 * min(timeit.repeat(partial(one_pass, model, sequences), number=1))
        for sequences in (1, 8, 32)
    }


def compare_collections(report: Report) -> None:
    _model = load_model()
    report.compare("frozen, beside not", partial(collection, gc.freeze), partial(collection, gc.unfreeze))


def collection(prepare: Any, _pair: int) -> Figures:
    prepare()
    began = time.process_time()
    gc.collect()
    return {"CPU ms": 1000 * (time.process_time() - began)}


def command(first: str, _pair: int) -> Figures:
    program = f"import gc\n{first}\nfrom liveloop_cli.main import main\nmain()"
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{refusing.getsockname()[1]}"
        before = children_cpu_seconds()
        result = subprocess.run([sys.executable, "-c", program, "status", "--url", url], capture_output=True)
    if url.encode() not in result.stderr:
        sys.exit(f"the command did not get as far as its call: {result.stderr!r}")
    return {"CPU ms": 1000 * (children_cpu_seconds() - before)}


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = parser_for(__doc__, pairs=6)
    parser.add_argument("tunings", nargs="+", choices=["prepacking", "freeze", *UNDOING])
    parser.add_argument("--threads", type=int, default=cores(), help="of torch (all cores)")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    report = Report(arguments)
    for tuning in arguments.tunings:
        if tuning == "prepacking":
            compare_layouts(report)
        elif tuning == "freeze":
            compare_collections(report)
        else:
            report.compare(
                f"{tuning}, beside without", partial(command, ""), partial(command, UNDOING[tuning])
            )


if __name__ == "__main__":
    main()
