/* The account of a run, in words and as a curve, which the terminal and the page both show. */
#ifndef CLI_RUN_ACCOUNT_H
#define CLI_RUN_ACCOUNT_H

#include "run/watch.h"

#include <stdio.h>

enum {
    MAX_ROWS = 32
};

/* No text in it is escaped. */
typedef struct account {
    char headline[512];
    bool bad; /* a kill, a stall or thrashing */
    struct {
        const char *label; /* "" continues the row above */
        char text[1280];
    } rows[MAX_ROWS];
    size_t row_count;
    const history *course;
    const char *course_title;
    uint64_t ceiling;
    uint64_t top; /* of the curve's scale; below the ceiling if that is far away */
    double seconds;
} account;

void account_make(const watch *run, account *out);

/* Such as "0.25 s" or "3 h 05 min". */
tw_size_text duration_format(double seconds);

void terminal_print(const account *story, FILE *to);
void page_print(const watch *run, const account *story, FILE *to);

#endif
