"""Adds this torch's operators to the two tables that gradwire ships.

Run it once under each supported torch; it needs PyYAML. Lines are only ever added, so that files
written under any of them keep loading.
"""

import re
from pathlib import Path
from typing import Any

import torch
import torchgen
from torchgen.api.autograd import uses_single_grad
from torchgen.gen import parse_native_yaml
from torchgen.packaged.autograd.load_derivatives import load_derivatives

PACKAGE = Path(__file__).parent.parent / "python" / "gradwire"
PACKAGED = Path(torchgen.__file__).parent / "packaged"
FUNCTIONS = str(PACKAGED / "ATen/native/native_functions.yaml")
TAGS = str(PACKAGED / "ATen/native/tags.yaml")

# Ops that reach files, the terminal, global state, raw storage or autograd's own bookkeeping,
# families whose tensors cannot travel, and unchecked helpers that no graph needs.
FORBIDDEN = re.compile(
    r"""from_file | _print | _backward | set | set_data | data | _?resize.* | _?copy_from.*
    | sparse_resize.* | requires_grad | retain_grad | record_stream | detach_ | _?pin_memory
    | _cufft.* | _test_.* | _foobar | _fw_primal.* | _make_dual.* | _unpack_dual | _lazy_clone
    | .*nested.* | .*jagged.* | .*quantized.* | quantize_.* | fbgemm.* | q_.* | to_mkldnn.*
    | mkldnn_(?!rnn_layer).* | _mkldnn.* | _fused_(adam|adamw|adagrad|sgd) | _amp_.* | _nnpack.*
    | _cudnn_rnn_flatten_weight | _cudnn_init_dropout_state | _triton.* | _cslt.*
    | _(add|remove)_batch_dim | _propagate_xla_data | _new_zeros_with_same_feature_meta | _to_cpu
    | _sobol_engine.* | _cumm(ax|in)_helper | _convert_indices_from.* | slice_inverse | int_repr
    | _sparse_compressed_tensor_with_dims | _fill_mem_eff_dropout_mask | _wrapped_linear_prepack
    | _rowwise_prune | choose_qparams_optimized | _saturate_weight_to_fp16 | _dyn_quant.*
    | to_padded_tensor""",
    re.VERBOSE,
)
FORBIDDEN_TYPES = re.compile(r"Storage|Stream|Dimname|QScheme")

# Python cannot read these fields, but they follow from the tensor on the node's edge.
DERIVED_FIELD = re.compile(r".*_(info|scalar_type|options|layout|args_scalartypes)")
# gradwire._capture.lifter.adjustments finds out these ops' unreadable fields.
ADJUSTED = {"as_strided", "as_strided_", "cat", "block_diag", "native_dropout"}
ADJUSTED |= {"_softmax_backward_data"}


def allowed_ops() -> set[str]:
    names = set()
    for function in parse_native_yaml(FUNCTIONS, TAGS).native_functions:
        schema = function.func
        name = str(schema.name.name)
        forbidden = FORBIDDEN.fullmatch(name) or FORBIDDEN.fullmatch(name.removesuffix("_"))
        if not (forbidden or schema.arguments.out or FORBIDDEN_TYPES.search(str(schema))):
            names.add(str(schema.name))
    return names


def differentiable_results(info: Any) -> str:
    returns = info.func.func.returns
    flags = info.output_differentiability
    if flags is None:
        flags = [result.type.is_tensor_like() for result in returns]
        if uses_single_grad(info):
            flags = [index == 0 for index in range(len(returns))]
    return "".join("1" if flag else "0" for flag in flags)


def node_line(info: Any) -> str | None:
    op = str(info.func.func.name)
    node_type = getattr(torch._C._functions, info.op, None)
    if node_type is None or op.startswith("_foreach"):
        return None
    fields = {str(field.nctype.name) for field in (*info.all_saved_inputs, *info.all_saved_outputs)}
    visible = {field for field in fields if hasattr(node_type, f"_saved_{field}")}
    if op not in ADJUSTED and not all(map(DERIVED_FIELD.fullmatch, fields - visible)):
        return None
    arguments = ",".join(argument.name for argument in info.args_with_derivatives)
    columns = [info.op, op, arguments, differentiable_results(info), ",".join(sorted(visible))]
    return " ".join(columns).rstrip()


def node_lines(allowed: set[str]) -> set[str]:
    derivatives, _ = load_derivatives(str(PACKAGED / "autograd/derivatives.yaml"), FUNCTIONS, TAGS)
    lines = {"CopyBackwards copy_ self,src 1"}
    for by_key in derivatives.values():
        info = by_key.get("Default")
        if info is not None and info.op and str(info.func.func.name) in allowed:
            lines.add(node_line(info) or "")
    return lines - {""}


def extend(path: Path, lines: set[str]) -> None:
    old = path.read_text().splitlines()
    header = [line for line in old if line.startswith("#")]
    path.write_text("\n".join([*header, *sorted(lines.union(old) - set(header))]) + "\n")


if __name__ == "__main__":
    allowed = allowed_ops()
    extend(PACKAGE / "_replay" / "allowed_ops.txt", allowed)
    extend(PACKAGE / "_capture" / "nodes.txt", node_lines(allowed))
