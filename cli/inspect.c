#include "cli.h"
#include "source.h"
#include "verify.h"

#include <stdio.h>
#include <string.h>

enum {
    MAX_DTYPES = 64,
    MAX_STACKS_SHOWN = 12
};

/* Tensors `first` up to `end` of a checkpoint. */
typedef struct range {
    const tw_checkpoint *checkpoint;
    size_t first, end;
} range;

static const tw_tensor *tensor_at(range tensors, size_t index) {
    return tw_checkpoint_tensor(tensors.checkpoint, index);
}

static uint64_t total_bytes(range tensors) {
    uint64_t bytes = 0;
    for (size_t i = tensors.first; i < tensors.end; i++) {
        bytes += tensor_at(tensors, i)->bytes;
    }
    return bytes;
}

static const char *plural(size_t count) {
    return count == 1 ? "" : "s";
}

/* ---- Text ---- */

/* The length of the name before its first number: "blocks." in "blocks.7.ffn.weight". Sets
 * `*block` to the length with that number and its dot, or to 0 if there is none. */
static size_t stack_length(const char *name, size_t *block) {
    for (const char *part = name, *dot; (dot = strchr(part, '.')); part = dot + 1) {
        if (dot > part && part + strspn(part, "0123456789") == dot) {
            *block = (size_t)(dot - name) + 1;
            return (size_t)(part - name);
        }
    }
    return *block = 0;
}

typedef struct stack {
    const char *name;
    size_t length, blocks;
    uint64_t bytes, smallest, largest;
} stack;

/* Takes the numbered blocks at the start of `rest`, which the catalog's order keeps together. */
static stack take_stack(range *rest) {
    size_t block;
    stack found = {.name = tensor_at(*rest, rest->first)->name, .smallest = UINT64_MAX};
    found.length = stack_length(found.name, &block);
    while (rest->first < rest->end) {
        const char *name = tensor_at(*rest, rest->first)->name;
        if (stack_length(name, &block) != found.length || !block ||
            strncmp(name, found.name, found.length) != 0) {
            break;
        }
        uint64_t bytes = 0;
        while (rest->first < rest->end &&
               strncmp(tensor_at(*rest, rest->first)->name, name, block) == 0) {
            bytes += tensor_at(*rest, rest->first++)->bytes;
        }
        found.blocks++;
        found.bytes += bytes;
        found.smallest = bytes < found.smallest ? bytes : found.smallest;
        found.largest = bytes > found.largest ? bytes : found.largest;
    }
    return found;
}

static void print_stack(const stack *found) {
    char name[256];
    snprintf(name, sizeof name, "%.*s*", (int)found->length, found->name);
    printf("  blocks   %s: %zu of %s", cli_escape(name).text, found->blocks,
           tw_size_format(found->smallest).text);
    if (found->largest > found->smallest) {
        printf(" to %s", tw_size_format(found->largest).text);
    }
    printf(", %s in all\n", tw_size_format(found->bytes).text);
}

static void print_blocks(range rest) {
    size_t stacks = 0;
    uint64_t other = 0;
    while (rest.first < rest.end) {
        stack found = take_stack(&rest);
        if (found.blocks == 0) {
            other += tensor_at(rest, rest.first++)->bytes;
        } else if (stacks++ < MAX_STACKS_SHOWN) {
            print_stack(&found);
        } else {
            other += found.bytes;
        }
    }
    if (stacks && other) {
        printf("  the rest %s\n", tw_size_format(other).text);
    }
}

static void print_component(range tensors, const char *title) {
    uint64_t by_dtype[MAX_DTYPES] = {0};
    const tw_tensor *largest = tensor_at(tensors, tensors.first);
    for (size_t i = tensors.first; i < tensors.end; i++) {
        const tw_tensor *tensor = tensor_at(tensors, i);
        by_dtype[tensor->dtype % MAX_DTYPES] += tensor->bytes;
        largest = tensor->bytes > largest->bytes ? tensor : largest;
    }
    size_t count = tensors.end - tensors.first;
    printf("%s: %s in %zu tensor%s\n", cli_escape(title).text,
           tw_size_format(total_bytes(tensors)).text, count, plural(count));
    for (int dtype = 0; dtype < MAX_DTYPES; dtype++) {
        if (by_dtype[dtype]) {
            printf("  dtype    %s: %s\n", tw_dtype_name((tw_dtype)dtype),
                   tw_size_format(by_dtype[dtype]).text);
        }
    }
    print_blocks(tensors);
    printf("  largest  %s: %s\n", cli_escape(largest->name).text,
           tw_size_format(largest->bytes).text);
}

static void print_text(range all, const char *path) {
    size_t components = 0;
    for (range part = {all.checkpoint, 0, 0}; part.end < all.end; part.first = part.end) {
        const char *name = tensor_at(all, part.first)->component;
        while (part.end < all.end && strcmp(tensor_at(all, part.end)->component, name) == 0) {
            part.end++;
        }
        print_component(part, *name ? name : path);
        components++;
    }
    if (components != 1) {
        printf("total: %s in %zu tensors\n", tw_size_format(total_bytes(all)).text, all.end);
    }
}

/* ---- JSON ---- */

static json_t *tensor_json(const tw_tensor *tensor) {
    json_t *shape = json_array();
    for (int i = 0; i < tensor->rank; i++) {
        if (json_array_append_new(shape, json_integer((json_int_t)tensor->shape[i])) != 0) {
            json_decref(shape);
            return NULL;
        }
    }
    return json_pack("{so ss so sI so so}", "name", cli_json_string(tensor->name), "dtype",
                     tw_dtype_name(tensor->dtype), "shape", shape, "bytes",
                     (json_int_t)tensor->bytes, "component", cli_json_string(tensor->component),
                     "file", cli_json_string(source_file(tensor->file)));
}

/* One tensor at a time: a tree of them all would take many times the catalog's memory. */
static int print_json(range all) {
    printf("{\"bytes\": %llu, \"tensors\": [\n", (unsigned long long)total_bytes(all));
    for (size_t i = 0; i < all.end; i++) {
        CLI_TRY(cli_print_json(tensor_json(tensor_at(all, i)), i + 1 < all.end ? ",\n" : "\n"));
    }
    puts("]}");
    return CLI_DONE;
}

static int run(const cli_arguments *arguments) {
    tw_checkpoint *checkpoint;
    CLI_TRY(source_open(arguments, &checkpoint));
    range all = {checkpoint, 0, tw_checkpoint_count(checkpoint)};
    int status = CLI_DONE;
    if (cli_value(arguments, "json")) {
        status = print_json(all);
    } else {
        print_text(all, arguments->operands[0]);
    }
    if (status == CLI_DONE && cli_value(arguments, "verify")) {
        status = cli_verify(checkpoint);
    }
    tw_checkpoint_close(checkpoint);
    return status;
}

const cli_command cli_inspect = {
    .name = "inspect",
    .summary = "Check a checkpoint's files, and show its components, blocks and dtypes",
    .details = "PATH is a checkpoint file, a shard index, a model's folder or a "
               "pipeline's.\n" CLI_PYTHON_PATHS,
    .operands = {"PATH"},
    .options = {{"verify", NULL, "read every file, and check the hash that its download recorded"},
                CLI_OPTION_COMPONENTS,
                CLI_OPTION_VARIANT,
                CLI_OPTION_JSON},
    .run = run,
};
