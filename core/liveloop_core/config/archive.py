"""The limits of a policy's archive."""

from pydantic import Field

from liveloop_core.config.section import Duration, Section


class ArchiveConfig(Section):
    retention: Duration = 30 * 86400.0
    """How long an example that got feedback stays in the [archive](archive.md). `0s` keeps nothing. Where
    `capture.retention` is set, that is the default."""
    max_gib: float = Field(20.0, gt=0, le=1024)
    """The largest total size of the archive. Beyond it, the oldest files are deleted."""

    @property
    def max_bytes(self) -> int:
        return int(self.max_gib * 2**30)

    def keeping(self, seconds: float) -> "ArchiveConfig":
        return self.model_copy(update={"retention": seconds})
