/* A host of one thread for a compiled program, as `supple.native.abi` describes it. The script writes abi.h.
 *
 * Standard input holds the constants and then the arguments, each list after its length. A tensor is its dtype's code,
 * its rank, its sizes, its byte count and its bytes. The bytes of the result go to standard output.
 * Every argument ends where an unmapped page begins, so a vector that reads past a tail is a crash.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "abi.h"

typedef int64_t word;
typedef void kernel(word *team, word *words);
typedef void task(word *team, word *words, void *scratch, word first, word end);

word *ENTRY(word *context, word **arguments);

static void die(const char *message) {
    fprintf(stderr, "%s\n", message);
    exit(1);
}

/* Filled with NaN, so that a read of what was never written shows in the result. */
static void *poisoned(word bytes) {
    word rounded = (bytes / ALIGNMENT + 1) * ALIGNMENT;
    return memset(aligned_alloc(ALIGNMENT, rounded), 0xff, rounded);
}

static void *before_a_gap(word bytes) {
    word page = sysconf(_SC_PAGESIZE), rounded = (bytes + page - 1) / page * page;
    char *start = mmap(NULL, rounded + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED || mprotect(start + rounded, page, PROT_NONE)) die("cannot map memory");
    return start + rounded - bytes;
}

/* Two ranges, so that one of them starts in mid-loop. */
static int32_t parallel(word *team, task *run, word *words, word extent, word cycles) {
    if (extent > 1) run(team, words, (void *)team[TEAM_PRIVATE], 0, extent / 2);
    if (extent > 0) run(team, words, (void *)team[TEAM_PRIVATE], extent / 2, extent);
    return 0;
}

static int32_t poll_host(word *team) { return 0; }

static void fail(word *team, word kind, const char *template, word first, word second) { die(template); }

static int32_t launch(word *context, word *table, word count, word work, word private_bytes, word shared_bytes) {
    word team[] = {
        [TEAM_PRIVATE] = (word)poisoned(private_bytes), [TEAM_SHARED] = (word)poisoned(shared_bytes),
        [TEAM_PARALLEL] = (word)parallel, [TEAM_POLL] = (word)poll_host, [TEAM_FAIL] = (word)fail,
    };
    for (word at = 0; at < count; at++) ((kernel *)table[2 * at])(team, (word *)table[2 * at + 1]);
    return 0;
}

static word *record(word *context, word words) { return calloc(words, sizeof(word)); }

static word *storage_of(void *data, word kind) {
    word *storage = record(NULL, STORAGE_WORDS);
    storage[STORAGE_DATA] = (word)data;
    storage[STORAGE_KIND] = kind;
    return storage;
}

static word *allocate(word *context, word bytes, word kind) { return storage_of(poisoned(bytes), kind); }

static void release(word *context, word *storage) {}

static word *coerce(word *context, word *value, word tag) { return value; }

static word read_word(void) {
    word value;
    if (fread(&value, sizeof value, 1, stdin) != 1) die("the input is cut short");
    return value;
}

static word **read_tensors(void *(*place)(word bytes)) {
    word count = read_word(), **tensors = calloc(count + 1, sizeof *tensors);
    for (word at = 0; at < count; at++) {
        word dtype = read_word(), ndim = read_word(), *tensor = tensors[at] = record(NULL, TENSOR_SIZES + ndim);
        for (word axis = 0; axis < ndim; axis++) tensor[TENSOR_SIZES + axis] = read_word();
        word bytes = read_word();
        void *data = place(bytes);
        if (fread(data, 1, bytes, stdin) != (size_t)bytes) die("the input is cut short");
        tensor[TENSOR_TAG] = TAG_TENSOR;
        tensor[TENSOR_DATA] = (word)data;
        tensor[TENSOR_DTYPE] = dtype;
        tensor[TENSOR_DEVICE_TYPE] = DEVICETYPE_CPU;
        tensor[TENSOR_STORAGE] = (word)storage_of(data, STORAGEKIND_BORROWED);
        tensor[TENSOR_NDIM] = ndim;
    }
    return tensors;
}

int main(void) {
    word **constants = read_tensors(poisoned), **arguments = read_tensors(before_a_gap);
    word context[CONTEXT_ERROR_VALUES + MAX_ERROR_VALUES] = {
        [CONTEXT_VERSION] = VERSION,         [CONTEXT_LAUNCH] = (word)launch, [CONTEXT_ALLOCATE] = (word)allocate,
        [CONTEXT_RELEASE] = (word)release,   [CONTEXT_RECORD] = (word)record, [CONTEXT_COERCE] = (word)coerce,
        [CONTEXT_CONSTANTS] = (word)constants,
    };
    word *result = ENTRY(context, arguments);
    if (!result) die((const char *)context[CONTEXT_ERROR_TEMPLATE]);
    word bytes = ITEMSIZES[result[TENSOR_DTYPE]];
    for (word axis = 0; axis < result[TENSOR_NDIM]; axis++) bytes *= result[TENSOR_SIZES + axis];
    return fwrite((void *)result[TENSOR_DATA], 1, bytes, stdout) != (size_t)bytes;
}
