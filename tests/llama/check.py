"""Run by scripts/llama. It proves the wire protocols, and nothing about the model."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

FUMEHOOD = Path(sys.executable).with_name("fumehood")


def wait_until_up(server, url):
    for _ in range(600):
        with suppress(OSError), build_opener(ProxyHandler({})).open(f"{url}/health"):
            return
        if server.poll() is not None:
            break
        time.sleep(0.2)
    raise SystemExit("llama-server did not start")


def check(folder, url, protocol):
    (workspace := folder / protocol).mkdir()
    env = os.environ | {"FUMEHOOD_HOME": str(folder / "home")}

    def run(task):
        options = ["--model", f"{protocol}:smol", "--base-url", f"{url}/v1", "--tools", "shell"]
        options += ["--max-turns", "4", "--result", result := folder / "result.json"]
        subprocess.run([FUMEHOOD, "run", *options, task], cwd=workspace, env=env, check=False)
        return json.loads(result.read_text())

    done, long = run("Run: echo hello > b.txt"), run("word " * 5000)
    written = [file.read_text() for file in workspace.glob("b.txt")]
    is_good = (done["outcome"], written) == ("applied", ["hello\n"])
    is_good &= "too long" in long["message"]
    print(f"{protocol}: {'ok' if is_good else 'FAILED'}, {done['usage']}", flush=True)
    return is_good


def main():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    template = Path(__file__).with_name("template.jinja")
    command = ["llama-server", "-m", sys.argv[1], "--port", str(port), "--host", "127.0.0.1"]
    command += ["--jinja", "--chat-template-file", template, "--temp", "0", "--log-disable"]
    command += ["--ctx-size", "4096", "--parallel", "1", "--n-predict", "100"]
    with subprocess.Popen(command) as server, tempfile.TemporaryDirectory() as folder:
        try:
            wait_until_up(server, url := f"http://127.0.0.1:{port}")
            results = [check(Path(folder), url, p) for p in ("openai", "anthropic", "responses")]
        finally:
            server.terminate()
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
