#include "record/program.h"

void gw_program_release(gw_program *program) {
    GW_RELEASE(program->names);
    GW_RELEASE(program->ops);
    GW_RELEASE(program->last_uses);
}
