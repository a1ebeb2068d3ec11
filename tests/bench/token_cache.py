"""Time and memory of the token cache: python tests/bench/token_cache.py ROWS.jsonl MEGABYTES [parquet]

The rows are repeated. As Parquet they are one row group with no dictionary, which is the hardest case for memory.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TO_PARQUET = """import sys, pyarrow.json, pyarrow.parquet
table = pyarrow.json.read_json(sys.argv[1])
pyarrow.parquet.write_table(table, sys.argv[2], row_group_size=len(table), use_dictionary=False)"""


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
        if sys.argv[3:] == ["parquet"]:  # in a process of its own, since a child starts with its parent's peak
            subprocess.run(
                [sys.executable, "-c", TO_PARQUET, large, large := large.with_suffix(".parquet")], check=True
            )
        print(f"{sys.argv[2]} MB: first {dry_run(large)}; again {dry_run(large)}; one row {dry_run(small)}")
