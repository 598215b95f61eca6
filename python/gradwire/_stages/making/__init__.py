"""Turns a module into stages. `build` directs the steps, and `progress` shows them.

Tracing has blind spots, so no trace is trusted: each is run on the example and compared with a real
run of the module, in outputs, gradients and state. A difference is an error at once.

torch.export assumes that no free size is 1. A corner is a set of free sizes that are 1. Each is
tried, and gets a trace of its own, or a refusal, where the general trace does not serve.

- Prepare. `example` names the arguments and their free sizes. `functional_module` runs the module
  on copies of its tensors, with help from `keras` for Keras layers. `cuts` reads `after=`.
  `bench` holds these together, and gives each run the same tensors to start from.
- Specialize. `specializer` finds the programs for a mode, through the next three steps.
- Trace. `export` calls torch.export, under `export_patches`. `markers` are ops that show where
  modules begin and end. `function_patch` diverts custom Functions to `functions`, which traces
  their backward too. `watch` refuses what a trace would silently lose.
- Lower. `lower` turns the exported program into a flat `graph` of ATen ops. `sizes` turns
  assumptions about sizes into checks, and `precision` finds what must follow `.to(dtype)`.
- Check. `trials` runs the module or a graph, `outputs` names what it returns, and `compare` holds
  the two against each other.
- Split. `partition` gives each op to a stage and finds what crosses each cut. `emit` writes each
  piece as a variant, and `assemble` joins variants and weights into stages.
"""
