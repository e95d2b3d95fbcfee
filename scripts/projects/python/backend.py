"""A build backend with no dependencies. Like setuptools, it copies only what is newer."""

import shutil
import zipfile
from pathlib import Path

METADATA = {
    "METADATA": "Metadata-Version: 2.1\nName: words\nVersion: 0.1\n",
    "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    "RECORD": "",
}


def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    name = "words-0.1-py3-none-any.whl"
    with zipfile.ZipFile(Path(wheel_directory, name), "w") as wheel:
        for source in sorted(Path("src").rglob("*.py")):
            copy = "build" / source
            if not copy.exists() or copy.stat().st_mtime_ns < source.stat().st_mtime_ns:
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(source, copy)
            wheel.write(copy, source.relative_to("src"))
        for file, text in METADATA.items():
            wheel.writestr(f"words-0.1.dist-info/{file}", text)
    return name
