/* Opens the checkpoint that a command is asked about, through the Python package where it must. */
#ifndef CLI_SOURCE_H
#define CLI_SOURCE_H

#include "cli.h"

/* Opens the first operand as --variant and --components say, and prints its warnings. A hub name
 * or PyTorch's files become a stand-in, which has their headers and no weights. */
int source_open(const cli_arguments *arguments, tw_checkpoint **out);

/* The file that one of the checkpoint's files stands for, which is usually itself. */
const char *source_file(const char *file);

#endif
