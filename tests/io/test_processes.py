"""Starting the ranks."""

import time
from datetime import timedelta
from threading import Thread

import torch
import torch.distributed as dist
from helpers import error_of, wait_until

from nanorl import train
from nanorl.io.processes import meet


def test_ranks_meet_in_a_fresh_place_though_one_died_while_it_waited(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    store, places = dist.HashStore(), []
    store.add(f"nanorl/{store.add('nanorl/starts', 1)}/answers", 1)  # the dead one
    threads = [Thread(target=lambda: places.append(meet(store)), daemon=True) for _ in range(2)]
    threads[0].start()
    time.sleep(0.2)
    assert not places
    threads[1].start()
    wait_until(lambda: len(places) == 2, 10)
    places[0].set("address", "new")
    places[1].wait(["address"], timedelta(seconds=1))
    assert places[1].get("address") == b"new"


def test_more_ranks_than_gpus_are_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    assert "each of this machine's 3 ranks needs a GPU, but it has 2" in error_of(train.main, "--model tiny")
