/* Fills a struct of function pointers from a shared library.
 *
 * The functions are listed once, in a macro with rows X(member, symbol, result, parameters). With
 * GW_FUNCTION_MEMBER for X, the list declares the struct's members, and GW_LOAD_SYMBOLS sets them.
 */
#pragma once

#include "base/status.h"

#include <dlfcn.h>

/* NOLINTNEXTLINE(bugprone-macro-parentheses): the arguments are a type, a name and parameters. */
#define GW_FUNCTION_MEMBER(member, symbol, result, parameters) result(*member) parameters;
#define GW_SYMBOL_NAME(member, symbol, result, parameters) #symbol,

/* `mode` is that of dlopen. The library stays loaded. */
#define GW_LOAD_SYMBOLS(path, mode, list, functions, error)                                        \
    gw_load_symbols(path, mode, (const char *const[]){list(GW_SYMBOL_NAME) NULL}, functions, error)

GW_CHECKED static inline gw_status gw_load_symbols(const char *path, int mode,
                                                   const char *const *names, void *functions,
                                                   gw_error *error) {
    void *library = dlopen(path, mode);
    GW_FAIL_IF(library == NULL, error, GW_DEVICE, "cannot open %s: %s", path, dlerror());
    for (size_t index = 0; names[index] != NULL; index++) {
        void *function = dlsym(library, names[index]);
        GW_FAIL_IF(function == NULL, error, GW_DEVICE, "%s has no %s", path, names[index]);
        memcpy((char *)functions + (index * sizeof function), (const void *)&function,
               sizeof function);
    }
    return GW_OK;
}
