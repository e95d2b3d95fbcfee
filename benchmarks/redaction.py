"""A call that prints 100 MB, with secrets stored and with none.

    .venv/bin/python benchmarks/redaction.py

It gives fumehood's own CPU time, the least of several rounds.
"""

import base64
import os
import secrets
import tempfile
import time
from pathlib import Path

from fumehood import Conversation, Secrets

SIZE, ROUNDS = 100_000_000, 5


def seconds(conversation: Conversation, command: str) -> float:
    began = time.process_time()
    if conversation.call(command).exit_code:
        raise SystemExit(f"{command} failed")
    return time.process_time() - began


def main() -> None:
    os.environ["FUMEHOOD_KEYRING_PASSWORD"] = "for the benchmark"
    with tempfile.TemporaryDirectory() as folder:
        (workspace := Path(folder, "workspace")).mkdir()
        log = "".join(
            f"12:00:{n % 60:02} INFO request {n} took {n % 97} ms\n" for n in range(10**5)
        )
        (workspace / "log").write_text((log * (SIZE // len(log) + 1))[:SIZE])
        (workspace / "base64").write_bytes(base64.encodebytes(os.urandom(SIZE))[:SIZE])
        for count in (0, 1, 10):
            home = Path(folder, str(count))
            with Secrets(home=home) as store:
                for number in range(count):
                    store.set(f"S{number}", secrets.token_urlsafe(30), hosts=["example.com"])
            with Conversation(workspace, home=home) as conversation:
                for name in ("log", "base64"):
                    best = min(seconds(conversation, f"cat {name}") for _ in range(ROUNDS))
                    print(f"{count:2} secrets, {name:<7}{best:5.2f} s")


if __name__ == "__main__":
    main()
