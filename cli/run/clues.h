/* What /proc shows of how a process loads its weights, from which the advice after a kill follows.
 */
#ifndef CLI_RUN_CLUES_H
#define CLI_RUN_CLUES_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* Within the Python package: the folder that tensorweir.auto puts on PYTHONPATH. */
#define AUTO_FOLDER "auto/_startup"

/* Each file counts once, however often it is seen. Two may be taken for one. */
typedef struct file_sum {
    uint64_t bytes;
    uint64_t inodes[8]; /* a bit each */
} file_sum;

typedef struct clues {
    file_sum checkpoints; /* that it has had open or mapped */
    file_sum streamed;    /* of those, by tensorweir */
    bool under_auto;
    bool keeps_nothing; /* its environment tells tensorweir so, */
    bool keeps_much;    /* or to pin, or gives a budget */
} clues;

/* Adds what shows now. Like reading a command line, this can block. */
void clues_gather(pid_t pid, clues *found);

#endif
