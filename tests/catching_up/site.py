"""A replica and a trainer in the test's process, with the commands that an operator types."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from liveloop import Client
from liveloop_cli.main import main
from liveloop_core.archive.reader import ArchiveReader
from liveloop_core.config import Config
from liveloop_core.privacy.lineage import read_lineage
from liveloop_policies.interfaces import Answer
from liveloop_policies.language.chat.conversation import Conversation
from liveloop_policies.language.chat.parser import Parts
from liveloop_policies.language.composing import Said
from liveloop_policies.language.scorer import LanguageScorer
from liveloop_policies.weights import read_weights
from liveloop_trainer.daemon import run_trainer
from tests.serving import POLICY
from tests.waiting import wait_for

TRAIN = {"batch_size": 8, "max_wait": "1h", "learning_rate": 3e-3, "lora_rank": 4}


class Site:
    def __init__(self, server, capsys, folder):
        self.server = server
        self.policies = server.service.policies
        self.store = server.policy.registry.store
        self.client = Client(server.url)
        self._capsys = capsys
        self._folder = folder

    @contextmanager
    def trainer(self, *names):
        """By default of every policy."""
        policies = {name: self.policies[name] for name in names or self.policies}
        config = Config.model_construct(policies={name: own.config for name, own in policies.items()})
        stop = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            run = pool.submit(run_trainer, config, self.server.policy.client, self.store, stop)
            try:
                ledgers = [policy.ledger for policy in policies.values()]
                wait_for(lambda: run.done() or all(own.trainer_is_running() for own in ledgers), "a trainer")
                yield
            finally:
                stop.set()
        run.result()

    def run(self, *words):
        """The JSON of a command that succeeds. `errors` then has its progress."""
        status, output = self._type(*words, "--json")
        assert status == 0, self.errors
        (line,) = output.splitlines()
        return json.loads(line)

    def refusal(self, *words):
        status, output = self._type(*words)
        assert (status, output) == (1, "")
        return self.errors

    def write(self, name, rows):
        path = self._folder / name
        path.write_text(rows if isinstance(rows, str) else "".join(json.dumps(row) + "\n" for row in rows))
        return path

    def rows(self, policy=POLICY):
        wait_for(lambda: not self.server.policy.client.xlen(f"liveloop:v1:{{{policy}}}:unarchived"), "rows")
        return list(ArchiveReader(self.store, policy).scan())

    def release(self, policy=POLICY):
        return self.policies[policy].registry.release()

    def lineage(self, version, policy=POLICY):
        registry = self.policies[policy].registry
        return read_lineage(registry, registry.manifest(version))

    def logprob(self, question, answer, policy=POLICY, version=None):
        """Of a whole answer, by default under the version that is served."""
        own = self.policies[policy]
        version = own.versions.live if version is None else version
        scorer = LanguageScorer(own.config)
        scorer.load(read_weights(self.store, own.registry.manifest(version), scorer.base_tensors))
        record = own.sampler.composer.free_text(*exchange(question, answer))
        return scorer.score([Answer(record, was_sampled=False)]).logprobs.sum().item()

    def _type(self, *words):
        self._capsys.readouterr()
        try:
            status = main([*map(str, words), "--url", self.server.url])
        except SystemExit as ending:
            status = ending.code
        output, self.errors = self._capsys.readouterr()
        return status or 0, output


def exchange(question, answer):
    return Conversation([{"role": "user", "content": question}]), [Said(Parts(content=answer))]


def chat(question, answer, **more):
    return {
        "messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    } | more
