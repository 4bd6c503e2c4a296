/* Hands the Python package the work that needs a framework.
 *
 * The package only prepares: it answers one request in JSON and ends, and the command goes on with
 * the answer. tensorweir/_command describes the requests. */
#ifndef CLI_PYTHON_H
#define CLI_PYTHON_H

#include "cli.h"

#include <limits.h>

#define PYTHON_REMEDY "Install it with pip, or set TENSORWEIR_PYTHON to the Python that has it"

typedef struct python {
    char program[PATH_MAX];
    char package[PATH_MAX]; /* its folder */
} python;

/* TENSORWEIR_PYTHON, else the Python beside the command, else the one on PATH. NULL if that has no
 * package, or if the variable is empty. Imports nothing, and so takes a moment only. */
const python *python_find(void);

/* Whether only the package can open `path`: a hub name, or files that torch.save wrote. */
bool python_must_open(const char *path);

/* Whether `path` is a folder whose config may name a class. */
bool python_may_know(const char *path);

/* Takes over `request`, and adds the command's options to it. Returns an exit status, and with it
 * either the caller's `*answer` or the `trouble`. A signal ends the package and then the command.
 */
int python_ask(const cli_arguments *arguments, json_t *request, json_t **answer, cli_text *trouble);

/* Likewise for a request that is answered in files, which last until `python_clean_up`. They go on
 * the disk of `beside`, or for NULL into the temporary folder. Prints any trouble. */
int python_prepare(const cli_arguments *arguments, json_t *request, const char *beside,
                   json_t **answer);
void python_clean_up(void);

#endif
