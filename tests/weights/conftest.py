from functools import partial

import pytest
from fake_hub import serving
from huggingface_hub import hf_hub_download, snapshot_download


@pytest.fixture
def hub(monkeypatch):
    with serving() as hub:
        for download in (snapshot_download, hf_hub_download):
            local = partial(download, endpoint=hub.url, cache_dir="hf")
            monkeypatch.setattr(f"nanorl.weights.hf.{download.__name__}", local)
        yield hub
