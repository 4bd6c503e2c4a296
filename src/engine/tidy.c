/* Unmapping and dropping pages can take milliseconds, so they wait until the lock is given up. */
#include "engine/engine.h"
#include "os/os.h"

#include <stdlib.h>
#include <sys/mman.h>

void tw_tidy_later(tw_litter *litter) {
    assert(tw_pool_is_held);
    litter->next = tw_pool.litter;
    tw_pool.litter = litter;
}

/* Without memory for this, the kernel is left to take the pages. */
void tw_tidy_drop_later(tw_recipe *recipe) {
    tw_litter *litter = tw_os.calloc(1, sizeof *litter);
    if (litter) {
        *litter = (tw_litter){.recipe = tw_recipe_retain(recipe), .drop = true};
        tw_tidy_later(litter);
    }
}

static void dispose(tw_litter *litter) {
    assert(!tw_pool_is_held);
    if (litter->pages) {
        munmap(litter->pages, litter->bytes);
    }
    tw_excerpt_unmap(litter->excerpt);
    tw_span span;
    for (size_t i = 0; litter->drop && tw_recipe_span(litter->recipe, i, &span); i++) {
        tw_file_drop(span.file, span.offset, span.bytes);
    }
    tw_recipe_free(litter->recipe);
    free(litter);
}

static bool sweep(void) {
    tw_litter *litter = tw_pool.litter;
    if (!litter) {
        return false;
    }
    tw_pool.litter = NULL;
    tw_pool.sweeping++;
    tw_pool_begin_io(NULL);
    for (tw_litter *next; litter; litter = next) {
        next = litter->next;
        dispose(litter);
    }
    tw_pool_end_io(NULL);
    tw_pool.sweeping--;
    pthread_cond_broadcast(&tw_pool.changed);
    return true;
}

static bool trim_one(void) {
    tw_model *model;
    LIST_FOREACH (model, &tw_pool.models, link) {
        if (tw_window_tidy(model)) {
            return true;
        }
    }
    tw_pool.trims_due = false;
    return false;
}

bool tw_tidy(void) {
    bool any = false;
    while (sweep() || (tw_pool.trims_due && trim_one())) {
        any = true;
    }
    return any;
}
