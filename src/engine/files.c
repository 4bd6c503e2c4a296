/* Checks that the files behind many recipes are unchanged, with one system call a file. */
#include "base/error.h"
#include "base/util.h"
#include "engine/engine.h"

static bool is_new(tw_checked *checked, const tw_file *file) {
    for (size_t i = tw_min(checked->count, TW_COUNT(checked->files)); i-- > 0;) {
        if (checked->files[i] == file) {
            return false;
        }
    }
    checked->files[checked->count++ % TW_COUNT(checked->files)] = file;
    return true;
}

tw_status tw_check_once(tw_checked *checked, const tw_recipe *recipe, tw_error *err) {
    tw_span span;
    for (size_t i = 0; tw_recipe_span(recipe, i, &span); i++) {
        TW_TRY(is_new(checked, span.file) ? tw_file_check(span.file, err) : TW_OK);
    }
    return TW_OK;
}

tw_status tw_recipe_check_files(tw_recipe *const *recipes, size_t count, tw_error *err) {
    tw_checked checked;
    checked.count = 0;
    for (size_t i = 0; i < count; i++) {
        TW_TRY(tw_check_once(&checked, recipes[i], err));
    }
    return TW_OK;
}
