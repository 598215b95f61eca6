/* Runs a fuzz target on each file that is named, with no libFuzzer. */
#include "fuzz.h"

#include <sys/stat.h>

int main(int count, char **paths) {
    for (int i = 1; i < count; i++) {
        struct stat status;
        EXPECT(stat(paths[i], &status) == 0);
        const size_t size = (size_t)status.st_size;
        uint8_t *input = exact_zeros(size);
        FILE *file = fopen(paths[i], "rb");
        EXPECT(file != NULL);
        EXPECT(fread(input, 1, size, file) == size);
        EXPECT(fclose(file) == 0);
        (void)LLVMFuzzerTestOneInput(input, size);
        free(input);
    }
    printf("%d\n", count - 1);
    return 0;
}
