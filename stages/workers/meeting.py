"""How the workers that torchrun starts find each other, also after a restart."""

import time
import uuid
from datetime import timedelta

import torch.distributed as dist

from infoprune.errors import RunError


def start_group(backend: str, timeout: timedelta) -> dist.Store:
    # Workers may start far apart, so joining has time to spare whatever the time-out.
    patience = max(timeout, timedelta(minutes=2))
    store, rank, count = next(dist.rendezvous("env://", timeout=patience))
    store = fresh_store(dist.PrefixStore("infoprune", store), rank, count, patience.total_seconds())
    dist.init_process_group(backend, store=store, rank=rank, world_size=count, timeout=timeout)
    return store


def fresh_store(store: dist.Store, rank: int, count: int, seconds: float) -> dist.Store:
    """A part of the store that only the workers now alive know of.

    torchrun's store outlives a restart, and still holds dead workers' addresses. Each node counts restarts
    for itself, so the workers agree on a new name: each asks under a token that no dead one can have used.
    """
    token, deadline = uuid.uuid4().hex, time.monotonic() + seconds
    if rank:
        store.set(f"asking/{rank}", token)
        token = store.get(f"answer/{token}").decode()
    store.set(f"{token}/here/{rank}", "")
    everyone = [f"{token}/here/{other}" for other in range(count)]
    while not rank and not store.check(everyone):
        if time.monotonic() > deadline:
            raise RunError("Not all workers have joined. Check that every node is running.")
        for key in (f"asking/{other}" for other in range(1, count)):
            if store.check([key]):
                store.set(f"answer/{store.get(key).decode()}", token)
        time.sleep(0.02)
    store.wait(everyone)
    return dist.PrefixStore(token, store)
