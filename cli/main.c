#include "cli.h"
#include "python.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

static const cli_command *const commands[] = {
    &cli_limits, &cli_inspect, &cli_plan, &cli_run, &cli_convert,
};

static void print_help(FILE *to) {
    fputs("Run a model inside the memory that the host really has.\n\n"
          "Usage: tensorweir COMMAND [OPTION]... [ARGUMENT]...\n\nCommands:\n",
          to);
    for (size_t i = 0; i < CLI_COUNT(commands); i++) {
        fprintf(to, "  %-9s %s\n", commands[i]->name, commands[i]->summary);
    }
    fputs("\nOptions:\n"
          "  --help     show this help; after a command, that command's\n"
          "  --version  show the version\n\n"
          "Exit status: 0 done, 1 failed, 2 wrong usage, 3 does not fit.\n",
          to);
}

static int dispatch(int argc, char **argv) {
    if (argc == 0) {
        print_help(stderr);
        return CLI_USAGE;
    }
    const char *name = argv[0];
    if (strcmp(name, "help") == 0 && argc > 1) {
        return dispatch(2, (char *[]){argv[1], "--help", NULL});
    }
    if (strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0 || strcmp(name, "help") == 0) {
        print_help(stdout);
        return CLI_DONE;
    }
    if (strcmp(name, "--version") == 0) {
        printf("tensorweir %s\n", tw_version());
        return CLI_DONE;
    }
    for (size_t i = 0; i < CLI_COUNT(commands); i++) {
        if (strcmp(name, commands[i]->name) == 0) {
            return cli_dispatch(commands[i], argc, argv);
        }
    }
    return CLI_FAIL(CLI_USAGE, "\"%s\" is not a command. See `tensorweir --help`", name);
}

int main(int argc, char **argv) {
    int status = dispatch(argc - 1, argv + 1);
    python_clean_up();
    if (fflush(stdout) != 0 || ferror(stdout)) {
        return CLI_FAIL(CLI_FAILED, "cannot write the output: %s", strerror(errno));
    }
    return status;
}
