"""Redis URLs, passwords, TLS and the report of unsafe settings."""

import pytest
import trustme
from redis import RedisError

from liveloop_core.errors import ConfigError
from liveloop_core.redis.connection import connect, unsafe_settings, without_password
from liveloop_core.redis.url import parse_redis_url
from tests.ports import reserved_port
from tests.redis_fleets import USER, Standalone


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    with Standalone(tmp_path_factory.mktemp("guarded"), tls=True) as fleet:
        yield fleet


def test_a_url_names_the_sentinels_the_primary_and_both_logins():
    url = parse_redis_url("redis+sentinel://me:a%2Cb@one,[::1]:5/main/2?sentinel_password=c&wait_replicas=2")
    assert (url.seeds, url.service, url.wait_replicas) == ([("one", 26379), ("::1", 5)], "main", 2)
    assert [url.options[name] for name in ("username", "password", "db")] == ["me", "a,b", 2]
    assert url.sentinel_login == {"username": None, "password": "c"}
    assert parse_redis_url("redis+cluster://[::1]:5,[::2]").seeds == [("::1", 5), ("::2", 6379)]
    assert parse_redis_url("unix:///run/redis.sock?db=1").options["path"] == "/run/redis.sock"


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("me:s3cret@127.0.0.1", "must begin with redis://"),
        ("redis://:s3cret/s3cret@127.0.0.1", "percent-encoded"),
        ("redis://me:s3cret?s3cret@127.0.0.1", "malformed"),
        ("redis://127.0.0.1:port?password=s3cret@s3cret", "malformed"),
        ("redis://:s3cret@127.0.0.1:1,127.0.0.1:2", r"several hosts need redis\+sentinel"),
        ("redis+sentinel://:s3cret@127.0.0.1", "the primary's name"),
        ("redis+cluster://:s3cret@127.0.0.1/1", "in a Cluster 0"),
        ("redis+cluster://:s3cret@127.0.0.1,", "a host is missing"),
        ("redis://127.0.0.1?wait_replicas=-1", "wait_replicas must be"),
        ("redis://127.0.0.1?sentinel_password=s3cret", "cannot have the option sentinel_password"),
        ("redis://127.0.0.1?ssl_ca_certs=ca.pem", "needs rediss://"),
        ("rediss://:s3cret@127.0.0.1?ssl_ca_certs=/no/ca.pem", "cannot load the certificate /no/ca.pem"),
        ("rediss+cluster://127.0.0.1?ssl_certfile=/no/own.pem", "cannot load the certificate /no/own.pem"),
    ],
)
def test_a_mistake_in_a_url_is_named_and_its_password_is_not(url, cause):
    with pytest.raises(ConfigError, match=cause) as raised:
        connect(url)
    assert "s3cret" not in f"{raised.value} {without_password(url)} {raised.value.__context__}"


@pytest.mark.parametrize("scheme", ["redis", "redis+sentinel", "redis+cluster"])
def test_a_client_can_be_made_while_redis_is_down_and_every_use_is_a_redis_error(scheme):
    port, name = reserved_port(), "main" if "sentinel" in scheme else ""
    with connect(f"{scheme}://:s3cret@127.0.0.1:{port}/{name}") as client:
        for use in (client.ping, client.pipeline().ping().execute, lambda: client.pubsub().subscribe("a")):
            with pytest.raises(RedisError, match=str(port)) as raised:
                use()
            assert "s3cret" not in str(raised.value)


def test_tls_checks_both_sides_and_a_wrong_password_is_refused(guarded, tmp_path):
    trustme.CA().cert_pem.write_to_path(stranger := tmp_path / "stranger.pem")
    refused = {
        guarded.url(ssl_ca_certs=stranger): "certificate verify failed",
        guarded.url().replace("@127.0.0.1", "@localhost"): "Hostname mismatch",
        guarded.url(ssl_certfile=""): None,  # the server hangs up, in one of several ways
        guarded.url().replace(f"{USER}:", f"{USER}:wrong"): "invalid username-password",
    }
    for url, cause in refused.items():
        with connect(url) as client, pytest.raises(RedisError, match=cause) as raised:
            client.ping()
        assert "s3cret" not in str(raised.value)
    with connect(guarded.url()) as client:
        assert client.ping()


def test_each_unsafe_setting_is_reported(guarded):
    admin, safe = guarded.nodes[0].admin, {"appendfsync": "always", "maxmemory-policy": "noeviction"}
    safe |= {"maxmemory": "1gb", "appendonly": "yes"}
    unsafe = {"appendfsync": "everysec", "maxmemory-policy": "allkeys-lru", "appendonly": "no"}
    admin.config_set("appendfsync", "always")
    with connect(guarded.url()) as client, connect(guarded.url(wait_replicas=1)) as waiting:
        assert unsafe_settings(client) == []
        assert ["has 0 replicas and wait_replicas is 1" in risk for risk in unsafe_settings(waiting)] == [
            True
        ]
        for name, value in ({"maxmemory": 0} | unsafe).items():
            admin.config_set(name, value)
            assert [name in risk for risk in unsafe_settings(client)] == [True]
            admin.config_set(name, safe[name])

        admin.config_set("appendfsync", "no")
        admin.execute_command("ACL", "SETUSER", USER, "-config")
        assert unsafe_settings(client) == []
        admin.execute_command("ACL", "SETUSER", USER, "-info")
        assert "not checked" in unsafe_settings(client)[0]


def test_a_version_below_seven_is_reported(redis, monkeypatch):
    info = redis.info()
    monkeypatch.setattr(redis, "info", lambda: info | {"redis_version": "6.2.14"})
    assert "version 6.2.14" in unsafe_settings(redis)[0]
