/* A folder that takes another's place takes its permissions too, as far as this user may. */
#ifndef TW_CONVERT_INHERIT_H
#define TW_CONVERT_INHERIT_H

#include <stdbool.h>
#include <sys/stat.h>

/* Gives `fd` the group, the mode and the ACLs of the folder `from`, which `old` describes. Where
 * the group cannot be kept, the new one gets everyone's rights. These two set errno when they fail.
 */
bool tw_inherit_access(const char *from, const struct stat *old, int fd);
bool tw_inherit_owner(const struct stat *old, int fd);

#endif
