"""Time and memory of the token cache: python tests/bench/token_cache.py ROWS.jsonl MEGABYTES. The rows are repeated."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def dry_run(path):
    """Seconds and peak GiB of a start that loads no weights."""
    flags, start = ["--dry-run", "--data", path, "--cache-dir", path.parent], time.time()
    process = subprocess.Popen([sys.executable, "-m", "nanorl.train", *flags], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return f"{time.time() - start:.1f} s, {usage.ru_maxrss / 2**20:.2f} GiB"


if __name__ == "__main__":
    rows = Path(sys.argv[1]).read_bytes().rstrip() + b"\n"
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small.jsonl"), Path(folder, "large.jsonl")
        small.write_bytes(rows.splitlines()[0])
        with large.open("wb") as file:
            file.writelines(rows for _ in range(round(float(sys.argv[2]) * 1e6 / len(rows))))
        print(f"{sys.argv[2]} MB: first {dry_run(large)}; again {dry_run(large)}; one row {dry_run(small)}")
