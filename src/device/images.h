/* Compiled kernels on disk. A failure here only costs a compilation, so none is reported. */
#ifndef TW_DEVICE_IMAGES_H
#define TW_DEVICE_IMAGES_H

#include "tensorweir.h"

/* Adds bytes to a hash, which may start as anything. */
uint64_t tw_hash(uint64_t hash, const void *bytes, size_t count);

/* The caller frees the result. NULL unless the file is whole and this user's own. */
char *tw_image_read(const char *folder, uint64_t key);

/* Creates the folder. Other processes see all of the file or none. */
void tw_image_write(const char *folder, uint64_t key, const char *image, size_t bytes);

#endif
