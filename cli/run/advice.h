/* What filled a process's memory, and the remedies that it has not tried. */
#ifndef CLI_RUN_ADVICE_H
#define CLI_RUN_ADVICE_H

#include "run/tree.h"

enum {
    MAX_REMEDIES = 4
};

typedef struct advice {
    char cause[320];                    /* "" where nothing shows it */
    const char *remedies[MAX_REMEDIES]; /* the likeliest first; NULL after the last */
} advice;

/* For the anonymous memory of the largest of the command's processes in `top`. */
advice advice_for(const holders *top);

#endif
