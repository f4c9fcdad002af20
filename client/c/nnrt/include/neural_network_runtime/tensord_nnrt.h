// What tensord adds to NNRt. A program that includes this no longer builds for OpenHarmony.

#ifndef TENSORD_NNRT_H
#define TENSORD_NNRT_H

#ifdef __cplusplus
extern "C" {
#endif

// Why this thread's latest failed OH_NN call failed, or "". In a callback, why the run did. The text lasts
// until the thread's next failure. With TENSORD_NNRT_LOG=1 in the environment, it is also written to standard
// error.
const char *tensord_nnrt_last_error(void);

#ifdef __cplusplus
}
#endif

#endif
