"""`POST /v1/images/edits` and its twins, against what diffusers alone makes of the same pictures."""

import asyncio
import base64
from types import SimpleNamespace

import diffusers
import numpy as np
import openai
import pytest
from PIL import ExifTags, Image

from liveloop import AsyncClient, LiveloopError
from liveloop_policies.diffusion.abilities import Wish
from liveloop_policies.diffusion.media import decode_transparency, decode_upload
from liveloop_policies.diffusion.uploads import fitted, is_too_long, size_like
from liveloop_server.access import Access
from liveloop_server.media.policy import MediaPolicy
from tests.diffusion.pipelines import IMAGE, PROMPT, as_file, pixels, stock, table
from tests.serving import POLICY, ok, refusal

EDITS = "/v1/images/edits"
WIDE = IMAGE.resize((128, 64))
TALL = IMAGE.resize((64, 96))


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def with_hole(image):
    """Its left half is transparent."""
    holed = image.convert("RGBA")
    holed.paste((0, 0, 0, 0), (0, 0, image.width // 2, image.height))
    return holed


@pytest.fixture
def edit():
    """With OpenAI's own client. Gives the pixels."""

    def edit(server, model=POLICY, **fields):
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="key", max_retries=0) as client:
            reply = client.images.edit(model=model, prompt=PROMPT, extra_body={"seed": 3}, **fields)
        return pixels(base64.b64decode(reply.data[0].b64_json))

    return edit


def refused(edit, *arguments, **fields):
    with pytest.raises(openai.BadRequestError) as caught:
        edit(*arguments, **fields)
    return caught.value.param, caught.value.body["message"]


def test_a_picture_to_start_from_gives_the_edit_its_shape(start_server, pipeline_of, edit, client_of):
    folder = pipeline_of("flux-img2img")
    others = {"plain": table(pipeline_of("flux"))}
    server = start_server(grpc=True, others=others, **table(folder, "nft", size="32x32"))
    small = IMAGE.resize((32, 16))
    expected = stock(folder, 3, image=small, width=32, height=16)[0]
    file = as_file(small)
    assert np.array_equal(edit(server, image=file, stream=False, partial_images=0), expected)
    assert np.array_equal(edit(server, image=[file]), expected)
    assert np.array_equal(edit(server, images=[{"image_url": data_url(file)}]), expected)
    assert edit(server, image=file, size="16x32").shape == (32, 16, 3)

    # A phone stores a portrait on its side.
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    assert edit(server, image=as_file(IMAGE.resize((256, 64)), "JPEG", exif=exif)).shape == (64, 16, 3)

    async def with_async_client():
        async with AsyncClient(server.url) as client:
            return await client.edit_images(POLICY, [file], PROMPT, seed=3, user="ada")

    by_grpc = client_of(server, "grpc").edit_images(POLICY, file, PROMPT, seed=3)
    for made in (by_grpc, asyncio.run(with_async_client())):
        assert np.array_equal(pixels(made.images[0]), expected)
    assert ok(server.reward(id=made.id, value=1))["status"] == "accepted"
    logged = server.inference(made.id)
    assert logged["user"] == "ada" and logged["choices"][0]["noise_levels"]

    for fields, param, cause in [
        ({"image": file, "mask": as_file(with_hole(small))}, "mask", "does not inpaint"),
        ({"image": [file, file]}, "image", f"has 2 pictures, and {POLICY} takes 1"),
        ({"image": [file] * 17}, "image", "16"),
        ({"image": file, "images": [{"image_url": data_url(file)}]}, "image", "or else in images"),
        ({"images": []}, "image", "needs its pictures"),
        ({"images": [{"file_id": "file-1"}]}, "images.0", "nothing is fetched"),
        ({"images": [{"image_url": f"{server.url}/healthz"}]}, "images.0", "nothing is fetched"),
        ({"image": file[:40]}, "image", "not a whole PNG, JPEG or WebP file"),
        ({"image": file, "size": "17x16"}, "size", "multiples of"),
        ({"image": file, "markup": file}, "markup", "not supported"),
        ({"image": file, "input_fidelity": "high"}, "input_fidelity", "not supported"),
        ({"image": file, "model": "plain"}, "image", "plain takes no image"),
    ]:
        found = refused(edit, server, **fields)
        assert found[0] == param and cause in found[1]
    form = {"data": {"model": "plain"}, "files": {"image[]": file}}
    assert refusal(server.http.post("/v1/images/generations", **form), 400)["param"] == "image"
    with pytest.raises(LiveloopError, match="image must be a file's bytes"):
        client_of(server).edit_images(POLICY, "photo.png")

    large = {"data": {"model": POLICY}, "files": {"image": file + bytes(9 << 20)}}
    assert ok(server.http.post(EDITS, **large))["data"]
    refusal(server.http.post(EDITS, files={"image": bytes(32 << 20)}), 413)
    described = ok(server.http.get("/openapi.json"))["paths"][EDITS]["post"]["requestBody"]["content"]
    assert {"image", "images", "mask"} <= described["multipart/form-data"]["schema"]["properties"].keys()


def test_references_are_optional_and_keep_their_shapes(serve, pipeline_of, edit, client_of):
    folder = pipeline_of("klein")
    server = serve("klein", algorithm="nft", max_images=2)
    client = client_of(server)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    both = edit(server, image=[as_file(WIDE), as_file(TALL)], size="16x16")
    assert np.array_equal(both, stock(folder, 3, pipeline, image=[WIDE, TALL])[0])
    referring = client.generate_images(POLICY, PROMPT, seed=3, input_reference=as_file(WIDE))
    assert np.array_equal(pixels(referring.images[0]), stock(folder, 3, pipeline, image=WIDE)[0])
    free = client.generate_images(POLICY, PROMPT, seed=3)
    assert np.array_equal(pixels(free.images[0]), stock(folder, 3, pipeline)[0])
    assert edit(server, image=as_file(IMAGE.resize((32, 8)))).shape == (8, 32, 3)  # which FLUX.2 would refuse
    param, message = refused(edit, server, image=[as_file(), as_file(IMAGE.resize((90, 10)))])
    assert param == "image.1" and "at most 8 times" in message
    assert refused(edit, server, image=[as_file()] * 3)[1] == f"image has 3 pictures, and {POLICY} takes 2"

    assert server.inference(referring.id)["sampling"]["references"] == 1
    assert "references" not in server.inference(free.id)["sampling"]


@pytest.fixture
def inpainter(pipeline_of, tmp_path):
    parts = diffusers.DiffusionPipeline.from_pretrained(pipeline_of("flux")).components
    diffusers.FluxInpaintPipeline(**parts).save_pretrained(tmp_path / "inpaint")
    return tmp_path / "inpaint"


def test_what_is_transparent_is_painted_anew(start_server, inpainter, edit, client_of):
    server = start_server(grpc=True, **table(inpainter, "nft"))
    left_half = Image.new("L", IMAGE.size)
    left_half.paste(255, (0, 0, 8, 16))
    expected = stock(inpainter, 3, image=IMAGE, mask_image=left_half)[0]
    mask = as_file(with_hole(IMAGE))
    assert np.array_equal(edit(server, image=as_file(), mask=mask), expected)
    assert np.array_equal(edit(server, images=[{"image_url": data_url(as_file())}], mask=mask), expected)
    for scheme in ("http", "grpc"):
        made = client_of(server, scheme).edit_images(POLICY, as_file(), PROMPT, mask=mask, seed=3)
        assert np.array_equal(pixels(made.images[0]), expected)
    on_white = IMAGE.copy()
    on_white.paste("white", (0, 0, 8, 16))
    assert np.array_equal(
        edit(server, image=mask), stock(inpainter, 3, image=on_white, mask_image=left_half)[0]
    )
    for fields, cause in [
        ({}, "needs a mask"),
        ({"mask": as_file(left_half)}, "not read as black and white"),
        ({"mask": as_file(with_hole(WIDE))}, "mask is 128x64, and must have the size of the picture, 16x16"),
        ({"mask": b"text"}, "not a whole PNG"),
    ]:
        param, message = refused(edit, server, image=as_file(), **fields)
        assert param == "mask" and cause in message


@pytest.mark.long
def test_a_workflow_keeps_the_shape_through_its_stages_and_needs_the_key(start_server, pipeline_of, edit):
    stages = {
        "first": table(pipeline_of("sd-img2img"), "nft", size="16x16"),
        "second": table(pipeline_of("klein"), "nft", size="32x32"),
    }
    access = Access(api_key="key")
    server = start_server(others=stages, kind="workflow", stages=list(stages), access=access)
    file = as_file(IMAGE.resize((256, 64)))
    assert edit(server, image=file).shape == (16, 64, 3)
    assert edit(server, "first", image=file).shape == (8, 32, 3)
    refusal(server.http.post(EDITS, data={"model": POLICY}, files={"image": file}), 401)


@pytest.mark.parametrize(
    ("first", "size"), [({"multiple": 64}, (1024, 768)), ({"max_pixels": 512**2}, (576, 448))]
)
def test_a_stage_takes_the_size_nearest_to_the_next_ones_if_the_edit_names_none(first, size):
    stages = {"first": abilities(**first), "second": abilities(multiple=8)}
    for own in stages.values():
        own.plan = lambda wish: wish
    samplers = {name: SimpleNamespace(abilities=own) for name, own in stages.items()}
    plans = MediaPolicy._plan_stages(SimpleNamespace(samplers=samplers), Wish(), like=(1000, 750))
    assert (plans["first"].size, plans["second"].size) == (size, (1000, 752))


def abilities(**own):
    usual = {"multiple": 16, "longest_side": 8192, "max_pixels": 2048**2, "usual_size": (1024, 1024)}
    return SimpleNamespace(**usual | {"fixed_size": None, "own_size": None, "image_is_reference": True} | own)


@pytest.mark.parametrize(
    ("picture", "limits", "size"),
    [
        ((640, 480), {}, (640, 480)),
        ((1000, 750), {}, (992, 752)),
        ((4032, 3024), {}, (1184, 880)),
        ((3024, 4032), {"own_size": (512, 512)}, (448, 592)),
        ((4032, 3024), {"max_pixels": 1024**2, "usual_size": None}, (1184, 880)),
        ((1020, 1020), {"max_pixels": 1020**2}, (1008, 1024)),
        ((65535, 1), {"longest_side": 2048}, (2048, 16)),
        ((1, 1), {}, (16, 16)),
        ((640, 480), {"fixed_size": (32, 32)}, (32, 32)),
    ],
)
def test_an_edit_that_names_no_size(picture, limits, size):
    assert size_like(abilities(**limits), picture) == size


@pytest.mark.parametrize("size", [(1, 1), (8, 1), (63, 500), (640, 480), (3193, 400), (1200, 1000)])
def test_a_reference_is_scaled_once_to_what_pipelines_take(size):
    scaled = fitted(abilities(), Image.new("L", size), (16, 16))
    assert min(scaled.size) >= 64 and scaled.width * scaled.height <= 1024**2 and not is_too_long(scaled.size)
    assert scaled.width / scaled.height == pytest.approx(size[0] / size[1], rel=0.01)
    assert fitted(abilities(), scaled, (16, 16)) is scaled


@pytest.mark.parametrize(("mode", "kind"), [("RGBA", "PNG"), ("LA", "PNG"), ("P", "PNG"), ("RGBA", "WEBP")])
def test_a_mask_is_read_however_an_editor_has_saved_it(mode, kind):
    holed = with_hole(Image.new("RGB", (4, 2), "grey"))
    file = as_file(holed.quantize() if mode == "P" else holed.convert(mode), kind)
    assert np.asarray(decode_transparency(file, "mask")).tolist() == [[255, 255, 0, 0]] * 2


def test_a_phones_jpeg_with_a_second_picture_inside_is_its_first():
    depth_map = Image.new("RGB", (8, 8))
    file = as_file(Image.new("RGB", (32, 16), "white"), "MPO", save_all=True, append_images=[depth_map])
    assert decode_upload(file, "image").getcolors() == [(32 * 16, (255, 255, 255))]
