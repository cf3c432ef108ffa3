"""`serve` and `train`."""

import gc
import logging
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager

from liveloop_cli import sharing, startup
from liveloop_cli.launch import describe_launch
from liveloop_core.config import Config
from liveloop_core.gates.evaluation_sets import require_evaluation_sets
from liveloop_core.graders.functions import require_functions
from liveloop_core.redis.connection import (
    Redis,
    connect,
    require_reachable,
    unsafe_settings,
    without_password,
)
from liveloop_core.redis.errors import RedisError
from liveloop_core.tracing.switch import exporting_traces
from liveloop_core.versions.store import Store
from liveloop_core.versions.webhooks import require_webhooks
from liveloop_server.access import Access
from liveloop_server.tls import Tls
from liveloop_trainer.distributed.launch import is_follower
from liveloop_trainer.graders.judges import require_keys
from liveloop_trainer.trackers.feed import reporting
from liveloop_trainer.trackers.packages import chosen_trackers

logger = logging.getLogger(__name__)

_USUAL_GC_THRESHOLD = gc.get_threshold()[0]
_LOADING_GC_THRESHOLD = 50_000


def serve(arguments: Namespace) -> None:
    stop, config = startup.Stop(), startup.read_config(arguments)
    access, tls = _guards(arguments, arguments.host)
    require_webhooks(config)
    require_evaluation_sets(config)
    startup.require_stored_fit(config, startup.store_location(arguments))
    with startup.claim_ports(arguments) as (listener, grpc_claim), exporting_traces():
        client, store = _connect(arguments), Store(startup.store_location(arguments))
        logger.info("loading %s", ", ".join(config.policies))  # or the first minute may be silent
        _loading()
        sharing.require_room_for_both(config)

        from liveloop_server import replica
        from liveloop_server.hangs import ending_if_hung
        from liveloop_server.service import Service

        spool = startup.state_folder(arguments) / "spool.sqlite"
        service = Service(config, client, store, spool)
        with ending_if_hung(service), closing(service):
            launch = describe_launch(arguments, config, listener.getsockname()[1])
            for policy in service.policies.values():
                policy.launch = launch
            _loaded(stop)
            startup.listen(listener)
            url = startup.server_url(arguments.host, listener.getsockname()[1], tls is not None)
            logger.info("listening on %s/v1 with the models %s", url, ", ".join(config.policies))
            logger.info("the dashboard is at %s", url)
            replica.serve(service, access, listener, stop, grpc_claim, tls)


def train(arguments: Namespace) -> None:
    stop = startup.Stop()
    config = startup.read_config(arguments)
    tracker_names = chosen_trackers(config.report_to, arguments.report_to)
    require_keys(config)
    require_functions(config)
    startup.require_losses(config)
    startup.require_stored_fit(config, startup.store_location(arguments))
    # Of several ranks only the first uses Redis, and a client connects only once it is used.
    client = connect(startup.redis_url(arguments)) if is_follower() else _connect(arguments)
    store = Store(startup.store_location(arguments))
    with (
        _trainer_metrics(arguments, config, client),
        exporting_traces(),
        reporting(tracker_names, client, arguments.dir.absolute()) as trackers,
    ):
        _loading()

        from liveloop_trainer.daemon import run_trainer

        sharing.take_turn(config)
        run_trainer(config, client, store, stop, on_loaded=lambda: _loaded(stop), trackers=trackers)


def _loading() -> None:
    """The libraries make many objects and little garbage, and looking for it took a sixth of their import."""
    gc.set_threshold(_LOADING_GC_THRESHOLD)


def _loaded(stop: startup.Stop) -> None:
    # Or each full collection would walk the libraries and the models, and stall every request meanwhile.
    gc.collect()
    gc.freeze()
    gc.set_threshold(_USUAL_GC_THRESHOLD)
    stop.defer()


def _guards(arguments: Namespace, host: str) -> tuple[Access, Tls | None]:
    access, tls = Access.from_environment(), Tls.checked(arguments.tls_cert, arguments.tls_key)
    access.require_safe(host)
    for risk in access.risks(host, tls is not None):
        logger.warning("%s", risk)
    return access, tls


@contextmanager
def _trainer_metrics(arguments: Namespace, config: Config, client: Redis) -> Iterator[None]:
    if arguments.metrics_port is None or is_follower():  # ranks share their flags
        yield
        return
    access, tls = _guards(arguments, host := arguments.metrics_host)
    with startup.claim_port(host, arguments.metrics_port, "--metrics-port") as listener:
        from liveloop_server.monitoring.endpoint import serving_metrics
        from liveloop_trainer.reporting.metrics import trainer_registry

        startup.listen(listener)
        url = startup.server_url(host, listener.getsockname()[1], tls is not None)
        logger.info("metrics are at %s/metrics", url)
        with serving_metrics(trainer_registry(client, config.policies), access, listener, tls):
            yield


def _connect(arguments: Namespace) -> Redis:
    url = startup.redis_url(arguments)
    client = connect(url)
    try:
        require_reachable(client)
        for risk in unsafe_settings(client):
            logger.warning("%s", risk)
    except RedisError as error:
        logger.warning(
            "Redis at %s does not answer, and will be tried again: %s", without_password(url), error
        )
    return client
