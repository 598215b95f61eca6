"""Runs a function on each rank of a gloo group."""

import contextlib
import os
import warnings

import torch
import torch.distributed as dist

from support.links import Peer, join_group
from support.processes import pack, unpack


def _be_rank(pipe, rank, size, store, function, args):
    join_group(rank, size, store)
    torch.manual_seed(rank)
    try:
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always", UserWarning)
            found = function(*args)
        pipe.send(pack((found, [str(each.message) for each in said])))
    except BaseException as error:
        pipe.send(pack((error, [])))
        raise
    dist.barrier()


@contextlib.contextmanager
def started(size, folder, function, *args):
    store = folder / f"store-{os.urandom(4).hex()}"
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(Peer(_be_rank, rank, size, store, function, args))
            for rank in range(size)
        ]


def on_ranks(size, folder, function, *args):
    """What each rank returns, and the warnings of the last."""
    with started(size, folder, function, *args) as peers:
        results = []
        for peer in peers:
            found, said = unpack(peer.hear())
            if isinstance(found, BaseException):
                raise found
            results.append(found)
    return results, " ".join(said)
