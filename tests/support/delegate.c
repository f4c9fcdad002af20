/* A stand-in for an accelerator: a TFLite external delegate that runs float NEG operators.
 *
 * Options:
 *   device  a file. It must exist, only one holder can have it open, and each opening appends the pid to it.
 *           Removing it unplugs the accelerator: runs fail until it is opened anew.
 *   offset  is added to every result, which shows that the delegate computed it.
 * Built with -DABORT_ON_LOAD, it dies as a delegate for another release of the runtime does.
 */
#define _DEFAULT_SOURCE
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

/* As much of the runtime's binary interface as is used here. */
enum { OK = 0, FAILED = 1, FLOAT32 = 1, NEG = 59, MAX_NODES = 64 };

typedef struct { int size, items[MAX_NODES]; } List;
typedef struct { int type; float *data; List *shape; void *unused[11]; } Tensor;
typedef struct Context Context;
typedef struct Delegate Delegate;
typedef struct { List *inputs, *outputs; void *unused[6]; Delegate *delegate; } Node;

typedef struct {
    void *init, *free, *prepare;
    int (*invoke)(Context *, Node *);
    void *profiling_string;
    int32_t code;
    const char *name;
    int version;
    void *later_fields[8];
} Kernel;

struct Context {
    size_t tensor_count;
    int (*get_plan)(Context *, List **);
    Tensor *tensors;
    void *unused[4];
    int (*get_node)(Context *, int, Node **, Kernel **);
    int (*replace_nodes)(Context *, Kernel, const List *, Delegate *);
};

struct Delegate {
    void *data;
    int (*prepare)(Context *, Delegate *);
    void *later_fields[8];
    int device; /* Ours, beyond what the runtime reads. */
};

static float offset;

#ifdef ABORT_ON_LOAD
__attribute__((constructor)) static void die(void) { abort(); }
#endif

static int negate(Context *context, Node *node) {
    struct stat device;
    if (fstat(node->delegate->device, &device) || !device.st_nlink) return FAILED;
    const Tensor *input = &context->tensors[node->inputs->items[0]];
    Tensor *output = &context->tensors[node->outputs->items[0]];
    size_t count = 1;
    for (int axis = 0; axis < input->shape->size; axis++) count *= (size_t)input->shape->items[axis];
    for (size_t i = 0; i < count; i++) output->data[i] = offset - input->data[i];
    return OK;
}

static int claim_nodes(Context *context, Delegate *delegate) {
    List *plan, claimed = {0};
    context->get_plan(context, &plan);
    const int *steps = plan->items;
    for (int step = 0; step < plan->size && claimed.size < MAX_NODES; step++) {
        Node *node;
        Kernel *kernel;
        context->get_node(context, steps[step], &node, &kernel);
        if (kernel->code == NEG && context->tensors[node->inputs->items[0]].type == FLOAT32)
            claimed.items[claimed.size++] = steps[step];
    }
    const Kernel kernel = {.invoke = negate, .name = "TestAccelerator", .version = 1};
    return context->replace_nodes(context, kernel, &claimed, delegate);
}

Delegate *tflite_plugin_create_delegate(char **keys, char **values, size_t count, void (*report)(const char *)) {
    const char *path = "";
    for (size_t i = 0; i < count; i++) {
        if (!strcmp(keys[i], "device")) path = values[i];
        if (!strcmp(keys[i], "offset")) offset = strtof(values[i], NULL);
    }
    int device = open(path, O_WRONLY | O_APPEND | O_CLOEXEC);
    if (device < 0) {
        report("no accelerator is plugged in");
        return NULL;
    }
    Delegate *delegate = flock(device, LOCK_EX | LOCK_NB) ? NULL : calloc(1, sizeof *delegate);
    if (!delegate) {
        close(device);
        report("the accelerator is in use");
        return NULL;
    }
    dprintf(device, "%d\n", (int)getpid());
    *delegate = (Delegate){.prepare = claim_nodes, .device = device};
    return delegate;
}

void tflite_plugin_destroy_delegate(Delegate *delegate) {
    if (delegate) close(delegate->device);
    free(delegate);
}
