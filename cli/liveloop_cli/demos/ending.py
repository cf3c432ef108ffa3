"""Which version a demo reports: the one that users would get once it ends."""

from liveloop import Client


def last_served(client: Client, policy: str) -> int:
    """Training is paused first, or a batch that is left over could replace it while it is scored."""
    client.pause(policy)
    version = int(client.status(policy)["released_version"])
    print(f"\nThe users have left, and version {version} is being served.\n", flush=True)
    return version
