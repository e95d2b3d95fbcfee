"""Who else can use a service, and what it may read for them."""

import subprocess

import pytest

from fumehood import Answer

FETCH = ("curl", "-s", "--noproxy", "*")


@pytest.mark.as_root
def test_an_exposed_port_serves_no_other_user(backend):
    backend.write({"index.html": "hello"})
    services = backend.conversation(ask=lambda *_: Answer(allow=True)).services
    services.start("web", "python3 -m http.server 0")
    url = services.expose("web").stdout.decode()
    urls = (url, url.replace("127.0.0.1", "[::ffff:127.0.0.1]"))

    def fetched(user):
        return subprocess.run([*FETCH, *urls], user=user, cwd="/", capture_output=True).stdout

    assert (fetched(65534), fetched(0)) == (b"", b"hellohello")
    assert services.output("web").stdout.count(b"GET /") == 2
