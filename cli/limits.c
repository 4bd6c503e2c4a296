#include "cli.h"

#include <stdio.h>

static int run(const cli_arguments *arguments) {
    tw_limits limits = TW_INIT(tw_limits);
    tw_error err;
    CLI_TRY(cli_check(tw_limits_read(cli_value(arguments, "root"), &limits, &err), &err));
    if (cli_value(arguments, "json")) {
        return cli_print_json(json_pack("{sI sI ss sI}", "limit", (json_int_t)limits.limit,
                                        "available", (json_int_t)limits.available, "source",
                                        limits.source, "machine", (json_int_t)limits.machine),
                              "\n");
    }
    printf("limit      %s, set by %s\n", tw_size_format(limits.limit).text, limits.source);
    printf("available  %s, including page cache that the kernel can evict\n",
           tw_size_format(limits.available).text);
    if (limits.machine > limits.limit) {
        printf("machine    %s, which `free` shows but this process cannot have\n",
               tw_size_format(limits.machine).text);
    }
    return CLI_DONE;
}

const cli_command cli_limits = {
    .name = "limits",
    .summary = "Show the real memory limit, who sets it, and what is left",
    .options = {{"root", "DIR", "read /proc and /sys beneath DIR"}, CLI_OPTION_JSON},
    .run = run,
};
