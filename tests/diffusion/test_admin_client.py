"""Pictures through the client's admin methods, alike over REST and gRPC."""

from tests.serving import POLICY


def test_a_picture_is_listed_opened_and_downloaded(serve, client_of):
    server = serve()
    rest = client_of(server)
    made = rest.generate_images(POLICY, "red", n=2)
    for client in (rest, client_of(server, "grpc")):
        assert [own["id"] for own in client.inferences(POLICY, q="red")] == [made.id]
        assert client.review(made.id, 1, index=1) == server.inference(made.id)
        assert client.inference_content(made.id, index=1) == made.images[1]
