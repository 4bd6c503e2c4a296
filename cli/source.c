#include "source.h"

#include "python.h"

static json_t *stand_in;

int source_open(const cli_arguments *arguments, tw_checkpoint **out) {
    tw_checkpoint_options options = TW_INIT(tw_checkpoint_options);
    options.variant = cli_value(arguments, "variant");
    options.components = cli_value(arguments, "components");
    const char *path = arguments->operands[0];
    tw_error err;
    tw_status status = tw_checkpoint_open(path, &options, out, &err);
    if (status == TW_ERR_CHECKPOINT && python_must_open(path)) {
        if (!python_find()) {
            cli_say("%s", err.message);
        }
        json_t *request = json_pack("{ss so}", "task", "describe", "source", cli_json_string(path));
        CLI_TRY(python_prepare(arguments, request, NULL, &stand_in));
        path = json_string_value(json_object_get(stand_in, "source"));
        status = tw_checkpoint_open(path, &options, out, &err);
        python_clean_up(); /* the files stay open */
    }
    CLI_TRY(cli_check(status, &err));
    const char *warning;
    for (size_t i = 0; (warning = tw_checkpoint_warning(*out, i)); i++) {
        cli_say("warning: %s", warning);
    }
    return CLI_DONE;
}

const char *source_file(const char *file) {
    const char *real = json_string_value(json_object_get(json_object_get(stand_in, "files"), file));
    return real ? real : file;
}
