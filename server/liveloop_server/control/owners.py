"""Whom a step's state is for."""


def owners(episode_ids: list[str], users: list[str]) -> list[str]:
    """A state is tied to its user too. A step that left the user out would change arms in a canary, and
    would escape that user's deletion."""
    if not any(users):
        return episode_ids
    return [f"{name}\0{user}" if user else name for name, user in zip(episode_ids, users, strict=True)]
