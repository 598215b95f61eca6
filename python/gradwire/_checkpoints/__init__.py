"""Training checkpoints that keep gradients, and that restore a run in place or not at all.

A checkpoint is an ordinary message that holds a dict (`layout`), with an entry for each member: the
model, the optimizer and each object in `state=`. Where one member holds another's module or
parameter, the file has a reference by name, which loading resolves to the live object. A group of
ranks writes a folder of such messages (`folders`).

Loading has four phases. First every byte is verified, and the large tensors are left in the file
(`source`, `lazy_tensors`). Then every member compares the file with its live object and lists what
does not fit, changing nothing. Then the members that run users' code, such as a custom
`load_state_dict`, are restored, each with a backup that undoes it if any of them fails. Last come
the steps that cannot fail.

- `saving` and `loading`: the public functions. `background` writes in a thread.
- `members`: the phases, as the methods of `Member`, and the simple kinds of member.
- `modules` and `optimizers`: those two kinds. `attributes` and `frozen` are about their tensors.
- `references`: names live objects, and finds them again. `names` sees through wrappers, and
  `classes` finds the classes that a file may name. `missing_classes` stands in for the others.
- `container_filler`: puts an optimizer's saved data into the containers that it already has.
- `ranks`: what one rank's file may give another, and how ranks fail together.
- `replicas`: what DistributedDataParallel holds beside its model.
- `remotes`: the parts of a model that are on servers. `downloads` fetches their tensors.
- `migration`: reads the files of release 1.0.
- `convert`: the work of `gradwire convert`, between this format and others.

Activation checkpointing is another thing: see `_torch.activation_checkpoints`.
"""

from gradwire._checkpoints.layout import is_checkpoint
from gradwire._checkpoints.loading import load_checkpoint
from gradwire._checkpoints.saving import save_checkpoint

__all__ = ["is_checkpoint", "load_checkpoint", "save_checkpoint"]
