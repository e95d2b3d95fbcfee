import base64
import json
import struct
from contextlib import closing

import pytest

from fumehood import FumehoodError
from fumehood.runtime.agent.messages import Reply, ToolCall, UserMessage, images_in
from fumehood.runtime.agent.providers.fallback import connect_all
from fumehood.runtime.agent.providers.profile import Endpoint
from fumehood.runtime.host.images import image_of
from support.images import png
from support.model import ScriptedModel
from support.transcripts import new_transcript


def headers(width):
    riff = b"RIFF\0\0\0\0WEBP"
    return [
        png(width, 2),
        b"GIF89a" + struct.pack("<HH", width, 2),
        b"\xff\xd8\xff\xe0\0\4ab\xff\xff\xc2\0\x11\x08" + struct.pack(">HH", 2, width),
        riff + b"VP8X" + bytes(8) + (width - 1).to_bytes(3, "little") + b"\1\0\0",
        riff + b"VP8L" + bytes(5) + struct.pack("<I", width - 1 | 1 << 14),
        riff + b"VP8 " + bytes(10) + struct.pack("<HH", width, 2),
    ]


def test_an_image_is_known_by_its_content_and_refused_past_the_limits():
    types = [image_of(data).media_type.removeprefix("image/") for data in headers(8000)]
    assert types == ["png", "gif", "jpeg", "webp", "webp", "webp"]
    bad = dict.fromkeys(headers(8001), "8001 by 2 pixels")
    bad |= {b"<svg/>": "not a PNG", png()[:18]: "damaged", b"\xff\xd8\xff\xe0\0\0": "damaged"}
    for data, told in (bad | {png() + bytes(4_000_000): "more than 3,750,000"}).items():
        with pytest.raises(FumehoodError, match=told):
            image_of(data)


@pytest.mark.parametrize("protocol", ["openai", "anthropic", "responses"])
def test_images_are_stored_and_sent_unless_they_hold_a_secret(tmp_path, protocol):
    mine, shown, leaky = (image_of(png(comment=c)) for c in (b"a", b"b", b"CANARY-0123456789"))
    with new_transcript(tmp_path) as transcript, ScriptedModel(["Seen."]) as model:
        transcript.add(UserMessage("look", (mine,)))
        transcript.add(Reply("", (ToolCall("c", "read", "{}"),)))
        transcript.answer("two", is_error=False, images=[leaky, *[shown] * 20])
        transcript.store.redactor.learn("KEY", "CANARY-0123456789")
        transcript.reload()
        assert list(map(images_in, transcript.messages)) == [(mine,), (), (shown,) * 19]
        endpoints = [Endpoint(f"{protocol}:m", model.url)]
        with closing(connect_all(endpoints, lambda *_: "", len)) as provider:
            provider.reply("", transcript.messages, (), len)
    sent = json.dumps(model.requests)
    counts = [sent.count(base64.b64encode(i.data).decode()) for i in (mine, shown, leaky)]
    assert (counts, "holds a secret" in sent, "first 20 of 21" in sent) == ([1, 19, 0], True, True)
