"""The checkpoint of a group of ranks: a folder, on a file system that they share.

Each rank describes its run as for a file of its own. Its large tensors are then taken out of that
description (`storing`) and given to torch.distributed.checkpoint, which plans who writes what: each
piece of a sharded tensor once, and a tensor that several ranks hold alike once. gradwire is the
storage (`writing`), and `_format.folders` names the files. A save goes to a new subfolder, and
counts from the moment that the manifest, which names it, has been replaced.

`reading` gives a rank its description back, with tensors that are still in their files, and torch
plans which pieces make up a new shard. `resizing` makes one description of all, for another number
of ranks.
"""
