#include "record/program.h"

void gw_program_release(gw_program *program) {
    GW_RELEASE(program->names);
    GW_RELEASE(program->ops);
    GW_RELEASE(program->last_uses);
}

uint32_t gw_builder_end_op(gw_builder *builder, uint32_t result_count) {
    gw_put_number(&builder->ops, result_count);
    builder->op_count++;
    builder->value_count += result_count;
    return builder->value_count - result_count;
}

void gw_builder_finish(const gw_builder *builder, gw_buffer *encoded) {
    gw_put_number(encoded, builder->parameter_count);
    gw_put_number(encoded, builder->name_count);
    gw_put_buffer(encoded, &builder->names);
    gw_put_number(encoded, builder->op_count);
    gw_put_buffer(encoded, &builder->ops);
}
