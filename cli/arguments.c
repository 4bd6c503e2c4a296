/* Parses a command's arguments, and prints its help, from its description. */
#include "cli.h"

#include <getopt.h>
#include <stdio.h>
#include <string.h>

#define FAIL_USAGE(command, format, ...)                                                           \
    CLI_FAIL(CLI_USAGE, format ". See `tensorweir %s --help`", __VA_ARGS__, (command)->name)

enum {
    FIRST_OPTION = 256 /* above every short option */
};

static int option_count(const cli_command *command) {
    int count = 0;
    while (count < CLI_MAX_OPTIONS && command->options[count].name) {
        count++;
    }
    return count;
}

static int operand_count(const cli_command *command) {
    int count = 0;
    while (count < CLI_MAX_OPERANDS && command->operands[count]) {
        count++;
    }
    return count;
}

static void print_help(const cli_command *command) {
    printf("Usage: tensorweir %s [OPTION]...%s", command->name, command->wraps ? " --" : "");
    for (int i = 0; i < operand_count(command); i++) {
        printf(" %s", command->operands[i]);
    }
    printf("%s\n\n%s.\n%s\nOptions:\n", command->wraps ? "..." : "", command->summary,
           command->details ? command->details : "");
    for (int i = 0; i < option_count(command); i++) {
        const cli_option *option = &command->options[i];
        char spelling[64];
        snprintf(spelling, sizeof spelling, "%s %s", option->name,
                 option->value ? option->value : "");
        printf("  --%-22s %s\n", spelling, option->help);
    }
    printf("  --%-22s %s\n", "help", "show this help");
}

static int fail_option(const cli_command *command, int found, const char *word) {
    if (optopt >= FIRST_OPTION) {
        const cli_option *option = &command->options[optopt - FIRST_OPTION];
        return found == ':' ? FAIL_USAGE(command, "--%s needs %s", option->name, option->value)
                            : FAIL_USAGE(command, "--%s takes no value", option->name);
    }
    return optopt ? FAIL_USAGE(command, "unknown option -%c", optopt)
                  : FAIL_USAGE(command, "unknown option %s", word);
}

int cli_dispatch(const cli_command *command, int argc, char **argv) {
    struct option table[CLI_MAX_OPTIONS + 2] = {{"help", no_argument, NULL, 'h'}};
    for (int i = 0; i < option_count(command); i++) {
        const cli_option *option = &command->options[i];
        table[i + 1] = (struct option){
            option->name, option->value ? required_argument : no_argument, NULL, FIRST_OPTION + i};
    }
    cli_arguments arguments = {.command = command, .words = argv};
    int found;
    while ((found = getopt_long(argc, argv, command->wraps ? "+:h" : ":h", table, NULL)) != -1) {
        if (found == 'h') {
            print_help(command);
            return CLI_DONE;
        }
        if (found < FIRST_OPTION) {
            return fail_option(command, found, argv[optind - 1]);
        }
        if (arguments.given_count == CLI_MAX_GIVEN) {
            return FAIL_USAGE(command, "more than %d options", CLI_MAX_GIVEN);
        }
        arguments.given[arguments.given_count].name = command->options[found - FIRST_OPTION].name;
        arguments.given[arguments.given_count++].value = optarg ? optarg : "";
    }
    arguments.operands = argv + optind;
    int given = argc - optind;
    int wanted = operand_count(command);
    if (given < wanted) {
        return FAIL_USAGE(command, "%s is missing", command->operands[given]);
    }
    if (given > wanted && !command->wraps) {
        return FAIL_USAGE(command, "unexpected argument \"%s\"", arguments.operands[wanted]);
    }
    return command->run(&arguments);
}

const char *cli_value_at(const cli_arguments *arguments, const char *name, size_t index) {
    for (size_t i = 0; i < arguments->given_count; i++) {
        if (strcmp(arguments->given[i].name, name) == 0 && index-- == 0) {
            return arguments->given[i].value;
        }
    }
    return NULL;
}

const char *cli_value(const cli_arguments *arguments, const char *name) {
    const char *last = NULL;
    const char *value;
    for (size_t i = 0; (value = cli_value_at(arguments, name, i)); i++) {
        last = value;
    }
    return last;
}

int cli_size(const cli_arguments *arguments, const char *name, uint64_t *bytes) {
    const char *text = cli_value(arguments, name);
    tw_error err;
    *bytes = 0;
    if (text && tw_size_parse(text, bytes, &err) != TW_OK) {
        return CLI_FAIL(CLI_USAGE, "--%s: %s", name, err.message);
    }
    return text && *bytes == 0 ? CLI_FAIL(CLI_USAGE, "--%s must be above zero", name) : CLI_DONE;
}
