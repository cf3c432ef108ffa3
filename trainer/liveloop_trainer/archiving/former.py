"""The archives of policies that have left the config, which are tended under one short lease at a time."""

from liveloop_core.archive.contents import ContentOf
from liveloop_core.archive.files import Folder
from liveloop_core.config import PolicyConfig
from liveloop_core.redis.lease import Lease
from liveloop_core.versions.registry import Registry
from liveloop_policies.contents import contents_without_model
from liveloop_trainer.archiving.archiver import Archiver


class FormerArchives:
    """It remembers what is slow to read: the files' footers, and the tokenizer."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, str], tuple[Folder, ContentOf]] = {}

    def open(self, lease: Lease, registry: Registry, config: PolicyConfig) -> Archiver:
        base = registry.manifest(0).base
        key = registry.instance, base.model  # a name may be retired and used again
        if key not in self._known:
            content_of = contents_without_model(base, getattr(config, "revision", None))
            self._known[key] = Folder(registry.store, registry.instance), content_of
        folder, content_of = self._known[key]
        return Archiver(lease, registry.store, config, content_of, folder)
