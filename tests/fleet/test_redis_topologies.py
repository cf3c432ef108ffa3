"""Real Sentinels and Clusters, each with TLS and an ACL user: the whole loop, fail-overs and durability."""

from contextlib import suppress

import pytest
from redis import RedisError

from liveloop_core.log.ledger import Ledger
from liveloop_core.log.links import links_of
from liveloop_core.log.queries import LogQueries
from liveloop_core.log.writer import Log, Verdict
from liveloop_core.privacy.retirement import retire
from liveloop_core.redis.connection import connect, server_time_ms, unsafe_settings
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change, apply
from liveloop_server.outbox import Outbox
from liveloop_server.spool import Spool
from tests.conversations.helpers import BLOCKS, SHARERS, turns
from tests.core import helpers as core
from tests.core.helpers import record, reward
from tests.fleet.looping import play, running_loop, wait_until_served
from tests.privacy.helpers import Admin, files_with
from tests.redis_fleets import (
    ADMIN_PASSWORD,
    PROGRAMS,
    SERVICE,
    USER,
    ClusterFleet,
    SentinelFleet,
    Standalone,
    slot_of,
)
from tests.serving import POLICY
from tests.trainer.joining import PAST_RETENTION, Join
from tests.waiting import wait_for

OTHER = "other"  # in a Cluster, on another primary than POLICY
PATIENT = {"down_after_ms": 60_000, "tls": True}  # never fails over by itself


def programs(quick=None):
    """Each kind of Redis, of which all but one need --long."""
    return [pytest.param(name, marks=() if name == quick else pytest.mark.long) for name in PROGRAMS]


def eventually(action, what):
    def succeeds():
        with suppress(RedisError):
            return [action()]

    return wait_for(succeeds, what)[0]


def calls(node, command):
    return node.admin.info("commandstats").get(f"cmdstat_{command}", {}).get("calls", 0)


@pytest.mark.parametrize("program", programs())
def test_the_loop_runs_on_one_server(program, store, tmp_path):
    with (
        Standalone(tmp_path, program, tls=True) as fleet,
        running_loop(fleet.url(), store, tmp_path) as (client, _),
    ):
        assert play(client) == {"accepted"}
        wait_until_served(client, 1)


@pytest.mark.parametrize("program", programs("valkey"))
@pytest.mark.parametrize("topology", [pytest.param(SentinelFleet, marks=pytest.mark.long), ClusterFleet])
def test_the_loop_goes_on_through_a_fail_over(topology, program, store, tmp_path):
    with (
        topology(tmp_path, program=program, tls=True) as fleet,
        running_loop(fleet.url(wait_replicas=1), store, tmp_path, [OTHER]) as (client, _),
    ):
        for policy in (POLICY, OTHER):
            assert play(client, policy) <= {"accepted", "spooled"}
            wait_until_served(client, 1, policy)
        play(client)
        dead = fleet.fail_over(POLICY)
        play(client)
        dead.start()
        play(client, OTHER)
        wait_until_served(client, 3)
        wait_until_served(client, 2, OTHER)
        assert wait_for(lambda: fleet.primary(POLICY), "a primary") is not dead


@pytest.mark.parametrize("program", programs("redis-7.0"))
def test_a_reward_is_accepted_only_once_a_replica_has_it(program, tmp_path):
    with (
        SentinelFleet(tmp_path, replicas=1, sentinels=1, program=program, **PATIENT) as fleet,
        connect(fleet.url(wait_replicas=1)) as client,
    ):
        primary, replica = fleet.nodes
        with connect(fleet.url()) as hasty:
            assert any("add wait_replicas=1" in risk for risk in unsafe_settings(hasty))
        made, keys = record(), Keys(POLICY)
        items = [(POLICY, made), (POLICY, reward(made, 1)), (POLICY, reward(record(), 1, past_window=True))]
        replica.freeze()
        outbox = Outbox(client, Spool(tmp_path / "spool"))
        assert outbox.send(items).result() == [Verdict.SPOOLED] * 3
        primary.admin.client_kill_filter(_type="normal")
        with pytest.raises(RedisError, match="0 replicas took the write"):
            Log(client).append(items[:1])  # a repeat, which writes nothing, on a new connection
        assert Log(client, replicated=False).append(items[:1]) == [Verdict.ACCEPTED]
        assert Ledger(client, POLICY).books().counts["rewards:too_late"] == 1, "not once for each replay"

        replica.thaw()
        wait_for(lambda: not outbox.trouble(), "the replay")
        assert outbox.send([(POLICY, reward(made, 2))]).result() == [Verdict.ACCEPTED]
        outbox.close()
        assert (replica.admin.xlen(keys.records), replica.admin.xlen(keys.rewards)) == (1, 2)

        # A planned fail-over breaks no connection at first, and is followed all the same.
        eventually(
            lambda: fleet.sentinels[0].admin.execute_command("SENTINEL", "FAILOVER", SERVICE), "consent"
        )
        wait_for(lambda: eventually(client.info, "an answer")["tcp_port"] == replica.port, "the new primary")
        fleet.sentinels[0].kill()
        client.primaries.doubt()
        assert client.xlen(keys.rewards) == 2, "the last answer stands while no Sentinel gives one"


@pytest.fixture(scope="module", params=programs("redis-7.0"))
def cluster(request, tmp_path_factory):
    with ClusterFleet(tmp_path_factory.mktemp("cluster"), 0, program=request.param, **PATIENT) as fleet:
        assert fleet.primary(POLICY) is not fleet.primary(OTHER)
        yield fleet


def test_commands_go_to_the_primary_of_their_instance(cluster):
    one, other = Keys(POLICY), Keys(OTHER)
    with connect(cluster.url()) as client, client.pubsub(ignore_subscribe_messages=True) as announcements:
        for transaction in (True, False):
            pipeline = client.pipeline(transaction).set(one.lease, 1).set(other.lease, 2)
            assert pipeline.get(other.lease).get(one.lease).execute() == [True, True, b"2", b"1"]
        assert list(client.scan_iter(match=other.lease + "*")) == [other.lease.encode()]
        announcements.subscribe(one.release, other.release)
        wait_for(
            lambda: client.publish(one.release, "sync") and announcements.get_message(), "the subscription"
        )
        apply(client, other, [Change(commands=[("PUBLISH", other.release, 7)])])
        wait_for(lambda: (announcements.get_message() or {}).get("data") == b"7", "the other primary's word")

        for instance in (POLICY, OTHER):
            before = calls(cluster.primary(instance), "time")
            server_time_ms(client, Keys(instance))
            client.exists(Keys(instance).lease)
            server_time_ms(client)
            assert calls(cluster.primary(instance), "time") == before + 2


def test_every_primary_s_settings_are_checked(cluster):
    with connect(cluster.url()) as client:
        risks = unsafe_settings(client)
    assert [risk.split(" has ")[0] for risk in sorted(risks)] == sorted(
        f"Redis at 127.0.0.1:{node.port}" for node in cluster.nodes
    )
    first, _, rest = cluster.url().replace("+cluster", "").partition(",")
    with connect(f"{first}?{rest.partition('?')[2]}") as client:
        assert "give a redis+cluster:// URL" in unsafe_settings(client)[0]


def test_a_command_whose_answer_is_lost_is_not_repeated(cluster):
    node, key = cluster.primary("frozen"), Keys("frozen").records
    with connect(cluster.url(socket_timeout=0.5)) as client:
        eventually(lambda: client.xlen(key), "a connection")
        node.freeze()
        with pytest.raises(RedisError, match="Timeout"):
            client.xadd(key, {"a": 1})
        node.thaw()
        assert wait_for(lambda: node.admin.xlen(key), "the write") == 1 == calls(node, "xadd")


def test_while_a_slot_moves_nothing_is_half_written_and_then_it_is_followed(cluster):
    keys, slot, source = Keys("moved"), slot_of("moved"), cluster.primary("moved")
    target = next(node for node in cluster.nodes if node is not source)
    change = Change(commands=[("INCR", keys.counts), ("INCR", keys.marks)])

    def migrate(*names):
        assert source.ask(
            "MIGRATE", "127.0.0.1", target.port, "", 0, 30_000, "AUTH", ADMIN_PASSWORD, "KEYS", *names
        )

    with connect(cluster.url()) as client:
        lease = Lease(client, "moved")
        client.set(keys.lease, lease.token)
        lease.apply(change)
        assert target.ask("CLUSTER", "SETSLOT", slot, "IMPORTING", source.ask("CLUSTER", "MYID"))
        assert source.ask("CLUSTER", "SETSLOT", slot, "MIGRATING", target.ask("CLUSTER", "MYID"))
        migrate(keys.marks)
        with pytest.raises(RedisError):
            lease.apply(change)
        with pytest.raises(RedisError):
            client.pipeline(transaction=False).get(keys.marks).execute(raise_on_error=False)
        migrate(keys.counts, keys.lease)
        for node in dict.fromkeys((target, *cluster.nodes)):
            assert node.ask("CLUSTER", "SETSLOT", slot, "NODE", target.ask("CLUSTER", "MYID"))
        assert eventually(lambda: client.mget(keys.counts, keys.marks), "the new primary") == [b"1", b"1"]


@pytest.mark.long
@pytest.mark.parametrize("topology", [SentinelFleet, ClusterFleet])
def test_a_deletion_and_a_retirement_reach_the_policys_own_primary(topology, store, tmp_path):
    with topology(tmp_path / "fleet", **PATIENT) as fleet, connect(fleet.url()) as client:
        for node in fleet.nodes:
            node.admin.config_set("rdbcompression", "no")  # or a search could miss a text
            node.admin.execute_command("ACL", "SETUSER", USER, "+bgrewriteaof")
        admin = Admin(join := Join(client), store)
        join.run(record(user="ada@example.com"), record(user="bob@example.com"))
        client.get(Keys(OTHER).lease)  # so that a command without a key would go elsewhere
        folder = fleet.primary(admin.name).folder
        assert admin.delete("ada@example.com")["deleted"] == 1
        assert files_with(folder, "bob@") and not files_with(folder, "ada@")
        join.lease.give_up()
        retire(client, admin.registry, join.config)
        assert not files_with(folder, "bob@") and not fleet.primary(admin.name).admin.dbsize()


@pytest.mark.long
@pytest.mark.parametrize("topology", [SentinelFleet, ClusterFleet])
def test_a_conversation_stays_whole_through_a_fail_over_and_its_blocks_go_with_it(topology, store, tmp_path):
    adas = turns(6, tokens=300, user="ada")
    bobs = turns(3, 1, tokens=300, user="bob")
    with topology(tmp_path / "fleet", tls=True) as fleet, connect(fleet.url(wait_replicas=1)) as client:

        def send(records):
            eventually(lambda: Log(client).append([(core.POLICY, own) for own in records]), "a write")

        def in_log():
            pages = LogQueries(client, core.POLICY).record_pages(0, float("inf"))
            return [own for page in pages for own in page]

        send([*bobs, *adas[:3]])
        fleet.fail_over(core.POLICY).start()
        wait_for(lambda: fleet.replicas(core.POLICY), "a replica of the new primary")
        # The fourth turn is lost, as one that no replica had, and the third comes again, as from a spool.
        send([adas[2], *adas[4:]])
        assert in_log() == [*bobs, *adas[:3], *adas[4:]]
        assert links_of(client, core.KEYS, adas).keys() == {adas[at].id for at in (1, 2, 5)}

        join = Join(client)
        join.run()
        assert Admin(join, store).delete("ada")["deleted"] == 5
        assert in_log() == bobs
        join.run(after=3700)
        client.delete(*(core.KEYS.inference(own.id) for own in bobs))  # as they expire
        for _ in range(2):  # to trim them, and then to let go of their blocks
            join.joiner()._trim(bobs[-1].created_ms + 2000 * PAST_RETENTION)
        assert not in_log() and not client.exists(BLOCKS, SHARERS)
