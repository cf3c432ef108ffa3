"""When two versions that cannot be held at once change places."""

from dataclasses import dataclass

ANSWERS_PER_TURN = 32
_TURN_PER_SWAP = 4  # a turn lasts so many times as long as the swap before it, which pauses serving


@dataclass
class Turn:
    asked_ms: int
    began_ms: int | None = None  # once every replica serves its version
    logged: int = 0  # by then

    def is_over(self, is_served: bool, logged: int, now_ms: int) -> bool:
        if self.began_ms is None:
            if is_served:
                self.began_ms = now_ms
                self.logged = logged
            return False
        has_paid = now_ms - self.began_ms >= _TURN_PER_SWAP * (self.began_ms - self.asked_ms)
        return has_paid and logged - self.logged >= ANSWERS_PER_TURN
