/* All that the extension looks up in Python by name. python/gradwire/_contract.py gives each
 * name its type and meaning, and tests/test_contract.py holds the two files to each other.
 *
 * To call a new method of Python's, declare it in a Protocol there, list its name here, and use
 * GW_INVOKE. To pass several values in either direction, declare a NamedTuple there, list its
 * fields here in the same order, and use GW_PACK or GW_UNPACK. Importing the extension fails if
 * the two differ. Constants go the other way: C defines them, and exports them with GW_EXPORT. */
#pragma once

/* clang-format off */

/* The methods and attributes of the protocols. Each use names its protocol: see GW_MEMBER. */
#define GW_PROTOCOL_MEMBERS(X) \
    X(_handle) X(_local_copy) X(_local_value) X(_served_place) X(add_geometry) X(add_value) \
    X(arrange) X(before_write) X(check_hooks) X(check_write) X(close) X(compress) \
    X(copy_for_reading) X(decompress) X(device) X(digest) X(examine_node) X(explain) \
    X(explain_change) X(find_queue) X(finish_reading) X(give_up) X(hook_places) \
    X(in_activation_checkpoint) X(is_exact) X(is_named) X(is_packing) X(keep) X(make_plan) \
    X(make_room) X(node_types) X(place) X(plan_call) X(prepare) X(read) X(readinto) X(rebuild) \
    X(refuse_memory) X(refuse_missing) X(resolve) X(run) X(seek) X(send_setting) X(splice) \
    X(stand_in_for) X(stored) X(stream) X(trace) X(traits) X(traits_of) X(unpack) X(update) \
    X(wait) X(watch_gradient) X(write)

#define GW_CONTRACT_MODULE "gradwire._contract"
#define GW_ZSTD_MODULE "gradwire._format.zstd"
#define GW_DEVICES_MODULE "gradwire._format.devices"

/* Objects of two modules, which gw_torch_load fetches once. Their definitions give their types. */
#define GW_TORCH_MODULE "gradwire._torch"
#define GW_TORCH_OBJECTS(X) \
    X(AccumulateGrad) X(as_number) X(constant_named) X(CPU) X(DETACH) X(Device) X(exclude_key) \
    X(has_storage) X(lazy_storage_id) X(LIBRARY_PATH) X(Parameter) X(pop_mode) X(push_mode) \
    X(PythonNode) X(sequence_number) X(set_frame_hook) X(Size) X(Tensor) X(VIEW_KEY) X(current_task)

#define GW_STORAGES_MODULE "gradwire._format.storages"
#define GW_STORAGE_FUNCTIONS(X) \
    X(allocate) X(allocate_on) X(empty_strided) X(fingerprint) X(lazy_zeros) X(map_bytes) \
    X(pack_block) X(snapshot) X(sparse_parts) X(upload) X(view_bytes)

/* X(member of gw_state.errors, class) */
#define GW_ERRORS_MODULE "gradwire.errors"
#define GW_ERRORS(X) \
    X(format, FormatError) \
    X(end_of_stream, EndOfStream) \
    X(limit, LimitError) \
    X(graph, GraphError) \
    X(link, LinkError) \
    X(link_timeout, LinkTimeout)

/* Attributes of objects that are not gradwire's: torch's tensors, storages, overloads and nodes,
 * and a few of the standard library's. */
#define GW_FOREIGN_NAMES(X) \
    X(_base) X(_fields) X(_input_metadata) X(_is_zerotensor) X(_op) \
    X(_sequence_nr) X(_version) X(cpu) X(detach) X(device) X(dtype) X(grad) X(grad_fn) \
    X(is_conj) X(is_inference) X(is_leaf) X(is_neg) X(is_nested) X(layout) X(metadata) \
    X(next_functions) X(output_nr) X(readall) X(release) X(requires_grad) X(resizable) \
    X(retains_grad) X(shape) X(start) X(step) X(stop) X(unpack_hook) X(untyped_storage) \
    X(variable)

/* The named tuples, and the fields of each. Of Limits, these are the first, which C enforces. */
#define GW_TUPLES(X) \
    X(Limits) X(Header) X(Counts) X(TensorRow) X(FlaggedRow) X(StorageRow) X(BlockRow) \
    X(NameRow) X(PlainMessage) X(ReducedObject) X(SparseParts) X(CudaQueue) X(ProgramOp) X(ProgramValue) \
    X(ResolvedOp) X(ListedProgram) X(ListedOp) X(ListedObject) \
    X(NodeOrigin) X(OpTraits) X(SubstituteOp) X(BackwardTrace) X(NodeType) \
    X(NodePlan) X(NodePlanItem) X(InnerNode) X(LiftedOp) X(RemoteOpPlan) X(RemoteResultPlan) \
    X(RemoteCallbacks) X(OpBatch) X(HandleOp) X(StepTraits) X(Frame)

#define GW_FIELDS_Limits(X) X(message_bytes) X(tensor_bytes) X(nesting) X(tensors) X(ops)
#define GW_FIELDS_Header(X) X(size) X(is_signed) X(version)
#define GW_FIELDS_Counts(X) X(storages) X(tensors) X(ops)
#define GW_FIELDS_TensorRow(X) \
    X(flags) X(dtype) X(layout) X(sizes) X(strides) X(storage) X(offset) X(parts) X(in_object)
#define GW_FIELDS_FlaggedRow(X) X(row) X(flags) X(grad) X(base) X(anchor) X(is_sparse)
#define GW_FIELDS_StorageRow(X) X(size) X(device) X(blocks)
#define GW_FIELDS_BlockRow(X) X(role) X(codec) X(size) X(stored_size)
#define GW_FIELDS_NameRow(X) X(row) X(name) X(flags) X(digest)
#define GW_FIELDS_Frame(X) X(kind) X(flags) X(number) X(fields) X(body)
#define GW_FIELDS_PlainMessage(X) X(body) X(size) X(targets)
#define GW_FIELDS_ReducedObject(X) X(kind) X(details) X(contents)
#define GW_FIELDS_SparseParts(X) X(shape) X(parts) X(is_coalesced)
#define GW_FIELDS_CudaQueue(X) X(device) X(stream)
#define GW_FIELDS_ProgramOp(X) X(name) X(args) X(kwargs) X(result_count)
#define GW_FIELDS_ProgramValue(X) X(number)
#define GW_FIELDS_ResolvedOp(X) X(function) X(overload) X(check_computed) X(check_given)
#define GW_FIELDS_ListedProgram(X) X(parameter_count) X(ops) X(outputs)
#define GW_FIELDS_ListedOp(X) X(name) X(flags) X(result_count) X(terms)
#define GW_FIELDS_ListedObject(X) X(kind) X(payload)
#define GW_FIELDS_NodeOrigin(X) X(tree) X(call)
#define GW_FIELDS_OpTraits(X) X(function) X(name) X(flags) X(written) X(training) X(substitute)
#define GW_FIELDS_SubstituteOp(X) X(name) X(args) X(kwargs) X(draws)
#define GW_FIELDS_StepTraits(X) \
    X(name) X(allocates) X(ignores_first) X(fills_lists) X(needs_preparing) X(needs_keeping)
#define GW_FIELDS_BackwardTrace(X) X(program) X(constants)
#define GW_FIELDS_NodeType(X) X(plan) X(raw_fields) X(find_inner)
#define GW_FIELDS_InnerNode(X) X(node) X(plan)
#define GW_FIELDS_NodePlan(X) \
    X(name) X(arguments) X(keywords) X(results) X(flags) X(single_edges) X(adjust)
#define GW_FIELDS_NodePlanItem(X) \
    X(source) X(differentiable) X(field) X(raw_field) X(sizes_field) X(strides_field)
#define GW_FIELDS_LiftedOp(X) X(name) X(args) X(kwargs) X(results) X(flags)
#define GW_FIELDS_RemoteOpPlan(X) \
    X(name) X(results) X(returns) X(written) X(makes_views) X(reads_local) X(size) X(may_fail) \
    X(settings) X(counts_writes)
#define GW_FIELDS_RemoteCallbacks(X) \
    X(tensor_class) X(make_tensor) X(forbid_pointer) X(place_and_run) X(in_inference_mode) \
    X(default_dtype) X(functions) X(conditions) X(catch_remote) X(no_torch_function) \
    X(current_task) X(python_function) X(bind_method) X(without_dispatch) X(as_strided) \
    X(as_subclass) X(count_writes) X(autocasts) X(autocast_dtype)
#define GW_FIELDS_RemoteResultPlan(X) X(geometry) X(flags) X(size) X(view_of)
#define GW_FIELDS_OpBatch(X) X(program) X(inputs) X(kept) X(released) X(writes) X(first_op)
#define GW_FIELDS_HandleOp(X) X(function) X(check) X(written) X(is_view) X(orders)

/* clang-format on */
