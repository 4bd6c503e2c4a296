/* What every command shares: its description, its parsed arguments, and how it prints and fails. */
#ifndef CLI_H
#define CLI_H

#include <jansson.h>
#include <tensorweir.h>

#define CLI_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define CLI_PRINTF(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))

enum {
    CLI_DONE = 0,
    CLI_FAILED = 1,
    CLI_USAGE = 2,
    CLI_DOES_NOT_FIT = 3
};

/* Returns from the caller unless `call` gives CLI_DONE. */
#define CLI_TRY(call)                                                                              \
    do {                                                                                           \
        int tried_ = (call);                                                                       \
        if (tried_ != CLI_DONE) {                                                                  \
            return tried_;                                                                         \
        }                                                                                          \
    } while (0)

/* ---- Commands and their arguments ---- */

enum {
    CLI_MAX_OPTIONS = 12,
    CLI_MAX_OPERANDS = 2,
    CLI_MAX_GIVEN = 128
};

typedef struct cli_option {
    const char *name;  /* without the dashes */
    const char *value; /* such as "SIZE"; NULL for a flag */
    const char *help;
} cli_option;

typedef struct cli_arguments cli_arguments;

typedef struct cli_command {
    const char *name;
    const char *summary;
    const char *details;                    /* whole lines for --help, or NULL */
    const char *operands[CLI_MAX_OPERANDS]; /* all are required */
    bool wraps; /* the first operand ends the options, and more follow */
    cli_option options[CLI_MAX_OPTIONS];
    int (*run)(const cli_arguments *arguments); /* returns the exit status */
} cli_command;

struct cli_arguments {
    const cli_command *command;
    char **words;    /* from the command's name on; ends with NULL */
    char **operands; /* ends with NULL */
    size_t given_count;
    struct {
        const char *name, *value;
    } given[CLI_MAX_GIVEN];
};

extern const cli_command cli_limits, cli_inspect, cli_plan, cli_run, cli_convert;

/* Parses `argv`, which starts with the command's name, and runs the command or prints its help. */
int cli_dispatch(const cli_command *command, int argc, char **argv);

/* The option's last value, "" for a flag, or NULL if it was not given. */
const char *cli_value(const cli_arguments *arguments, const char *name);

/* Its value number `index`, or NULL. */
const char *cli_value_at(const cli_arguments *arguments, const char *name, size_t index);

/* A size above zero, or 0 if the option was not given. Returns an exit status. */
int cli_size(const cli_arguments *arguments, const char *name, uint64_t *bytes);

/* ---- Printing ---- */

/* Writes "tensorweir: " and one escaped line to stderr. */
void cli_say(const char *format, ...) CLI_PRINTF(1);

/* `return CLI_FAIL(exit_status, format, ...)` */
#define CLI_FAIL(status, ...) (cli_say(__VA_ARGS__), (status))
#define CLI_FAIL_ALLOC() CLI_FAIL(CLI_FAILED, "an allocation failed: free some memory")

/* The exit status for a library call's result. Prints the message of a failure. */
int cli_check(tw_status status, const tw_error *err);

typedef struct cli_text {
    char text[1024];
} cli_text;

/* For anything that comes from a file or a command line: `printf("%s", cli_escape(name).text)`. */
cli_text cli_escape(const char *text);

/* A JSON string, also for a path that is not UTF-8. */
json_t *cli_json_string(const char *text);

/* Prints `value` as ASCII, then `after`, and frees it. NULL counts as a failed allocation. */
int cli_print_json(json_t *value, const char *after);

#define CLI_PYTHON_PATHS "With the Python package, it may be a hub name or in PyTorch's format.\n"
#define CLI_OPTION_JSON                                                                            \
    { "json", NULL, "print one JSON object, with sizes in bytes" }
#define CLI_OPTION_VARIANT                                                                         \
    { "variant", "NAME", "use the files of a variant, such as fp16" }
#define CLI_OPTION_COMPONENTS                                                                      \
    { "components", "A,B", "only these parts of a pipeline" }

#endif
