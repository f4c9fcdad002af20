/* libtensord: run models in the tensord daemon from C and C++, on shared memory.
 *
 * Errors.    A call that can fail returns a tensord_status, and tensord_last_error() says why. A call that
 *            fails sets the handle that it would have made to NULL. The library never exits, prints or
 *            handles a signal, and a signal that the program handles does not cut a call short.
 *
 * Ownership. Close each handle once, in any order: a handle keeps alive whatever it needs. Closing NULL does
 *            nothing. Arguments are copied, so they need last only for the call. A const pointer that the
 *            library returns is valid until the handle that it came from is closed.
 *
 * Threads.   Any thread may use any handle. An executor answers TENSORD_BUSY to a call that overlaps
 *            another, and a graph must not be changed while another thread uses it. The others take calls
 *            from several threads at once. No call may overlap the closing of its handle.
 *
 * Recovery.  After a crash or a restart of the daemon, the next call registers everything again. Handles and
 *            addresses stay valid.
 *
 * Fork.      In a child, inherited handles answer TENSORD_INVALID_STATE and closing them does nothing.
 *            Connect again.
 *
 * Structs.   One that begins with `struct_size` is yours to fill: zero it, and set `struct_size` to its
 *            sizeof. Zero is the default of every field, and a NULL pointer to options means all defaults.
 *            Later releases may append fields to these, and to the ones that only the library makes: device,
 *            device_list, memory_info, model_info, signature, port, camera, camera_list, object, result and
 *            event. The rest never change. Any enum may gain values.
 */
#ifndef TENSORD_H
#define TENSORD_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TENSORD_API __attribute__((visibility("default")))

/* As the timeout of a run or a wait: no limit. Timeouts are in milliseconds. */
#define TENSORD_FOREVER (-1)
#define TENSORD_MAX_RANK 10
/* In a shape: a size that the caller, or for an output the run, decides. */
#define TENSORD_DYNAMIC (-1)

typedef struct tensord_runtime tensord_runtime;
typedef struct tensord_model tensord_model;
typedef struct tensord_executor tensord_executor;
typedef struct tensord_memory tensord_memory;
typedef struct tensord_graph tensord_graph;
typedef struct tensord_subscription tensord_subscription;
typedef struct tensord_feed tensord_feed;

/* ---- Errors ---- */

typedef enum tensord_status {
  TENSORD_OK = 0,
  TENSORD_PENDING = 1,             /* No failure: the run is still going, or nothing has come yet. */
  TENSORD_INTERNAL = 2,            /* A bug, or an error of a later daemon that has no number here. */
  TENSORD_DAEMON_UNAVAILABLE = 3,  /* No daemon is listening, or it went away and has not come back. */
  TENSORD_PERMISSION_DENIED = 4,   /* The caller may not open the socket or a file. */
  TENSORD_PROTOCOL = 5,            /* The peer sent nonsense, or speaks another version. */
  TENSORD_CONFIG = 6,              /* The daemon's configuration is at fault. */
  TENSORD_INVALID_ARGUMENT = 7,    /* A null pointer, or a wrong dtype, shape or range. */
  TENSORD_INVALID_STATE = 8,       /* The call makes no sense now. */
  TENSORD_NOT_FOUND = 9,           /* There is no such file, model, device, port or signature. */
  TENSORD_INVALID_MODEL = 10,      /* The model or graph is empty, damaged or in no known format. */
  TENSORD_UNSUPPORTED_MODEL = 11,  /* The model is sound, but this device or decoder cannot take it. */
  TENSORD_MODEL_SET_ASIDE = 12,    /* These inputs, or loading the model, kept killing its worker. */
  TENSORD_DEVICE_UNAVAILABLE = 13, /* The device's runtime is not installed, or its hardware is absent. */
  TENSORD_BUDGET_EXCEEDED = 14,    /* The daemon's limits or the system's do not allow it. */
  TENSORD_BUFFER_TOO_SMALL = 15,   /* The memory cannot hold the tensor or frame. */
  TENSORD_BUSY = 16,               /* A run in flight is using the executor or its memory. */
  TENSORD_RUN_FAILED = 17,         /* The runtime returned an error for these inputs. */
  TENSORD_DEADLINE_EXCEEDED = 18,  /* The run did not finish within its timeout. */
  TENSORD_RUN_CANCELLED = 19,      /* The run was cancelled. */
  TENSORD_WORKER_LOST = 20,        /* The worker or the whole daemon died during the run. Run again. */
  TENSORD_STATE_LOST = 21,         /* The model's state died with its worker. The next run starts afresh. */
  TENSORD_ENDED = 22               /* No failure: all the cameras of a subscription have ended. */
} tensord_status;

/* The stable code of a status, such as "worker_lost", as Python's Error.code has it. Never NULL. */
TENSORD_API const char *tensord_status_name(tensord_status status);

/* What was tried, why it failed and what to do, for the latest call that failed in this thread. Never NULL.
 * The thread's next call may overwrite the text. */
TENSORD_API const char *tensord_last_error(void);

/* The library's release, such as "0.1.0". */
TENSORD_API const char *tensord_version(void);

/* ---- Tensors ---- */

/* From BOOL to FLOAT64 these have the numbers of NNRt's OH_NN_DataType. */
typedef enum tensord_dtype {
  TENSORD_BOOL = 1,
  TENSORD_INT8 = 2,
  TENSORD_INT16 = 3,
  TENSORD_INT32 = 4,
  TENSORD_INT64 = 5,
  TENSORD_UINT8 = 6,
  TENSORD_UINT16 = 7,
  TENSORD_UINT32 = 8,
  TENSORD_UINT64 = 9,
  TENSORD_FLOAT16 = 10,
  TENSORD_FLOAT32 = 11,
  TENSORD_FLOAT64 = 12,
  TENSORD_COMPLEX64 = 13,
  TENSORD_COMPLEX128 = 14
} tensord_dtype;

/* numpy's name, such as "uint8", or "unknown". */
TENSORD_API const char *tensord_dtype_name(tensord_dtype dtype);

/* Bytes in one element, or 0 for an unknown dtype. */
TENSORD_API size_t tensord_dtype_size(tensord_dtype dtype);

typedef struct tensord_shape {
  uint32_t rank;
  int32_t sizes[TENSORD_MAX_RANK];
} tensord_shape;

/* real = scale * (q - zero_point). The tensor's dtype says whether q is signed. */
typedef struct tensord_quantization {
  size_t count; /* 1 for the whole tensor, or one for each index along `axis`. */
  const double *scales;
  const int64_t *zero_points;
  uint32_t num_bits;
  int32_t axis; /* Without meaning if `count` is 1. */
} tensord_quantization;

/* A view of an input or output in shared memory: dense, in row-major order. */
typedef struct tensord_tensor {
  void *data;
  size_t nbytes;
  tensord_dtype dtype;
  tensord_shape shape;
} tensord_tensor;

/* ---- The daemon ---- */

typedef struct tensord_connect_options {
  size_t struct_size;
  /* By default $TENSORD_RUNTIME_DIR if it is set, or else $XDG_RUNTIME_DIR/tensord, then /run/tensord. */
  const char *runtime_dir;
  /* What `tensord status` calls this client. By default, the program's name. */
  const char *name;
  /* How long any later call bears with a daemon that is silent or restarting. From 500; by default 10,000. */
  int64_t timeout_ms;
} tensord_connect_options;

/* Fails at once, with TENSORD_DAEMON_UNAVAILABLE, if no daemon is listening. */
TENSORD_API tensord_status tensord_connect(const tensord_connect_options *options, tensord_runtime **runtime);

/* The connection ends when all that came from the runtime is closed too. */
TENSORD_API void tensord_runtime_close(tensord_runtime *runtime);

typedef struct tensord_device {
  const char *name; /* What tensord_compile_options.device takes. */
  const char *driver;
  const char *hardware; /* "cpu", or the configuration's name for an accelerator. */
  const char *version;  /* Of the device's runtime, or "". */
  const char *reason;   /* Why it is unavailable, or "". */
  bool available;
} tensord_device;

typedef struct tensord_device_list {
  size_t count;
  const tensord_device *const *devices;
} tensord_device_list;

/* Every device, also those that are unavailable. The list is yours to close. */
TENSORD_API tensord_status tensord_list_devices(tensord_runtime *runtime, const tensord_device_list **list);
TENSORD_API void tensord_device_list_close(const tensord_device_list *list);

/* ---- Memory ---- */

typedef struct tensord_memory_info {
  void *data; /* The same for as long as the memory lives. Read-only unless `writable`. */
  size_t nbytes;
  uint64_t offset; /* Of `data` in `fd`. */
  int fd;          /* The library's own: dup it to keep it. */
  bool writable;
  bool zero_copy; /* False for imported memory that has to be copied for each run. */
} tensord_memory_info;

/* Zeroed, page-aligned memory that the worker reads and writes in place. */
TENSORD_API tensord_status tensord_allocate_memory(tensord_runtime *runtime, size_t nbytes,
                                                   tensord_memory **memory);

/* Use `nbytes` at `offset` of a memfd, a dma-buf or a segment from shm_open. `fd` stays yours to close.
 * It is zero-copy if it is a dma-buf or sealed with F_SEAL_SHRINK, and `offset` is a multiple of 64. */
TENSORD_API tensord_status tensord_import_memory(tensord_runtime *runtime, int fd, size_t nbytes,
                                                 uint64_t offset, tensord_memory **memory);

/* NULL if `memory` is. */
TENSORD_API const tensord_memory_info *tensord_memory_get_info(const tensord_memory *memory);

/* The memory is freed once no executor has it bound and no run is using it. */
TENSORD_API void tensord_memory_close(tensord_memory *memory);

/* ---- Models ---- */

/* What you say about a model. It overrules the daemon's configuration, the model's file and its family's
 * convention. NULL, or a count of 0, says nothing. */
typedef struct tensord_metadata {
  size_t struct_size;
  size_t label_count;
  const char *const *labels; /* The names of the classes, in UTF-8. */
  const char *label_file;    /* In place of those, the path of a label file of up to 512 KiB. */
  size_t mean_count;         /* An image input wants (pixel - mean) * scale: one number, or one per channel. */
  const double *mean;
  size_t scale_count;
  const double *scale;
  const char *channel_order; /* "rgb" or "bgr". */
  const char *fit;           /* "stretch", "letterbox", "center_crop" or "top_left". */
  const char *decoder;       /* Such as "yolov8". */
  uint32_t pad;              /* The gray level of the bars, from 0 to 255. */
  uint32_t has_pad;          /* Not 0 to tell a pad of 0 from none. */
} tensord_metadata;

/* The shape that a dynamic input starts from. */
typedef struct tensord_input_shape {
  const char *input; /* Its name. */
  tensord_shape shape;
} tensord_input_shape;

/* An output that becomes an input of the next run, both by name. Neither is then a port. */
typedef struct tensord_state_pair {
  const char *output;
  const char *input;
} tensord_state_pair;

/* But for `has_optimization_level` and `metadata`, the keys of [models.NAME] in the daemon's configuration. */
typedef struct tensord_compile_options {
  size_t struct_size;
  const char *device;          /* By default "auto": the first that can run the model. */
  const char *compile_mode;    /* "none", the default, "default", "reduce_overhead" or "max_autotune". */
  uint32_t batch_size;         /* Waiting runs, of any clients, that may be merged into one. By default 1. */
  uint32_t num_workers;        /* Runs of the model in progress at once. By default, one for each lane. */
  uint32_t threads;            /* For one run. By default 1. */
  uint8_t optimization_level;  /* From 0 to 3. */
  bool has_optimization_level; /* Tells level 0 from the default, which is the runtime's own. */
  bool pin_memory;
  bool mixed_precision;
  const tensord_metadata *metadata;
  size_t shape_count;
  const tensord_input_shape *shapes;
  size_t state_count;
  const tensord_state_pair *state;
} tensord_compile_options;

/* Files that the model refers to, such as ONNX external data, are sent too, if they lie in its folder. So
 * is a metadata.yaml beside it. */
TENSORD_API tensord_status tensord_compile_file(tensord_runtime *runtime, const char *path,
                                                const tensord_compile_options *options,
                                                tensord_model **model);

TENSORD_API tensord_status tensord_compile_bytes(tensord_runtime *runtime, const void *data, size_t nbytes,
                                                 const tensord_compile_options *options,
                                                 tensord_model **model);

/* A graph that is not sound gives TENSORD_INVALID_MODEL, and a message that names the tensor or operation. */
TENSORD_API tensord_status tensord_compile_graph(tensord_runtime *runtime, const tensord_graph *graph,
                                                 const tensord_compile_options *options,
                                                 tensord_model **model);

/* A model that the daemon's configuration serves. */
TENSORD_API tensord_status tensord_open_model(tensord_runtime *runtime, const char *name,
                                              tensord_model **model);

/* The same, with what you say about it on top of the configuration, for this handle alone. */
TENSORD_API tensord_status tensord_open_model_with_metadata(tensord_runtime *runtime, const char *name,
                                                            const tensord_metadata *metadata,
                                                            tensord_model **model);

/* One blob for tensord_import_model, here or on another board. Release it with free(). */
TENSORD_API tensord_status tensord_model_export(tensord_model *model, void **blob, size_t *nbytes);

/* With a NULL `device`, on the one that the model had, if that is here. */
TENSORD_API tensord_status tensord_import_model(tensord_runtime *runtime, const void *blob, size_t nbytes,
                                                const char *device, tensord_model **model);

typedef struct tensord_port {
  const char *name;
  const tensord_quantization *quantization; /* Or NULL. */
  tensord_dtype dtype;
  tensord_shape shape;         /* TENSORD_DYNAMIC where it is. A dynamic output may also change its rank. */
  tensord_shape default_shape; /* An input's until it is resized; the best guess for an output. */
  bool any_rank;               /* The model does not state this input's rank, so `shape` does not bind you. */
  bool zero_copy;              /* Whether the device's runtime itself reads or writes the shared memory. */
} tensord_port;

/* One entry point of a model. Formats without signatures have one, named "". */
typedef struct tensord_signature {
  const char *name;
  size_t input_count;
  const tensord_port *const *inputs;
  size_t output_count;
  const tensord_port *const *outputs;
  size_t optional_input_count; /* Inputs with a default. See tensord_executor_set_optional_input. */
  const tensord_port *const *optional_inputs;
} tensord_signature;

typedef struct tensord_model_info {
  const char *device;     /* The one that was chosen. */
  const char *backend;    /* What really runs it. */
  size_t signature_count; /* At least 1. The first is the default. */
  const tensord_signature *const *signatures;
  size_t label_count;
  const char *const *labels;
  /* An image input wants (pixel - mean) * scale. A count is 0 if the model does not say, 1, or one per
   * channel. */
  size_t mean_count;
  const double *mean;
  size_t scale_count;
  const double *scale;
  const char *channel_order; /* "rgb", "bgr", or "" if the model does not say. */
  size_t warning_count;
  const char *const *warnings; /* To show to the user, such as an option that had no effect. */
  uint64_t weight_bytes;
  bool stateful; /* Whether an executor keeps state from run to run. */
  const char *task;    /* "classify", "detect", "pose", "segment", or "" if it is none of these. */
  const char *decoder; /* Or "". A semantic segmenter's is "class_map". */
  const char *fit;     /* As in tensord_metadata, or "" if nothing says. A frame is then stretched. */
  uint32_t pad;
  size_t keypoint_count;             /* Of each object. */
  const char *const *keypoint_names; /* As many. One that has no name is "". */
  /* What a frame becomes. Of rank 0 if the model takes no picture, and TENSORD_DYNAMIC for a side that is
   * yours to choose. */
  tensord_shape input_shape;
  size_t picture_input; /* The index of the input that takes it. */
  bool takes_size;      /* Whether a second input takes the picture's size. Setting a frame fills that too. */
} tensord_model_info;

/* NULL if `model` is. */
TENSORD_API const tensord_model_info *tensord_model_get_info(const tensord_model *model);

/* The index of the port with this name. */
TENSORD_API tensord_status tensord_find_input(const tensord_signature *signature, const char *name,
                                              size_t *index);
TENSORD_API tensord_status tensord_find_output(const tensord_signature *signature, const char *name,
                                               size_t *index);

/* Executors that were created from it go on working. */
TENSORD_API void tensord_model_close(tensord_model *model);

/* ---- Executors ---- */

/* These have the numbers of NNRt's OH_NN_Priority. */
typedef enum tensord_priority {
  TENSORD_PRIORITY_DEFAULT = 0, /* Medium. */
  TENSORD_PRIORITY_LOW = 1,
  TENSORD_PRIORITY_MEDIUM = 2,
  TENSORD_PRIORITY_HIGH = 3
} tensord_priority;

typedef struct tensord_executor_options {
  size_t struct_size;
  tensord_priority priority;
  bool burst;            /* Send runs over a socket of the executor's own, which is quicker than ZeroMQ. */
  const char *signature; /* Its name. By default, the first. */
  tensord_executor *state_of; /* One of the same model, whose state the new one shares. */
} tensord_executor_options;

/* An executor has memory of its own for every port, and for a model with state, state of its own. */
TENSORD_API tensord_status tensord_create_executor(tensord_model *model,
                                                   const tensord_executor_options *options,
                                                   tensord_executor **executor);

/* NULL if `executor` is. */
TENSORD_API const tensord_signature *tensord_executor_get_signature(const tensord_executor *executor);

/* The input's memory, to write into. It stays valid until that input is next set. */
TENSORD_API tensord_status tensord_executor_get_input(tensord_executor *executor, size_t index,
                                                      tensord_tensor *tensor);

/* The output of the latest run, with its real shape. It stays valid until the next run starts or that output
 * is set. TENSORD_INVALID_STATE if there has been no run, or the latest failed. */
TENSORD_API tensord_status tensord_executor_get_output(tensord_executor *executor, size_t index,
                                                       tensord_tensor *tensor);

/* Copy exactly the tensor's bytes into the executor's own memory. A NULL `shape` keeps the present one. */
TENSORD_API tensord_status tensord_executor_set_input(tensord_executor *executor, size_t index,
                                                      const void *data, size_t nbytes,
                                                      const tensord_shape *shape);

/* The same for an input with a default, by its name. A NULL `shape` is that of the default, and NULL `data`
 * goes back to the default. */
TENSORD_API tensord_status tensord_executor_set_optional_input(tensord_executor *executor, const char *name,
                                                               const void *data, size_t nbytes,
                                                               const tensord_shape *shape);

/* From now on, read the input from the start of `memory`, or if that is NULL from the executor's own, which
 * grows to fit. A NULL `shape` keeps the present one. With memory, this talks to the daemon only for a new
 * largest shape. */
TENSORD_API tensord_status tensord_executor_set_input_with_memory(tensord_executor *executor, size_t index,
                                                                  tensord_memory *memory,
                                                                  const tensord_shape *shape);

/* From now on, write the output to the start of `memory`. If a dynamic output does not fit, the run fails
 * with TENSORD_BUFFER_TOO_SMALL. NULL goes back to the executor's own memory, which grows to fit. */
TENSORD_API tensord_status tensord_executor_set_output_with_memory(tensord_executor *executor, size_t index,
                                                                   tensord_memory *memory);

/* Run once. The timeout covers waiting, queueing and running. A run that timed out or was cancelled holds its
 * memory until it really ends, and the executor's next run waits for that. TENSORD_BUSY if another executor's
 * run in flight writes this run's memory, or reads what this one writes. */
TENSORD_API tensord_status tensord_executor_run(tensord_executor *executor, int timeout_ms);

/* Start a run and return. If that gives TENSORD_OK, the run is in flight until tensord_executor_wait has
 * returned its outcome, and until then the executor cannot be changed. It blocks only to register again after
 * a crash. */
TENSORD_API tensord_status tensord_executor_submit(tensord_executor *executor, int timeout_ms);

/* Wait this long for the submitted run, and return what tensord_executor_run would have. TENSORD_PENDING if
 * it is still going, and TENSORD_INVALID_STATE if none is in flight. */
TENSORD_API tensord_status tensord_executor_wait(tensord_executor *executor, int timeout_ms);

/* A descriptor for poll or an event loop: the same for the executor's life, and not yours to read or close.
 * It becomes readable when a submitted run ends, fails, times out or is cancelled, and sometimes for no
 * reason. Whenever it is, call tensord_executor_wait with a timeout of 0, which clears it. */
TENSORD_API tensord_status tensord_executor_get_fd(tensord_executor *executor, int *fd);

/* Make the run in flight, if there is one, end with TENSORD_RUN_CANCELLED. If it has not started, it never
 * will. That includes a run that is waiting for the daemon to come back. This may overlap any call but the
 * close, and a signal handler may call it. */
TENSORD_API void tensord_executor_cancel(tensord_executor *executor);

/* Put a model with state back to how it began, also for the executors that share this one's. */
TENSORD_API tensord_status tensord_executor_reset_state(tensord_executor *executor);

/* At the present input shapes: the operations of one run, two for each multiply-add, and the bytes of
 * weights, working memory and tensors. Either pointer may be NULL. */
TENSORD_API tensord_status tensord_executor_measure(tensord_executor *executor, uint64_t *flops,
                                                    uint64_t *memory_bytes);

/* Cancels any run. */
TENSORD_API void tensord_executor_close(tensord_executor *executor);

/* ---- Camera frames ---- */

typedef enum tensord_pixel_format {
  TENSORD_NV12 = 1,
  TENSORD_NV21 = 2,
  TENSORD_I420 = 3,
  TENSORD_YUYV = 4,
  TENSORD_UYVY = 5,
  TENSORD_RGB = 6,
  TENSORD_BGR = 7,
  TENSORD_RGBA = 8,
  TENSORD_BGRA = 9,
  TENSORD_GRAY = 10
} tensord_pixel_format;

typedef enum tensord_matrix { TENSORD_BT601 = 0, TENSORD_BT709 = 1 } tensord_matrix;

/* Where a picture's pixels lie in some memory. */
typedef struct tensord_frame {
  size_t struct_size;
  tensord_pixel_format format;
  uint32_t width;
  uint32_t height;
  /* Bytes from row to row, for each plane. Zeros mean no padding, and chroma that follows the first as in
   * V4L2. */
  uint32_t strides[3];
  /* Bytes from the start of the memory. If all after the first are zero, the planes follow each other. */
  uint32_t offsets[3];
  tensord_matrix matrix;
  bool full_range;
  uint8_t reserved[7];    /* Zero. */
  uint64_t also_reserved; /* Zero. */
} tensord_frame;

/* Check a frame, fill in its strides and offsets, and say how much memory it spans. Those that are filled in
 * already stay, so zero both arrays again when you change the frame's size or format. */
TENSORD_API tensord_status tensord_frame_complete(tensord_frame *frame, size_t *nbytes);

/* In pixels, end-exclusive. */
typedef struct tensord_box {
  int32_t x0, y0, x1, y1;
} tensord_box;

typedef enum tensord_fit {
  TENSORD_FIT_AUTO = 0, /* What the model says or its family expects, or else stretch. */
  TENSORD_FIT_LETTERBOX = 1,
  TENSORD_FIT_CENTER_CROP = 2,
  TENSORD_FIT_TOP_LEFT = 3, /* As a letterbox, but with the bars to the right and below. */
  TENSORD_FIT_STRETCH = 4
} tensord_fit;

typedef enum tensord_filter { TENSORD_FILTER_BILINEAR = 0, TENSORD_FILTER_AREA = 1 } tensord_filter;

typedef enum tensord_channel_order {
  TENSORD_ORDER_DEFAULT = 0, /* What the model says, or else RGB. */
  TENSORD_ORDER_RGB = 1,
  TENSORD_ORDER_BGR = 2
} tensord_channel_order;

/* How a frame becomes an input. Whatever you leave at zero is as the model wants it. */
typedef struct tensord_frame_options {
  size_t struct_size;
  const tensord_box *crop; /* By default, the whole frame. */
  tensord_fit fit;
  tensord_filter filter;
  tensord_channel_order channel_order;
  uint32_t pad; /* The gray level of a letterbox's bars, from 0 to 255. */
  /* The input gets (pixel - mean) * scale. A count is 1, one per channel, or 0 for what the model says. Where
   * nobody says either, an 8-bit input spans the range of the pixels, and a float input is refused. */
  size_t mean_count;
  const double *mean;
  size_t scale_count;
  const double *scale;
  /* For an input with a dynamic height or width. By default the present one, or at first the model's own. */
  const tensord_shape *shape;
  bool has_pad;        /* Tells a pad of 0 from the model's own. */
  uint8_t reserved[7]; /* Zero. */
} tensord_frame_options;

/* From now on, have each run fill the input from the frame in `memory`, as it is then: cropped, resized,
 * converted and normalised by the worker. It is cheap enough to call for every frame. */
TENSORD_API tensord_status tensord_executor_set_input_frame(tensord_executor *executor, size_t index,
                                                            tensord_memory *memory,
                                                            const tensord_frame *frame,
                                                            const tensord_frame_options *options);

/* Count frames that you skipped, in the daemon's statistics, with the next run. It may overlap any call but
 * the close. */
TENSORD_API void tensord_executor_report_dropped(tensord_executor *executor, uint32_t frames);

/* ---- Classes, boxes, keypoints and masks ---- */

typedef struct tensord_classification {
  const char *label; /* From the model's labels, or "". Valid until the executor is closed. */
  uint32_t index;
  float score; /* From 0 to 1. */
} tensord_classification;

typedef struct tensord_detection {
  const char *label; /* As in a classification. */
  uint32_t index;
  float score;
  tensord_box box; /* Inside the frame and not empty. In the input's pixels if the run had no frame. */
} tensord_detection;

/* The latest run's best classes, best first: at most `capacity`. Logits go through a softmax.
 * TENSORD_UNSUPPORTED_MODEL unless the outputs are one row of scores. */
TENSORD_API tensord_status tensord_executor_top_k(tensord_executor *executor, tensord_classification *classes,
                                                  size_t capacity, size_t *count);

/* The latest run's objects whose score reaches `threshold`, best first: at most `capacity`. One that a better
 * one of its class overlaps by more than `iou` is left out. 0.5 and 0.45 are usual. TENSORD_UNSUPPORTED_MODEL
 * for outputs that it cannot decode. */
TENSORD_API tensord_status tensord_executor_detections(tensord_executor *executor, double threshold,
                                                       double iou, tensord_detection *detections,
                                                       size_t capacity, size_t *count);

typedef struct tensord_keypoint {
  float x, y;  /* In the frame's pixels. One that is out of sight may lie outside the frame. */
  float score; /* From 0 to 1. */
} tensord_keypoint;

/* These two tell more about the `nth` object, from 0, of the latest tensord_executor_detections. After another
 * run they give TENSORD_INVALID_STATE. */

/* The first `capacity` of its keypoints. `count` is 0 if the model has none. */
TENSORD_API tensord_status tensord_executor_keypoints(tensord_executor *executor, size_t nth,
                                                      tensord_keypoint *keypoints, size_t capacity,
                                                      size_t *count);

/* 1 for each pixel of its box that belongs to it and 0 for the others, row by row. `nbytes` is at least the
 * box's width times its height. TENSORD_UNSUPPORTED_MODEL if the model gives no masks. */
TENSORD_API tensord_status tensord_executor_mask(tensord_executor *executor, size_t nth, uint8_t *mask,
                                                 size_t nbytes);

/* A semantic segmenter's class for each pixel of the latest run's frame, row by row, and -1 where the model did
 * not look. `capacity` is at least the frame's width times its height, or without a frame the input's. */
TENSORD_API tensord_status tensord_executor_class_map(tensord_executor *executor, int32_t *classes,
                                                      size_t capacity);

/* For reading outputs yourself: the part of the latest run's frame that the model saw, and where in the input
 * that went. Without a frame, both are the whole input. */
TENSORD_API tensord_status tensord_executor_get_placement(tensord_executor *executor, tensord_box *source,
                                                          tensord_box *target);

/* ---- The daemon's cameras ----
 *
 * A subscription has a thread for each camera, and a feed has one. They block every signal, and find their
 * camera again, for as long as it takes, after a restart of it or of the daemon.
 */

typedef enum tensord_camera_state {
  TENSORD_CAMERA_CONNECTING = 0,
  TENSORD_CAMERA_STREAMING = 1,
  TENSORD_CAMERA_ENDED = 2 /* Its file has played, or only a reload of the daemon can mend it. */
} tensord_camera_state;

/* The fields are those of `tensord status --json`. A text that does not apply is "". */
typedef struct tensord_camera {
  const char *name;
  const char *source; /* Without its password. */
  const char *model;
  const char *error; /* What is wrong now. */
  const char *last_error;
  const char *notice;
  size_t keypoint_name_count;
  const char *const *keypoint_names;
  tensord_camera_state state;
  uint32_t width, height; /* Of its latest picture. */
  uint32_t subscribers;
  uint64_t pictures, results, still, dropped, failed, events, outages;
  double rate; /* Results a second, lately. */
} tensord_camera;

typedef struct tensord_camera_list {
  size_t count;
  const tensord_camera *const *cameras;
} tensord_camera_list;

/* The cameras that this process may see. The list is yours to close. */
TENSORD_API tensord_status tensord_list_cameras(tensord_runtime *runtime, const tensord_camera_list **list);
TENSORD_API void tensord_camera_list_close(const tensord_camera_list *list);

/* What a camera's detector has found. Where a model has no labels, a label is the index in decimal. */
typedef struct tensord_object {
  tensord_detection detection;
  uint64_t track; /* It stays with the object, and no other ever gets it. */
  size_t zone_count;
  const char *const *zones; /* Those that it is in. */
  size_t class_count;
  const tensord_classification *classes; /* What the camera's second model says of it, best first. */
  size_t keypoint_count;
  const tensord_keypoint *keypoints;
  const uint8_t *mask; /* As tensord_executor_mask gives it, or NULL. */
} tensord_object;

/* What a camera made of one picture. Neither it nor its frame ever changes. */
typedef struct tensord_result {
  const char *camera;
  uint64_t sequence;
  double time;     /* When the picture was taken, in seconds since 1970. */
  double captured; /* The same moment, in seconds of CLOCK_MONOTONIC. */
  const tensord_frame *frame;
  const uint8_t *pixels; /* Read-only, and laid out as `frame` says. NULL without frames, as is `memory`. */
  tensord_memory *memory; /* The same bytes, for tensord_executor_set_input_frame. It is not yours to close. */
  size_t object_count;
  const tensord_object *const *objects; /* A detector's. */
  size_t class_count;
  const tensord_classification *classes; /* A classifier's, best first, or a segmenter's by their areas. */
  bool still; /* Nothing has moved, so the model was not run, and the answers are those of the result before. */
} tensord_result;

/* As tensord_executor_class_map, for a camera whose model is a semantic segmenter. */
TENSORD_API tensord_status tensord_result_class_map(const tensord_result *result, int32_t *classes,
                                                    size_t capacity);

typedef enum tensord_event_kind {
  TENSORD_EVENT_ONLINE = 1, /* The camera. */
  TENSORD_EVENT_OFFLINE = 2,
  TENSORD_EVENT_APPEARED = 3, /* A track. */
  TENSORD_EVENT_VANISHED = 4,
  TENSORD_EVENT_ENTERED = 5, /* A zone. */
  TENSORD_EVENT_EXITED = 6,
  TENSORD_EVENT_CROSSED = 7 /* A line. */
} tensord_event_kind;

/* Such as "crossed", or "unknown". */
TENSORD_API const char *tensord_event_kind_name(tensord_event_kind kind);

typedef struct tensord_event {
  const char *camera;
  double time;                  /* In seconds since 1970. */
  const tensord_object *object; /* As it was last seen clearly. NULL for online and offline. */
  const char *name;             /* Of the zone or the line, or "". */
  const char *direction;        /* Of a crossing in the picture: "left", "right", "up", "down", or "". */
  const uint8_t *jpeg;          /* The whole picture that `object` is of, or NULL. */
  size_t jpeg_nbytes;
  tensord_event_kind kind;
} tensord_event;

typedef struct tensord_subscribe_options {
  size_t struct_size;
  uint32_t backlog;        /* Of each camera, the newest so many results wait to be taken. By default 1. */
  uint32_t without_frames; /* Not 0 for the answers alone. */
} tensord_subscribe_options;

/* The results of the named cameras. With a `count` of 0, of all that this process may see, now or later. */
TENSORD_API tensord_status tensord_subscribe(tensord_runtime *runtime, const char *const *names, size_t count,
                                             const tensord_subscribe_options *options,
                                             tensord_subscription **subscription);

/* The same for their events, which wait in order. */
TENSORD_API tensord_status tensord_subscribe_to_events(tensord_runtime *runtime, const char *const *names,
                                                       size_t count, tensord_subscription **subscription);

/* These two wait this long for the next one, which is then yours to close, and give TENSORD_PENDING if none
 * came. Once the named cameras have all ended, they give the error of one that had any, once, and then
 * TENSORD_ENDED. You may keep any number of results: beyond five of one camera, their frames are copies. */
TENSORD_API tensord_status tensord_subscription_next_result(tensord_subscription *subscription, int timeout_ms,
                                                            const tensord_result **result);
TENSORD_API tensord_status tensord_subscription_next_event(tensord_subscription *subscription, int timeout_ms,
                                                           const tensord_event **event);
TENSORD_API void tensord_result_close(const tensord_result *result);
TENSORD_API void tensord_event_close(const tensord_event *event);

/* A descriptor for poll or an event loop: the same for the subscription's life, and not yours to read or
 * close. It is readable for as long as asking for the next would not give TENSORD_PENDING. */
TENSORD_API tensord_status tensord_subscription_get_fd(tensord_subscription *subscription, int *fd);

/* How many results were overtaken, or events were missed, because they were not taken in time. */
TENSORD_API uint64_t tensord_subscription_get_dropped(const tensord_subscription *subscription);

/* Results and events that you have taken stay as they are. */
TENSORD_API void tensord_subscription_close(tensord_subscription *subscription);

/* Deliver the pictures of a camera whose source is "program". TENSORD_BUSY if it has a feed already. */
TENSORD_API tensord_status tensord_create_feed(tensord_runtime *runtime, const char *name,
                                               const tensord_frame *frame, tensord_feed **feed);

/* Page-aligned memory to write a picture into, through its `data` alone. You may hold several, as a capture
 * queue needs. Close each, whether or not you submit it. If the camera has refused an earlier picture, or is
 * gone from the configuration, this says so, and a later call may succeed again. */
TENSORD_API tensord_status tensord_feed_acquire(tensord_feed *feed, tensord_memory **memory);

/* Hand acquired memory to the camera, and write to it no more. It never waits: while the camera is away, the
 * newest picture does. `captured` is in seconds of CLOCK_MONOTONIC, or 0 for now. `sequence`, which may be
 * NULL, gets that of its result. */
TENSORD_API tensord_status tensord_feed_submit(tensord_feed *feed, tensord_memory *memory, double captured,
                                               uint64_t *sequence);

/* Acquire, copy exactly the frame's bytes in, and submit. */
TENSORD_API tensord_status tensord_feed_put(tensord_feed *feed, const void *pixels, size_t nbytes,
                                            double captured, uint64_t *sequence);

/* The camera takes the last picture, for which this waits up to a second, and then goes offline. */
TENSORD_API void tensord_feed_close(tensord_feed *feed);

/* ---- Graphs: models built in code ----
 *
 * These calls need no daemon. They check indices, shapes and sizes, and one that fails leaves the graph as it
 * was. The daemon checks operations, attributes and the whole when the graph is compiled. Tensors are
 * numbered from 0 in the order in which they are added, and so are operations. If you have no use for that
 * number, `index` may be NULL.
 */

TENSORD_API tensord_status tensord_graph_create(tensord_graph **graph);

/* TENSORD_DYNAMIC is a size that the caller decides in an input, and that is inferred elsewhere. `name` may
 * be NULL. */
TENSORD_API tensord_status tensord_graph_add_tensor(tensord_graph *graph, tensord_dtype dtype,
                                                    const tensord_shape *shape, const char *name,
                                                    uint32_t *index);

/* Make a tensor a constant, of exactly its bytes. Once for each tensor. */
TENSORD_API tensord_status tensord_graph_set_tensor_data(tensord_graph *graph, uint32_t tensor,
                                                         const void *data, size_t nbytes);

TENSORD_API tensord_status tensord_graph_set_tensor_quantization(tensord_graph *graph, uint32_t tensor,
                                                                 const tensord_quantization *quantization);

/* The shape that a dynamic input has until it is resized. */
TENSORD_API tensord_status tensord_graph_set_default_shape(tensord_graph *graph, uint32_t tensor,
                                                           const tensord_shape *shape);

/* `op` is NNRt's name less OH_NN_OPS_, such as "CONV2D". Operations may come in any order. */
TENSORD_API tensord_status tensord_graph_add_operation(tensord_graph *graph, const char *op,
                                                       const uint32_t *inputs, size_t input_count,
                                                       const uint32_t *outputs, size_t output_count,
                                                       uint32_t *index);

/* `name` is NNRt's tag less the operation's prefix, in lower case, such as "strides". `values` holds `count`
 * numbers of any dtype but a complex one. A choice is NNRt's number for it, and a flag is 0 or 1. */
TENSORD_API tensord_status tensord_graph_set_attribute(tensord_graph *graph, uint32_t operation,
                                                       const char *name, tensord_dtype dtype,
                                                       const void *values, size_t count);

/* A choice by its name, such as "relu6". */
TENSORD_API tensord_status tensord_graph_set_text_attribute(tensord_graph *graph, uint32_t operation,
                                                            const char *name, const char *value);

/* Name the tensors that become the model's ports, in their order. Once for each graph. */
TENSORD_API tensord_status tensord_graph_specify_inputs_and_outputs(tensord_graph *graph,
                                                                    const uint32_t *inputs,
                                                                    size_t input_count,
                                                                    const uint32_t *outputs,
                                                                    size_t output_count);

/* Whether the device runs each operation. The graph compiles if all are true. `count` is the number of
 * operations. */
TENSORD_API tensord_status tensord_available_operations(tensord_runtime *runtime, const tensord_graph *graph,
                                                        const char *device, bool *supported, size_t count);

/* Models that were compiled from it go on working. */
TENSORD_API void tensord_graph_close(tensord_graph *graph);

#ifdef __cplusplus
}
#endif

#endif
