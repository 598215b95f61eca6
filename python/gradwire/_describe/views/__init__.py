"""The ways to show a Network. They only read it.

Names in a network may come from an untrusted file, so each view escapes them for its own medium.

- `data`: lists of rows, for JSON and pandas.
- `table`: text for the terminal. `folding` finds its repeats, and `fitting` narrows it.
- `dot`: Graphviz source.
- `page`: one self-contained HTML page, whose scripts lie beside it. They draw the rows of `data`,
  at the places that `layout` works out beforehand.
"""
