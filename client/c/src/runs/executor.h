// One set of inputs and outputs of a model. executor.c makes it, buffers.c gives it memory, run.c runs it.
#ifndef TENSORD_RUNS_EXECUTOR_H
#define TENSORD_RUNS_EXECUTOR_H

#include "answers/answers.h"
#include "memory.h"
#include "models/model.h"
#include "runs/runner.h"

// Where one port's tensor is. It holds a reference to each memory.
typedef struct {
  const tensord_port *port;
  tensord_shape shape;     // An input's present one, or an output's in the latest run.
  tensord_shape admitted;  // An input's in the largest Resize.
  tensord_memory *own;
  size_t own_offset, own_bytes;
  tensord_memory *given;  // The application's, which is used in place of `own`. Or NULL.
  tensord_memory *frame;  // What the worker fills an input's `own` from. Or NULL.
  size_t frame_bytes;
  Conversion conversion;
} PortBuffer;

// The picture of the latest run.
typedef struct {
  const tensord_port *port;  // NULL for a model without inputs.
  tensord_shape shape;
  bool from_frame;
  vision_placement placement;  // Of the frame.
  size_t detection_count;      // How many of the executor's `answers` are objects in this picture.
} Picture;

// How far the application's run has come. One run can take three records, one after another.
typedef enum {
  NO_RUN,
  SETTLING,    // Waiting for an abandoned run to end, before this one is sent.
  COMPUTING,   // Waiting for its own reply.
  COLLECTING,  // Fetching outputs that had outgrown their memory.
} Phase;

struct tensord_executor {
  // These never change.
  tensord_model *model;
  const tensord_signature *signature;
  size_t signature_index;
  const char *priority;
  bool burst;
  uint64_t state;  // The number by which the daemon knows its state, which other executors may have too.
  Runner *runner;
  size_t port_count;
  PortBuffer *outputs;  // The end of `buffers`.

  _Atomic bool shares_state;  // It never becomes false again.

  // For the holder of the runner's guard.
  PortBuffer *optional;   // Of each optional input, once any was set. One that has its default has no `port`.
  size_t optional_count;  // How many of them a run names: up to the last that is set.
  bool was_attached;
  bool resets_state;      // The next attachment puts a shared state back to how it began.
  Phase phase;
  Time deadline;
  bool has_run;
  Picture picture;
  Answers answers;
  uint64_t generation;      // Of the connection on which the runner was attached.
  uint64_t fresh_at;        // The sequence number at which the model's state was last the initial one.
  uint64_t admitted_bytes;  // Of all inputs in the largest Resize, or 0.
  bool owes_resize;         // It was attached again, and has yet to repeat that Resize.
  bool state_lost;          // And the application has yet to be told.
  uint32_t polling_pause;   // How many blocking runs have yet to go without polling.
  uint8_t *record;          // Room for any request.
  PortBuffer buffers[];     // The inputs, and then the outputs.
};

// Takes the guard. Use ENTER, which gives it back at the end of the scope.
tensord_status executor_enter(tensord_executor *executor, tensord_executor **entered);
static inline void executor_leave(tensord_executor **entered) {
  if (*entered) (*entered)->runner->guard = false;
}
#define ENTER(executor)                                    \
  SCOPED(executor_leave) tensord_executor *entered = NULL; \
  REQUIRE(executor);                                       \
  TRY(executor_enter(executor, &entered))

// The rest are for the holder of the guard.

// Refuses while a submitted run is in flight.
tensord_status executor_check_idle(const tensord_executor *executor);
tensord_status executor_check_has_run(const tensord_executor *executor);

// Registers whatever the daemon has lost of the executor, its model and its memory. No record may be out.
tensord_status executor_recover(tensord_executor *executor, Time deadline);

// Has the daemon budget for the inputs, with this one at a new shape, unless it has done so for larger ones.
tensord_status executor_admit(tensord_executor *executor, const PortBuffer *input,
                              const tensord_shape *shape);

// Gives up on the run in flight, if there is one.
void run_end(tensord_executor *executor);

// Gives all ports memory of the executor's own, in one piece.
tensord_status buffers_create(tensord_executor *executor);
void buffer_clear(PortBuffer *buffer);

// Moves to new memory of the executor's own, with room to spare if it has to grow again and again.
tensord_status buffer_grow(PortBuffer *buffer, uint64_t nbytes, Limit limit);

tensord_status buffer_check_room(const PortBuffer *buffer, const char *side, const tensord_shape *shape,
                                 size_t nbytes);
tensord_tensor buffer_view(const PortBuffer *buffer);

#endif
