"""One diffusion policy, through real sockets."""

import base64
import gc
import io
import json
import socket
import struct
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from PIL import Image, ImageOps

from liveloop import LiveloopError
from liveloop_core.errors import ConfigError
from liveloop_core.log.ids import InferenceId
from liveloop_policies.diffusion import finishing
from liveloop_policies.diffusion.media import decode_upload
from liveloop_policies.weights import Weights
from liveloop_proto.v1 import inference_pb2 as pb
from liveloop_server.media import videos
from liveloop_server.media.making import Making, Order, Stage
from liveloop_server.media.requests import EditRequest, VideoRequest
from tests.api.helpers import logged_records
from tests.diffusion.pipelines import IMAGE, PROMPT, as_file, pixels, played, stock, table
from tests.diffusion.sharing import busy, passes_of, queued
from tests.redis_server import RedisServer
from tests.serving import HELLO, POLICY, ok, refusal
from tests.waiting import wait_for

UPLOAD = base64.b64encode(as_file()).decode()


def draw(server, **fields):
    return server.http.post("/v1/images/generations", json={"model": POLICY, "prompt": PROMPT} | fields)


def film(server, **fields):
    body = {"model": POLICY, "prompt": PROMPT, "input_reference": UPLOAD} | fields
    return server.http.post("/v1/videos", json=body)


@contextmanager
def slowed(monkeypatch):
    """Requests of 100 steps or more cannot end while the block runs, though they go on taking turns."""
    released, count = threading.Event(), Making._count_step

    def count_slowly(work):
        count(work)
        if work.order.stages[-1].plan.steps >= 100 and work.progress > 0.02:
            released.wait(0.1)

    monkeypatch.setattr(Making, "_count_step", count_slowly)
    try:
        yield
    finally:
        released.set()


def test_the_openai_client_gets_pictures_whose_steps_are_logged(serve):
    server = serve()
    reply = server.openai.images.generate(
        model=POLICY, prompt=PROMPT, n=2, size="32x16", user="u", extra_body={"seed": 5, "steps": 3}
    )
    first, second = (pixels(base64.b64decode(image.b64_json)) for image in reply.data)
    assert first.shape == (16, 32, 3) and not np.array_equal(first, second)
    logged = server.inference(reply.id)
    assert (reply.policy_version, logged["prompt"], logged["user"]) == (0, PROMPT, "u")
    assert logged["sampling"].items() >= {"seed": 5, "rule": "cps", "width": 32}.items()
    assert [[step["index"] for step in choice["steps"]] for choice in logged["choices"]] == [[0, 1]] * 2
    assert ok(server.reward(id=reply.id, chosen=1))["status"] == "accepted"
    assert server.reward(id=reply.id, index=0, correction="redder").json()["reason"] == "not_correctable"
    assert server.status()["components"] == dict.fromkeys(
        ("transformer", "vae", "text_encoder", "text_encoder_2"), 0
    )
    again = ok(draw(server, size="32x16", n=2, seed=5, steps=3, response_format="url"))["data"][0]["url"]
    assert again == f"data:image/png;base64,{reply.data[0].b64_json}"


@pytest.mark.parametrize("kind", ["flux", "ddpm"])
def test_only_a_share_explores_and_the_rest_is_stock(serve, client_of, pipeline_of, kind):
    server = serve(kind, explore={"share": 0.5})
    client, expected, explored = client_of(server, "grpc"), stock(pipeline_of(kind), 4)[0], []
    for _ in range(12):
        made = client.generate_images(POLICY, PROMPT, seed=3, n=2)
        explored.append(bool(client.inference(made.id)["choices"][1]["logprobs"]))
        assert (np.abs(pixels(made.images[1]) - expected.astype(int)).max() > 1) == explored[-1]
    assert 2 < sum(explored) < 10
    unseen = client.generate_images(POLICY, PROMPT, seed=4, metadata={"capture": False})
    assert np.array_equal(pixels(unseen.images[0]), expected) and server.books()["logged"] == 24


def test_redis_holds_references_and_the_store_each_tensor_once(serve, redis, tmp_path):
    server = serve(size="64x64")
    ok(draw(server, n=4))
    server.status()
    sizes = [path.stat().st_size for path in (tmp_path / "store" / POLICY / "samples").glob("*/*")]
    ((_, entry),) = redis.xrange(f"liveloop:v1:{{{POLICY}}}:records")
    assert len(sizes) == 4 * (4 + 1) + 2  # four latents and a picture each; the text, and the positions
    assert len(entry[b"batch"]) < sum(sizes) / 5


def test_a_store_that_fails_costs_no_picture(serve, tmp_path):
    server = serve()
    (tmp_path / "store" / POLICY / "samples").write_text("in the way")
    assert server.inference(ok(draw(server))["id"])["choices"][0]["delivered"] == 3


@pytest.mark.parametrize("scheme", ["http", "grpc"])
def test_a_video_job_from_an_upload(serve, client_of, pipeline_of, scheme):
    client = client_of(serve("wan2.1", explore={"share": 0}), scheme)
    job = client.create_video(POLICY, PROMPT, input_reference=as_file(), seed=1, n=2, metadata={"task": "t"})
    done = client.video(job.id, wait=True)
    assert (done.status, done.progress, done.policy_version, done.error) == ("completed", 100, 0, None)
    brightness = played(client.video_content(job.id, index=1)).mean(-1)
    near, far = (np.abs(brightness - stock(pipeline_of("wan2.1"), seed).mean(-1)).mean() for seed in (2, 1))
    assert brightness.shape == (5, 16, 16) and near < far
    assert client.cancel_video(job.id) == done and client.inference(job.id)["task"] == "t"
    for call, status in (
        (lambda: client.video_content(job.id, index=2), 400),
        (lambda: client.video("x"), 404),
    ):
        with pytest.raises(LiveloopError) as caught:
            call()
        assert caught.value.status == status


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_openai_client_uploads_a_form(serve):
    server = serve("wan", fps=2)
    more = {"seed": 3, "guidance_scale": 2.5, "metadata": {"task": "t"}}
    job = server.openai.videos.create(
        model=POLICY,
        prompt=PROMPT,
        seconds="4",
        input_reference=("a.jpg", as_file(kind="JPEG")),
        extra_body=more,
    )
    assert server.openai.videos.poll(job.id, poll_interval_ms=20).status == "completed"
    assert len(played(server.openai.videos.download_content(job.id).read())) == 9
    logged = server.inference(job.id)
    assert (logged["task"], logged["choices"][0]["steps"][0]["guidance"]) == ("t", 2.5)


def test_a_long_job_shows_progress_blocks_nothing_and_is_cancelled(serve, client_of, monkeypatch):
    server = serve("wan")
    client, options = client_of(server), {"input_reference": as_file()}
    with slowed(monkeypatch):
        long = client.create_video(POLICY, PROMPT, steps=200, **options)
        assert (
            client.video(client.create_video(POLICY, PROMPT, **options).id, wait=True).status == "completed"
        )
        assert 0 < (seen := client.video(long.id)).progress < 100 and seen.status == "in_progress"
        assert refusal(server.http.get(f"/v1/videos/{long.id}/content"), 409)["code"] == "not_completed"
        assert client.cancel_video(long.id).status == "cancelled"
    assert client.inference(long.id)["choices"][0]["delivered"] == 0


def test_a_full_queue_is_refused_and_a_caller_who_leaves_frees_it(serve, monkeypatch):
    server, body = serve(max_running=1, max_queue=0), json.dumps({"model": POLICY, "steps": 200})
    with slowed(monkeypatch):
        with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as caller:
            head = f"POST /v1/images/generations HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n"
            caller.sendall((head + body).encode())
            wait_for(lambda: server.policy._under_way, "its start")
            assert refusal(draw(server), 429)["code"] == "overloaded"
        wait_for(lambda: server.books()["logged"], "its record")
        ok(draw(server))


def test_another_replica_answers_for_a_job(serve, client_of, monkeypatch):
    (first, owner), (_, other) = ((server := serve("wan"), client_of(server)) for _ in range(2))
    done = other.video(owner.create_video(POLICY, input_reference=as_file()).id, wait=True)
    assert other.video_content(done.id) == owner.video_content(done.id)
    with slowed(monkeypatch):
        cancelled, abandoned = (
            owner.create_video(POLICY, input_reference=as_file(), steps=200) for _ in "12"
        )
        assert other.cancel_video(cancelled.id).status == owner.video(cancelled.id).status == "cancelled"
        with monkeypatch.context() as patch:
            patch.setattr(videos, "_SILENT_SECONDS", -1)
            assert "no longer answers" in other.video(abandoned.id).error
        monkeypatch.setattr("liveloop_server.replica.DRAIN_SECONDS", 0.1)
        first.close()
    assert "shut down" in other.video(abandoned.id).error
    assert other.status(POLICY)["inferences"]["logged"] == 3


def test_videos_are_made_while_redis_is_down(start_server, pipeline_of, client_of, tmp_path):
    (folder := tmp_path / "redis").mkdir()
    with RedisServer(folder) as own:
        client = client_of(start_server(own.url, **table(pipeline_of("wan"))))
    job = client.video(client.create_video(POLICY, input_reference=as_file()).id, wait=True)
    assert len(played(client.video_content(job.id))) == 5
    assert client.reward(job.id, 1).status == "spooled"


def test_other_replicas_learn_of_a_job_that_ended_while_redis_was_down(
    start_server, pipeline_of, client_of, tmp_path
):
    (folder := tmp_path / "redis").mkdir()
    with RedisServer(folder) as own:
        owner, other = (start_server(own.url, **table(pipeline_of("wan"))) for _ in "12")
        own.kill()
        job = client_of(owner).video(ok(film(owner))["id"], wait=True)
        own.start()
        wait_for(lambda: other.http.get(f"/v1/videos/{job.id}").is_success, "the job's state")
        assert len(played(client_of(other).video_content(job.id))) == 5


def test_a_waiting_job_holds_its_upload_at_the_models_size_and_only_until_it_is_cancelled(serve, monkeypatch):
    server = serve("wan", max_running=1)
    with slowed(monkeypatch):
        long = ok(film(server, steps=200))
        job = ok(film(server, input_reference=base64.b64encode(as_file(IMAGE.resize((640, 480)))).decode()))
        image = weakref.ref(server.service.videos._running[job["id"]][0].work.order.image.images[0])
        assert image().size == (16, 16)
        assert ok(server.http.post(f"/v1/videos/{job['id']}/cancel"))["status"] == "cancelled"
        gc.collect()
        assert image() is None
        assert ok(server.http.post(f"/v1/videos/{long['id']}/cancel"))["status"] == "cancelled"


def test_a_job_that_fails_says_so(serve, client_of):
    server = serve("wan")
    server.policy.sampler.pipeline.vae.decoder.conv_out.bias.data.fill_(float("nan"))
    client = client_of(server)
    job = client.video(client.create_video(POLICY, input_reference=as_file()).id, wait=True)
    assert job.status == "failed" and "FloatingPointError" in job.error


def test_what_cannot_be_made_is_refused_before_any_work(serve, pipeline_of, monkeypatch):
    others = {"still": table(pipeline_of("flux")), "small": table(pipeline_of("ddpm"))}
    server = serve("wan", others=others, max_pixels=512 * 64, max_frames=21)
    monkeypatch.setattr(Making, "run", None)
    huge, thin = (
        base64.b64encode(as_file(Image.new("1", size))).decode() for size in ((8000, 8000), (70_000, 1))
    )
    for send, fields, param, words in [
        (film, {"size": "24x16"}, "size", "multiples of 16"),
        (film, {"size": "256x256"}, "size", "max_pixels"),
        (film, {"size": "512x16"}, "size", "no side may pass 256"),
        (film, {"size": "16"}, "size", "pattern"),
        (film, {"frames": 6}, "frames", "multiple of 4"),
        (film, {"frames": 25}, "frames", "limit is 21"),
        (film, {"seconds": "12"}, "seconds", "limit is 21"),
        (film, {"seconds": 1, "frames": 5}, None, "not both"),
        (film, {"steps": 201}, "steps", "limit is 200"),
        (film, {"n": 17}, "n", "max_choices"),
        (film, {"input_reference": None}, "input_reference", "needs"),
        (film, {"input_reference": "http://127.0.0.1:9/a.png"}, "input_reference", "nothing is fetched"),
        (film, {"input_reference": UPLOAD[:400]}, "input_reference", "not a whole"),
        (film, {"input_reference": huge}, "input_reference", "pixels"),
        (film, {"input_reference": thin}, "input_reference", "65535 a side"),
        (film, {"model": "still"}, "model", "/v1/images/generations"),
        (draw, {}, "model", "/v1/videos"),
        (draw, {"model": "still", "size": "20x16"}, "size", "multiples of 8"),
        (draw, {"model": "still", "quality": "hd"}, "quality", "not supported"),
        (draw, {"model": "still", "negative_prompt": "blue"}, "negative_prompt", "not supported"),
        (draw, {"model": "still", "input_reference": UPLOAD}, "input_reference", "takes no"),
        (draw, {"model": "small", "size": "16x16"}, "size", "only 8x8"),
        (draw, {"model": "small", "guidance_scale": 2}, "guidance_scale", "not supported"),
    ]:
        error = refusal(send(server, **fields), 400)
        assert error["param"] == param and words in error["message"], (fields, error)
    form = {"data": {"model": POLICY, "seed": "soon"}, "files": {"input_reference": as_file()}}
    assert refusal(server.http.post("/v1/videos", **form), 400)["param"] == "seed"
    refusal(server.http.post("/v1/videos", files={"input_reference": bytes(9 << 20)}), 413)
    refusal(
        server.http.post("/v1/videos", content=b"x", headers={"content-type": "multipart/form-data"}), 400
    )
    chat = server.http.post("/v1/chat/completions", json={"model": POLICY, "messages": HELLO})
    assert refusal(chat, 400)["code"] == "wrong_kind" and not server.books()["logged"]


def test_a_server_of_text_says_that_it_makes_no_pictures(start_server, client_of):
    server = start_server(grpc=True)
    for scheme in ("http", "grpc"):
        with pytest.raises(LiveloopError, match="makes no pictures"):
            client_of(server, scheme).generate_images(POLICY)


def test_uploads_read_as_people_see_them():
    for orientation in range(10):
        (turned := Image.Exif())[0x0112] = orientation
        file = as_file(IMAGE.resize((32, 16)), "JPEG", exif=turned)
        assert np.array_equal(decode_upload(file, ""), ImageOps.exif_transpose(Image.open(io.BytesIO(file))))
    for image, kind, colour in [
        (Image.new("RGBA", (4, 4)), "WEBP", (255, 255, 255)),
        (Image.new("I;16", (4, 4), 0x8000), "PNG", (128, 128, 128)),
        (Image.new("CMYK", (4, 4), (0, 0, 0, 255)), "JPEG", (0, 0, 0)),
    ]:
        assert decode_upload(as_file(image, kind), "").getpixel((0, 0)) == colour


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_damaged_exif_costs_no_upload(kind):
    orientation, resolution_as_text = (
        struct.pack("<HHII", 0x0112, 3, 1, 6),
        struct.pack("<HHI4s", 0x011A, 2, 3, b"72"),
    )
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution_as_text + bytes(4)
    for length, size in ((len(exif), (16, 32)), (12, (32, 16)), (8, (32, 16))):
        assert decode_upload(as_file(IMAGE.resize((32, 16)), kind, exif=exif[:length]), "").size == size


def test_every_field_of_a_rest_request_has_its_like():
    fields = {*VideoRequest.model_fields, *EditRequest.model_fields} - {"image", "response_format"}
    assert fields == set(pb.MediaRequest.DESCRIPTOR.fields_by_name)


def test_a_model_that_cannot_be_served_is_named(start_server, pipeline_of, folder):
    flux = pipeline_of("flux")
    for settings, words in [
        ({"kind": "diffusion", "model": str(folder)}, "model_index.json"),
        (table(flux, size="20x20"), "set size"),
        (table(flux, arguments={"colour": 1}), "cannot set 'colour'"),
        (table(flux, explore={"rule": "ddim"}), "cps or sde"),
        (table(flux, fps=8), "fps has no effect"),
    ]:
        with pytest.raises(ConfigError, match=words):
            start_server(**settings)


@pytest.mark.parametrize("kind", ["flux", "ddpm"])
def test_a_picture_that_will_teach_as_it_is_is_the_stock_pipelines(serve, pipeline_of, tmp_path, redis, kind):
    server = serve(kind, train={"algorithm": "nft"})
    reply = ok(draw(server, seed=4))
    file = base64.b64decode(reply["data"][0]["b64_json"])
    assert np.array_equal(pixels(file), stock(pipeline_of(kind), 4)[0])
    assert not server.inference(reply["id"])["sampling"].keys() & {"rule", "noise"}
    ((output,),) = (record.outputs for record in logged_records(redis))
    assert output.diffusion.finished.levels and not (output.logprobs or output.diffusion.steps)
    assert output.delivered == 1 and not output.deterministic
    stored = [path.read_bytes() for path in (tmp_path / "store" / POLICY / "samples").glob("*/*")]
    assert [own for own in stored if own.startswith(b"\x89PNG")] == [file]


def test_a_run_that_cannot_be_noised_again_costs_no_picture(serve, redis, monkeypatch, caplog):
    server = serve(train={"algorithm": "nft"})
    monkeypatch.setattr(finishing, "_match", lambda *_: None)
    assert ok(draw(server))["data"] and "cannot learn from" in caplog.text
    ((output,),) = (record.outputs for record in logged_records(redis))
    assert output.deterministic and not output.diffusion.HasField("finished")


def test_choices_share_a_batch_and_by_default_so_do_eight_callers(serve):
    server = serve("ddpm", algorithm="nft", steps=2)
    sampler = server.policy.sampler
    with passes_of(sampler) as passes:
        choices = ok(draw(server, n=8, seed=0))["data"]
        with ThreadPoolExecutor(8) as callers, busy(sampler):
            replies = [callers.submit(draw, server, seed=seed) for seed in range(8)]
            wait_for(lambda: queued(sampler) == 8, "their places in the queue")
    assert passes == [8] * 4
    for choice, reply in zip(choices, replies, strict=True):
        first, second = (
            pixels(base64.b64decode(own["b64_json"])) for own in (choice, *ok(reply.result())["data"])
        )
        assert np.abs(first - second.astype(int)).max() <= 1


@pytest.mark.parametrize("algorithm", ["nft", "flow_grpo"])
def test_extra_samples_share_a_batch_and_differ_from_each_other_and_from_the_next_seeds(rig, algorithm):
    rig = rig("ddpm", algorithm=algorithm, steps=2)
    stage = Stage("p", rig.sampler, Weights(), rig.run().plan, explores=True)
    order = Order(InferenceId("p", 3), 0, [stage], PROMPT, 0, None, None)
    with passes_of(rig.sampler) as passes:
        works = [Making(own, rig.files, rig.files) for own in (order, replace(order, is_extra=True))]
        made = [pixels(file).astype(int) for work in works for file in work.run()]
    assert passes == [3] * 4
    assert all(np.abs(first - second).max() > 1 for first, second in combinations(made, 2))
