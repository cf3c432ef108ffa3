"""A chat's pictures, as an operator opens them."""

import io

from PIL import Image

from liveloop_core.archive.examples import Example
from tests.explore.helpers import archive_of, forget_log, listed
from tests.pictures.models import about, as_file, plain, record_of
from tests.serving import refusal


def test_an_entry_names_its_pictures_and_gives_them_from_the_log_and_the_archive(start_server, seeing):
    server = start_server(model=seeing())
    messages = [*about(as_file(plain("red"))), {"role": "assistant", "content": "red"}]
    inference_id = server.chat(messages=messages + about(as_file(plain("blue"))), max_tokens=1)["id"]

    def picture(number):
        return server.http.get(f"/admin/inferences/{inference_id}/content", params={"picture": number})

    def check(is_archived):
        entry = server.inference(inference_id)
        assert (entry["archived"], entry["pictures"]) == (is_archived, 2)
        assert [message["pictures"] for message in entry["messages"]] == [[0], [], [1]]
        colours = [Image.open(io.BytesIO(picture(number).content)).getpixel((0, 0)) for number in range(2)]
        assert colours == [(255, 0, 0), (0, 0, 255)]
        assert refusal(picture(2), 400)["param"] == "picture"
        assert [item["id"] for item in listed(server)] == [inference_id]

    check(is_archived=False)
    record = record_of(server, inference_id)
    archive_of(server).add([Example(record=record, reward=1.0)])
    forget_log(server)
    for own in record.language.pictures:
        server.policy.registry.store.delete(own.file.path)
    check(is_archived=True)
