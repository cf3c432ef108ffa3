"""Whose data a deletion or a lineage is about."""

import hashlib
from typing import NamedTuple

USER = "user"
EPISODE = "episode"


class Subject(NamedTuple):
    kind: str
    name: str

    @property
    def digest(self) -> str:
        """It stands for the name wherever that must outlive the data."""
        return hashlib.blake2b(f"{self.kind}:{self.name}".encode(), digest_size=8).hexdigest()
