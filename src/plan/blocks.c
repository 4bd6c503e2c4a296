/* What names tell: which weights form a block, and which ones `resident` selects. */
#include "base/error.h"
#include "base/util.h"
#include "mapping/regex.h"
#include "os/os.h"
#include "plan/plan.h"

#include <stdlib.h>

#define DIGITS "0123456789"

/* A weight whose name has a number between dots, as in "layers.3.mlp". */
typedef struct member {
    const char *name;
    size_t list, block; /* the lengths of "layers." and of "layers.3." */
    uint32_t index;
} member;

static bool parse(const char *name, uint32_t index, member *out) {
    for (const char *part = name, *dot; (dot = strchr(part, '.')); part = dot + 1) {
        if (dot > part && part + strspn(part, DIGITS) == dot) {
            *out = (member){name, (size_t)(part - name), (size_t)(dot + 1 - name), index};
            return true;
        }
    }
    return false;
}

static int compare_prefixes(const char *a, size_t a_length, const char *b, size_t b_length) {
    return a_length == b_length ? memcmp(a, b, a_length) : a_length < b_length ? -1 : 1;
}

static int compare_lists(const member *a, const member *b) {
    return compare_prefixes(a->name, a->list, b->name, b->list);
}

static int compare_blocks(const member *a, const member *b) {
    return compare_prefixes(a->name, a->block, b->name, b->block);
}

static int compare_members(const void *left, const void *right) {
    const member *a = left;
    const member *b = right;
    int order = compare_lists(a, b);
    order = order ? order : compare_blocks(a, b);
    return order ? order : (a->index > b->index) - (a->index < b->index);
}

static void link_list(tw_needs *needs, const member *list, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (i && compare_blocks(&list[i - 1], &list[i]) == 0) {
            needs->of[list[i - 1].index].next_in_block = list[i].index;
        } else {
            needs->of[list[i].index].leads_block = true;
        }
    }
}

/* A list with under a tenth of its component, such as a time embedding's, has no blocks. */
static void find_in(const tw_weight *weights, tw_needs *needs, size_t first, size_t end,
                    member *members) {
    uint64_t whole = 0;
    size_t count = 0;
    for (size_t i = first; i < end; i++) {
        whole += tw_used_bytes(&needs->of[i]);
        count += parse(tw_weight_at(weights, i).name, (uint32_t)i, &members[count]);
    }
    qsort(members, count, sizeof *members, compare_members);
    for (size_t from = 0, to = 0; from < count; from = to) {
        uint64_t bytes = 0;
        for (; to < count && compare_lists(&members[from], &members[to]) == 0; to++) {
            bytes += tw_used_bytes(&needs->of[members[to].index]);
        }
        if (10 * bytes >= whole) {
            link_list(needs, members + from, to - from);
        }
    }
}

tw_status tw_blocks_find(const tw_weight *weights, tw_needs *needs, tw_error *err) {
    member *members = tw_os.calloc(needs->count + 1, sizeof *members);
    if (!members) {
        return TW_FAIL_ALLOC(err);
    }
    for (size_t first = 0, end; first < needs->count; first = end) {
        end = tw_component_end(needs, first);
        find_in(weights, needs, first, end, members);
    }
    free(members);
    return TW_OK;
}

static tw_need *next_in_block(const tw_needs *needs, const tw_need *need) {
    return need->next_in_block ? &needs->of[need->next_in_block] : NULL;
}

uint64_t tw_two_blocks(const tw_needs *needs) {
    uint64_t largest = 0;
    for (const tw_need *first = needs->of; first < needs->of + needs->count; first++) {
        uint64_t bytes = 0;
        for (const tw_need *need = first->leads_block ? first : NULL; need;
             need = next_in_block(needs, need)) {
            bool passes = need->home != TW_HOME_RAM && !need->for_good && tw_is_regular(need);
            bytes += passes ? need->footprint + need->widened : 0;
        }
        largest = tw_max(largest, tw_round_up(bytes, TW_IO_ALIGN));
    }
    return 2 * largest;
}

static void mark(tw_needs *needs, tw_need *need) {
    need->flags |= TW_WEIGHT_ON_DEVICE;
    needs->unmatched = false;
}

/* Of each component, through all its lists in the order of their definition. */
static void select_leading(tw_needs *needs, uint64_t count) {
    for (size_t i = 0; i < needs->count;) {
        uint64_t taken = 0;
        for (size_t end = tw_component_end(needs, i); i < end; i++) {
            bool chosen = needs->of[i].leads_block && taken++ < count;
            for (tw_need *need = chosen ? &needs->of[i] : NULL; need;
                 need = next_in_block(needs, need)) {
                mark(needs, need);
            }
        }
    }
}

static tw_status compile(const char *pattern, tw_regex **out, tw_error *err) {
    static const char lead[] = " is not a regex: ";
    tw_error cause;
    tw_status status = tw_regex_compile("resident", pattern, NULL, out, &cause);
    if (status == TW_OK) {
        return TW_OK;
    }
    const char *reason = strstr(cause.message, lead);
    return reason
               ? TW_FAIL(err, status, "resident is '%.256s', which is no number and no regex: %s",
                         pattern, reason + strlen(lead))
               : TW_FAIL(err, status, "%s", cause.message);
}

bool tw_selects_some(const char *resident) {
    return resident && resident[strspn(resident, "0")];
}

tw_status tw_blocks_select(const tw_weight *weights, tw_needs *needs, const char *resident,
                           tw_error *err) {
    needs->unmatched = needs->count && tw_selects_some(resident);
    if (!resident[strspn(resident, DIGITS)]) {
        select_leading(needs, strtoull(resident, NULL, 10));
        return TW_OK;
    }
    tw_regex *regex;
    TW_TRY(compile(resident, &regex, err));
    tw_status status = TW_OK;
    for (size_t i = 0; i < needs->count && status == TW_OK; i++) {
        bool found = false;
        status = tw_regex_search(regex, tw_weight_at(weights, i).name, &found, err);
        if (found) {
            mark(needs, &needs->of[i]);
        }
    }
    tw_regex_free(regex);
    return status;
}
