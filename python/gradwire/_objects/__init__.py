"""The values that a message holds, apart from their bytes and their graph.

The format has tags for tensors and for Python's basic types. Any other value travels as a kind,
details and contents (`kinds`). `registry` is the one table of which class has which kind, and
`standard_types`, `user_classes`, `libraries`, `subclasses` and `arrays` are its entries. `classes`
says which classes a reader rebuilds. What a value has beside its contents is in `attributes` for
tensors, and in `instance_attributes` for the rest. `sending` hands an object to the encoder, which
asks that table. `walking` is the one walk over nested values in Python, and `nodes` the one over a
graph.

`naming` gives a message's leaves their names and binds them to a reader's tensors, `state_dicts`
finds the gradients of detached parameters, `views` keeps tensors that share memory as views of each
other, `randomness` makes values of random generators, and `signatures` names a call's arguments.
`keras` lists a model's layers, with those of Keras.
"""
