/* Streams a checkpoint within a budget, and prints what each pass reads.
 *
 *   stream PATH [BUDGET [DTYPE]]      for example: stream model.safetensors 256MiB bf16
 */
#include <tensorweir.h>

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* Stands in for real work. */
static uint64_t checksum(uint64_t sum, const unsigned char *bytes, uint64_t count) {
    for (uint64_t i = 0; i < count; i++) {
        sum += bytes[i];
    }
    return sum;
}

static tw_status run_passes(tw_model *model, const tw_weight *weights, size_t count,
                            tw_error *err) {
    uint64_t read_before = 0;
    for (int pass = 1; pass <= 3; pass++) {
        uint64_t sum = 0;
        for (size_t i = 0; i < count; i++) {
            tw_lease *lease;
            tw_status status = tw_model_acquire(model, i, &lease, err);
            if (status != TW_OK) {
                return status;
            }
            sum = checksum(sum, tw_lease_data(lease), tw_recipe_describe(weights[i].recipe)->bytes);
            tw_lease_release(lease);
        }
        for (tw_error notice; tw_model_notice(model, &notice);) {
            fprintf(stderr, "stream: %s\n", notice.message);
        }
        tw_stats stats = TW_INIT(tw_stats);
        tw_model_stats(model, &stats);
        printf("pass %d: checksum %" PRIu64 ", read %s\n", pass, sum,
               tw_size_format(stats.bytes_read - read_before).text);
        read_before = stats.bytes_read;
    }
    return TW_OK;
}

static tw_status stream(const tw_recipes *recipes, const tw_options *options, tw_error *err) {
    size_t count = tw_recipes_count(recipes);
    tw_weight *weights = calloc(count + 1, sizeof *weights);
    if (!weights) {
        *err = (tw_error){"out of memory"};
        return TW_ERR_SYSTEM;
    }
    for (size_t i = 0; i < count; i++) {
        weights[i] = (tw_weight)TW_INIT(tw_weight);
        weights[i].name = tw_recipes_name(recipes, i);
        weights[i].recipe = tw_recipes_get(recipes, i);
    }
    tw_model *model;
    tw_status status = tw_model_open(weights, count, options, &model, err);
    if (status == TW_OK) {
        const tw_plan *plan = tw_model_plan(model);
        printf("%s of weights: %s in RAM, %s in the page cache, %s left on disk. "
               "The prefetch buffer takes %s.\n",
               tw_size_format(plan->weights).text, tw_size_format(plan->ram).text,
               tw_size_format(plan->mapped).text, tw_size_format(plan->streamed).text,
               tw_size_format(plan->window).text);
        status = run_passes(model, weights, count, err);
    }
    tw_model_close(model);
    for (size_t i = 0; i < count; i++) {
        tw_recipe_free(weights[i].recipe);
    }
    free(weights);
    return status;
}

int main(int argc, char **argv) {
    tw_recipes_options conversion = TW_INIT(tw_recipes_options);
    if (argc < 2 || argc > 4 || (argc == 4 && !(conversion.dtype = tw_dtype_parse(argv[3])))) {
        fprintf(stderr, "usage: stream PATH [BUDGET [fp32|fp16|bf16]]\n");
        return 2;
    }
    tw_explain_bus_errors();
    tw_options options = TW_INIT(tw_options);
    tw_checkpoint *checkpoint = NULL;
    tw_recipes *recipes = NULL;
    tw_error err;
    tw_status status = argc > 2 ? tw_size_parse(argv[2], &options.host_budget, &err) : TW_OK;
    if (status == TW_OK) {
        status = tw_checkpoint_open(argv[1], NULL, &checkpoint, &err);
    }
    if (status == TW_OK) {
        status = tw_recipes_make(checkpoint, &conversion, &recipes, &err);
    }
    if (status == TW_OK) {
        status = stream(recipes, &options, &err);
    }
    tw_recipes_free(recipes);
    tw_checkpoint_close(checkpoint);
    if (status != TW_OK) {
        fprintf(stderr, "stream: %s\n", err.message);
    }
    return status == TW_OK ? 0 : 1;
}
