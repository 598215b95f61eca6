"""The bytes of a message, and the places that they come from and go to.

A message is a header, tables and blocks of data, which the extension reads and writes
(csrc/container). This package has what that needs from Python: `codecs` and `zstd` have the
ways to store a block, and `outline` the notes about modules. `files` turns
paths, file objects and buffers into sources and targets, and `signing` authenticates them.
`appended` finds the messages of a file that has several. `inspection` puts metadata into words,
`folders` names the files of a checkpoint's folder, and `foreign` has the suffixes of other formats.
None of these imports torch, so that looking into a file is quick.

The rest deals with a tensor's memory: `storages` on any device, `masks` as bits, and `devices` and
`nvrtc` on a GPU.
"""
