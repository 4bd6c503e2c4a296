/* The kernel's source as text, for NVRTC. */
#ifndef TW_DEVICE_SOURCE_H
#define TW_DEVICE_SOURCE_H

#define TW_SOURCE_FILES 9

/* Every header that kernels/widen.h needs, itself included, by the name that includes it. */
extern const char *const tw_source_names[TW_SOURCE_FILES];
extern const char *const tw_source_texts[TW_SOURCE_FILES];

#endif
