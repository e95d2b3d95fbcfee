"""`secret import` stores what dotenv readers give."""

import io

import dotenv

from fumehood import Secrets

FILE = """\
B=from-file
export PLAIN=${B}
BOTH="<${B}|${FROM_HOST}>"  # a comment
SINGLE='${B}'
DEFAULT=${NOWHERE:-the-default}
UNUSED_DEFAULT=${B:-other}
CHAIN=${PLAIN}-more
FROM_HOST=${FROM_HOST}-again
ESCAPED="a\\"b\\\\c"
BARE=pa$sword#1
TWICE=${NOWHERE}
TWICE=the-second
UNRELATED=${NOWHERE}
"""


def test_values_are_the_librarys(net, hood, monkeypatch):
    monkeypatch.setenv("FROM_HOST", "from-host")
    monkeypatch.setenv("B", "the file's own comes first")
    expected = dotenv.dotenv_values(stream=io.StringIO(FILE))
    assert (expected.pop("UNRELATED"), expected["BOTH"]) == ("", "<from-file|from-host>")
    for data in (FILE.encode(), FILE.replace("\n", "\r\n").encode("utf-8-sig")):
        (hood.ws / ".env").write_bytes(data)
        with Secrets() as secrets:
            secrets.import_file(".env", list(expected), hosts=["a.test"])
            vault = secrets._state.vault
            assert {s.binding.name: vault.value(s).value for s in vault.secrets()} == expected


def test_a_value_that_cannot_be_known_stores_nothing(net, hood):
    for text, cause in {
        "A=key-${NOWHERE}": "A refers to NOWHERE, which is not defined",
        "A=key-${LATER}\nLATER=value": "refers to LATER",
        "B=${NOWHERE}\nA=key-${B:-default}": "refers to NOWHERE",
        "A=${GOOD:-${GOOD}}": "a reference inside a default",
        "B\nA=key-${B}": "refers to B",
        "A=pass${hunter2}": "refers to a ${name}",
        "A=xx\n" + "A=${A}${A}\n" * 200: "A has over 16,384 characters",
    }.items():
        hood.write({".env": f"GOOD=a good value\n{text}\n"})
        done = hood.cli("secret", "import", ".env", "GOOD", "A", "--host", "a.test")
        assert (done.returncode, cause in done.stderr) == (78, True), done.stderr
    assert hood.json("secret", "list") == []
