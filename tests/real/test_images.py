"""Images in chat."""

import base64
import functools
import http.server
import io
import threading

import openai
import pytest
from PIL import Image

from harness.cluster import baton_up

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    flags = [f"--model={MODEL}", "--disaggregate=always", "--dtype=float32", "--max-model-len=1024"]
    flags += ["--allowed-media-domains=localhost", '--mm-processor-kwargs={"size": {"longest_edge": 512}}']
    with baton_up(tmp_path_factory.mktemp("images"), *flags) as cluster:
        yield cluster


def png(colour):
    Image.new("RGB", (64, 64), colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def inline(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def ask(cluster, url, uuid=None):
    image = {"type": "image_url", "image_url": {"url": url}, "uuid": uuid}
    content = [image, {"type": "text", "text": "What colour is the image?"}]
    client = openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="none", max_retries=0)
    return client.chat.completions.with_raw_response.create(
        model=MODEL, messages=[{"role": "user", "content": content}], max_tokens=12, temperature=0
    )


@pytest.mark.parametrize("colour", ["red", "blue"])
def test_the_model_sees_an_inline_image_across_the_hand_off(cluster, colour):
    reply = ask(cluster, inline(png(colour)))
    assert colour in reply.parse().choices[0].message.content.lower()
    record = cluster.record(reply)
    assert (record["transferred_tokens"], record["recomputed_tokens"]) == (record["prompt_tokens"], 0)


def test_a_clients_uuid_does_not_make_one_image_stand_for_another(cluster):
    for colour in ("red", "blue"):
        reply = ask(cluster, inline(png(colour)), uuid="logo")
        assert colour in reply.parse().choices[0].message.content.lower()


def test_a_broken_image_is_400(cluster):
    with pytest.raises(openai.BadRequestError):
        ask(cluster, inline(png("red")[:40]))


def test_only_an_allowed_domain_is_fetched(cluster, tmp_path):
    fetched = []

    class Files(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            fetched.append(self.path)

    (tmp_path / "image.png").write_bytes(png("green"))
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Files, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            for url in (f"http://127.0.0.1:{server.server_port}/image.png", f"file://{tmp_path}/image.png"):
                with pytest.raises(openai.BadRequestError):
                    ask(cluster, url)
            assert fetched == []
            reply = ask(cluster, f"http://localhost:{server.server_port}/image.png")
        finally:
            server.shutdown()
    assert "green" in reply.parse().choices[0].message.content.lower()
