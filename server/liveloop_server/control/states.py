"""The state that a caller carries from one step of an episode to the next."""

import zlib
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from liveloop_policies.control.sampler import ControlSampler

FORMAT = 1

_HEAD_BYTES = 9  # the format and the attempt
_CHECKSUM_BYTES = 4

Carried = npt.NDArray[np.void]


class States:
    """A state is its contents and a CRC-32 that also covers whom it is for. That finds mistakes, not forgery:
    a caller could as well send false observations."""

    def __init__(self, policy: str, sampler: ControlSampler) -> None:
        self.contents = np.dtype(
            [
                ("format", "u1"),
                ("attempt", "<u8"),  # the try that gave it out
                ("action", "<f4", (sampler.spaces.action.width,)),  # what that try told the caller to do
                ("network", "<f4", (sampler.state_size,)),
            ]
        )
        self._seed = zlib.crc32(f"{policy} {sorted(sampler.base.hashes.items())}".encode())

    def write(self, carried: Carried, episode_ids: Sequence[str], steps: Sequence[int]) -> list[bytes]:
        """`steps` are those that will bring them back."""
        carried["format"] = FORMAT
        data, size = carried.tobytes(), self.contents.itemsize
        bodies = [data[start : start + size] for start in range(0, len(data), size)]
        return [
            body + self._checksum(body, episode_id, step)
            for body, episode_id, step in zip(bodies, episode_ids, steps, strict=True)
        ]

    def read(
        self, states: Sequence[bytes], episode_ids: Sequence[str], steps: Sequence[int]
    ) -> tuple[Carried, list[int]]:
        """Zeros for a state that is empty or damaged, and the positions of the damaged."""
        size = self.contents.itemsize
        damaged = []
        bodies = [bytes(size)] * len(states)
        for at, state in enumerate(states):
            if state:
                body = state[:-_CHECKSUM_BYTES]
                is_sound = state[-_CHECKSUM_BYTES:] == self._checksum(body, episode_ids[at], steps[at])
                if is_sound and state[0] == FORMAT and len(body) >= size - self.contents["action"].itemsize:
                    bodies[at] = body if len(body) == size else self._resized(body)
                else:
                    damaged.append(at)
        return np.frombuffer(b"".join(bodies), self.contents), damaged

    def _resized(self, body: bytes) -> bytes:
        """Of one that was given out while `candidates.show` was another. Its action is forgotten."""
        network = body[len(body) - self.contents["network"].itemsize :]
        return body[:_HEAD_BYTES] + bytes(self.contents["action"].itemsize) + network

    def _checksum(self, body: bytes, episode_id: str, step: int) -> bytes:
        return zlib.crc32(body, zlib.crc32(f"{step} {episode_id}".encode(), self._seed)).to_bytes(
            _CHECKSUM_BYTES
        )
