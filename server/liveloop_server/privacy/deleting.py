"""The admin API's deletion of a user or an episode, with its entry in the audit log."""

import sqlite3
from functools import partial

from liveloop_core.errors import Unavailable
from liveloop_core.imports.staging import erase_staged
from liveloop_core.privacy.deletion import Deletion
from liveloop_core.privacy.scrubbing import rewrite_files
from liveloop_core.privacy.subjects import EPISODE, USER, Subject
from liveloop_core.versions.decisions import Decision
from liveloop_server.admin import Json
from liveloop_server.privacy.lineage import learners
from liveloop_server.service import Service
from liveloop_server.stored_policy import StoredPolicy

_VERSIONS_AUDITED = 100


def delete(service: Service, policy: StoredPolicy, user: str | None, episode_id: str | None) -> Json:
    """Exactly one of the two is given."""
    subject = Subject(USER, user) if user is not None else Subject(EPISODE, episode_id or "")
    service.outbox.send([]).result()  # so that a caller's own requests are found
    stages = [stage.registry for stage in policy.stages.values()]
    deletion = Deletion(policy.client, policy.registry, policy.config, stages, subject)
    try:
        deletion.run(partial(service.outbox.edit_spool, policy.name))
        erase_staged(policy.registry.store, policy.name, subject)
        versions = learners(policy, subject, deletion.trained)
    except OSError as error:
        raise Unavailable(f"the store fails, so send the deletion again: {error}") from None
    except sqlite3.Error as error:
        raise Unavailable(f"the spool fails, so send the deletion again: {error}") from None
    whose = "a user" if subject.kind == USER else "an episode"
    evidence = {"deleted": deletion.count, "versions": versions[:_VERSIONS_AUDITED]}
    decision = Decision("deleted", "admin", None, f"the records of {whose} were deleted", evidence)
    decision.write(policy.client, policy.name, policy.registry.release().version)
    for name in (policy.name, *policy.stages):  # in a Cluster, each may have a primary of its own
        rewrite_files(policy.client, name)
    return {"policy": policy.name, "deleted": deletion.count, "versions": versions}
