/* `run --auto`. */
#ifndef CLI_RUN_AUTO_H
#define CLI_RUN_AUTO_H

/* Puts every Python that this process starts under tensorweir.auto. Sets `*started` to what should
 * run for the command `words`: those, or a list that lasts. Returns an exit status. */
int auto_prepare(char **words, char ***started);

#endif
