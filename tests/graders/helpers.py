"""A judge on loopback, and graders with a join around them."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from liveloop_core.graders.grading import write_transcript
from tests.core.helpers import record

FUNCTIONS = Path(__file__).with_name("functions.py")


def function(name="scripted", **settings):
    return {"call": f"{FUNCTIONS}:{name}", "concurrency": 1, "timeout": 60} | settings


def answer(text="yes", **metadata):
    return {"id": "x", "prompt": "?", "messages": [], "metadata": metadata, "text": text, "tool_calls": []}


def answered(do="1", n=1, **context):
    """A record on which `scripted` evaluates `do`."""
    made = record(n, **context)
    asked = {"prompt": "?", "messages": [], "metadata": {"do": do}}
    made.transcript = write_transcript(asked, [{"text": "yes"}] * n)
    return made


def verdict(content, finish_reason="stop"):
    return 200, json.dumps({"choices": [{"message": {"content": content}, "finish_reason": finish_reason}]})


@contextmanager
def judge_saying(*replies):
    """Yields its config and the requests that it got. The last reply repeats; None never answers."""
    requests, ended = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            requests.append((self.path, self.headers["authorization"], body))
            if not (reply := replies[min(len(requests), len(replies)) - 1]):
                ended.wait()
                return
            self.send_response(reply[0])
            self.end_headers()
            self.wfile.write(reply[1].encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/v1/"
            yield {"url": url, "model": "wise", "rubric": "Be {kind}."}, requests
        finally:
            ended.set()
            server.shutdown()
