/* A stand-in for an accelerator: a TFLite external delegate that runs float NEG operators.
 *
 * It has the traits of real ones. As in libedgetpu, one process can have the device open, and its delegate objects
 * share it. As in NXP's Ethos-U delegate, an object holds the buffers of one model, the last that it was given, and
 * as in Teflon it frees them only when it is destroyed. It aborts if two threads call it at once.
 *
 * Options:
 *   device     a file. It must exist, only one process can have it open, and each opening appends the pid to it.
 *              Removing it unplugs the accelerator: runs fail until it is opened anew.
 *   offset     is added to every result, which shows that the delegate computed it.
 *   brownout   a file. While it exists, a run fails as a USB transfer does in libedgetpu: a thread of its own aborts.
 *   delay_ms   is how long it takes to compile a model, and to run one.
 *   cache_dir  a folder in which it keeps each compiled model, by a name that is the same for all.
 *   max_size   is the most elements that it can compile. As in NXP's VX delegate, more fail only at the first run.
 * Built with -DABORT_ON_LOAD it dies when it is loaded, and with -DABORT_ON_USE when an interpreter uses it, as a
 * delegate for another release of the runtime does. -DEDGETPU adds libedgetpu's own interface.
 */
#define _DEFAULT_SOURCE
#include <fcntl.h>
#include <glob.h>
#include <pthread.h>
#include <stdatomic.h>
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
    /* The rest is ours, beyond what the runtime reads. */
    int device;
    float offset;
    int delay_ms;
    size_t max_size;
    char cache[512], brownout[512];
    size_t elements; /* The "compiled model": how many elements it negates. */
};

static struct { int fd, users; } opened;
static atomic_int callers;

int test_delegate_objects; /* How many exist. */

static void enter(int delay_ms) {
    if (atomic_fetch_add(&callers, 1)) abort();
    if (delay_ms) usleep(1000u * (unsigned)delay_ms);
}

static int leave(int status) {
    atomic_fetch_sub(&callers, 1);
    return status;
}

#ifdef ABORT_ON_LOAD
__attribute__((constructor)) static void die(void) { abort(); }
#endif

static size_t elements_of(const Tensor *tensor) {
    size_t count = 1;
    for (int axis = 0; axis < tensor->shape->size; axis++) count *= (size_t)tensor->shape->items[axis];
    return count;
}

static void *fail_a_transfer(void *unused) {
    (void)unused;
    abort();
}

static int negate(Context *context, Node *node) {
    const Delegate *delegate = node->delegate;
    enter(delegate->delay_ms);
    pthread_t usb;
    if (!access(delegate->brownout, F_OK) && !pthread_create(&usb, NULL, fail_a_transfer, NULL)) pthread_join(usb, NULL);
    struct stat device;
    if (fstat(delegate->device, &device) || !device.st_nlink) return leave(FAILED);
    if (delegate->max_size && delegate->elements > delegate->max_size) return leave(FAILED);
    const Tensor *input = &context->tensors[node->inputs->items[0]];
    Tensor *output = &context->tensors[node->outputs->items[0]];
    const size_t room = elements_of(input);
    for (size_t i = 0; i < room; i++) output->data[i] = i < delegate->elements ? delegate->offset - input->data[i] : 0;
    return leave(OK);
}

static void compile(Delegate *delegate, const Tensor *input) {
    delegate->elements = elements_of(input);
    FILE *file = fopen(delegate->cache, "r");
    if (file) {
        if (fscanf(file, "%zu", &delegate->elements) != 1) abort();
    } else if ((file = fopen(delegate->cache, "w"))) {
        fprintf(file, "%zu", delegate->elements);
    }
    if (file) fclose(file);
}

static int claim_nodes(Context *context, Delegate *delegate) {
#ifdef ABORT_ON_USE
    abort();
#endif
    enter(delegate->delay_ms);
    List *plan, claimed = {0};
    context->get_plan(context, &plan);
    const int *steps = plan->items;
    for (int step = 0; step < plan->size && claimed.size < MAX_NODES; step++) {
        Node *node;
        Kernel *kernel;
        context->get_node(context, steps[step], &node, &kernel);
        if (kernel->code == NEG && context->tensors[node->inputs->items[0]].type == FLOAT32) {
            claimed.items[claimed.size++] = steps[step];
            compile(delegate, &context->tensors[node->inputs->items[0]]);
        }
    }
    const Kernel kernel = {.invoke = negate, .name = "TestAccelerator", .version = 1};
    return leave(context->replace_nodes(context, kernel, &claimed, delegate));
}

/* Returns why it cannot, or NULL. */
static const char *open_device(const char *path) {
    struct stat named, held;
    if (stat(path, &named)) return "no accelerator is plugged in";
    if (!opened.users || fstat(opened.fd, &held) || held.st_ino != named.st_ino) {
        int fd = open(path, O_WRONLY | O_APPEND | O_CLOEXEC);
        if (flock(fd, LOCK_EX | LOCK_NB)) {
            close(fd);
            return "the accelerator is in use";
        }
        dprintf(fd, "%d\n", (int)getpid());
        opened.fd = fd;
        opened.users = 0;
    }
    opened.users++;
    return NULL;
}

Delegate *tflite_plugin_create_delegate(char **keys, char **values, size_t count, void (*report)(const char *)) {
    enter(0);
    const char *path = "";
    Delegate wanted = {.prepare = claim_nodes};
    for (size_t i = 0; i < count; i++) {
        if (!strcmp(keys[i], "device")) path = values[i];
        if (!strcmp(keys[i], "offset")) wanted.offset = strtof(values[i], NULL);
        if (!strcmp(keys[i], "delay_ms")) wanted.delay_ms = atoi(values[i]);
        if (!strcmp(keys[i], "max_size")) wanted.max_size = strtoul(values[i], NULL, 10);
        if (!strcmp(keys[i], "brownout")) snprintf(wanted.brownout, sizeof wanted.brownout, "%s", values[i]);
        if (!strcmp(keys[i], "cache_dir")) snprintf(wanted.cache, sizeof wanted.cache, "%s/0", values[i]);
    }
    const char *obstacle = open_device(path);
    Delegate *delegate = obstacle ? NULL : malloc(sizeof *delegate);
    if (delegate) {
        *delegate = wanted;
        delegate->device = opened.fd;
        test_delegate_objects++;
    }
    leave(OK);
    if (obstacle) report(obstacle);
    return delegate;
}

void tflite_plugin_destroy_delegate(Delegate *delegate) {
    if (!delegate) return;
    enter(0);
    if (delegate->device == opened.fd && !--opened.users) close(opened.fd);
    test_delegate_objects--;
    free(delegate);
    leave(OK);
}

#ifdef EDGETPU
/* The sticks are the files that match the pattern $STICKS, and one that was never opened has no firmware yet.
 * As libedgetpu does, this lists those without firmware first. */
typedef struct { int bus; const char *path; } Stick;
typedef struct { char *name, *value; } Option;
enum { USB = 1, MAX_STICKS = 8, MAX_OPTIONS = 8 };

Stick *edgetpu_list_devices(size_t *count) {
    struct { Stick sticks[MAX_STICKS]; char paths[MAX_STICKS][512]; } *list = malloc(sizeof *list);
    glob_t found = {0};
    glob(getenv("STICKS"), 0, NULL, &found);
    *count = 0;
    for (int has_firmware = 0; has_firmware < 2; has_firmware++) {
        for (size_t i = 0; i < found.gl_pathc; i++) {
            struct stat stick;
            if (stat(found.gl_pathv[i], &stick) || (stick.st_size > 0) != has_firmware) continue;
            list->sticks[*count] = (Stick){USB, strcpy(list->paths[*count], found.gl_pathv[i])};
            ++*count;
        }
    }
    globfree(&found);
    return list->sticks;
}

void edgetpu_free_devices(Stick *sticks) { free(sticks); }

static void ignore(const char *message) { (void)message; }

Delegate *edgetpu_create_delegate(int bus, char *path, const Option *options, size_t count) {
    char *keys[MAX_OPTIONS] = {"device"}, *values[MAX_OPTIONS] = {path};
    for (size_t i = 0; i < count; i++) keys[i + 1] = options[i].name, values[i + 1] = options[i].value;
    return bus == USB ? tflite_plugin_create_delegate(keys, values, count + 1, ignore) : NULL;
}

void edgetpu_free_delegate(Delegate *delegate) { tflite_plugin_destroy_delegate(delegate); }
#endif
