/* An LD_PRELOAD library that traces and fails file operations under the directory FAULT_ROOT.
 *
 * FAULT_CONTROL names a file that holds a `struct control`, and FAULT_TRACE the file to which records are appended.
 * Child processes share both. shim.py mirrors the enum and the two structs.
 */
#define _GNU_SOURCE
#undef _FORTIFY_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

enum call { OPEN, CREATE, LIST, STAT, READ, WRITE, TRUNCATE, SYNC, RENAME, LINK, UNLINK, MKDIR, CHMOD };

struct control {
    int64_t call_mask;     /* a bit for each `enum call` that can fail */
    int64_t countdown;     /* calls in call_mask that succeed before the first failure */
    int64_t error_number;
    int64_t is_persistent; /* whether all calls in call_mask fail after the first */
};

/* Followed in the trace by the path, the target path and the written data. */
struct record {
    int64_t call, is_injected, is_successful, argument, path_size, target_size, data_size;
};

static struct control *control;
static const char *root;
static int trace_descriptor;
static pthread_mutex_t trace_mutex = PTHREAD_MUTEX_INITIALIZER;

__attribute__((constructor)) static void initialize_shim(void) {
    int control_descriptor = open(getenv("FAULT_CONTROL"), O_RDWR);
    control = mmap(NULL, sizeof *control, PROT_READ | PROT_WRITE, MAP_SHARED, control_descriptor, 0);
    close(control_descriptor);
    trace_descriptor = open(getenv("FAULT_TRACE"), O_WRONLY | O_APPEND | O_CLOEXEC);
    root = getenv("FAULT_ROOT");
}

/* Write the absolute form of `path`, or the descriptor's own path if that is NULL. Return whether it is under root. */
static int resolve_path(int descriptor, const char *path, char *resolved) {
    ssize_t size = 0;
    if (!root) return 0;
    if (!path || path[0] != '/') {
        char link_path[32] = "/proc/self/cwd";
        if (descriptor != AT_FDCWD) sprintf(link_path, "/proc/self/fd/%d", descriptor);
        size = readlink(link_path, resolved, PATH_MAX - 1);
        if (size < 0) return 0;
    }
    snprintf(resolved + size, PATH_MAX - size, "%s%s", size && path ? "/" : "", path ? path : "");
    size = strlen(root);
    return !strncmp(resolved, root, size) && (resolved[size] == '/' || !resolved[size]);
}

static int should_fail(enum call call) {
    if (!(control->call_mask >> call & 1)) return 0;
    int64_t remaining = control->countdown--;
    return remaining == 0 || (remaining < 0 && control->is_persistent);
}

static void append_record(struct record record, char *path, char *target, const void *data) {
    record.path_size = strlen(path);
    record.target_size = strlen(target);
    struct iovec parts[] = {
        {&record, sizeof record}, {path, record.path_size}, {target, record.target_size},
        {(void *)data, record.data_size},
    };
    if (writev(trace_descriptor, parts, 4) < 0) abort();
}

/* The body of a wrapper. `argument` is evaluated after the call, and may use `result`. */
#define INTERCEPT(name, arguments, call, descriptor, path, target_descriptor, target, argument, data)       \
    static __typeof__(name) *original;                                                                      \
    char resolved[PATH_MAX], resolved_target[PATH_MAX];                                                     \
    if (!original) original = dlsym(RTLD_NEXT, #name);                                                      \
    if (!resolve_path(descriptor, path, resolved)) return original arguments;                               \
    if (call != RENAME && call != LINK) resolved_target[0] = 0;                                             \
    else resolve_path(target_descriptor, target, resolved_target);                                          \
    pthread_mutex_lock(&trace_mutex);                                                                       \
    int is_injected = should_fail(call);                                                                    \
    intptr_t failure = call == LIST ? 0 : -1;                                                               \
    /* Durability is simulated from the trace, so a real sync would only take time. */                      \
    intptr_t result = is_injected ? failure : call == SYNC ? 0 : (intptr_t)original arguments;              \
    int error_number = is_injected ? control->error_number : errno;                                         \
    int64_t data_size = call == WRITE && result > 0 ? result : 0;                                           \
    struct record record = {call, is_injected, result != failure, argument, 0, 0, data_size};               \
    append_record(record, resolved, resolved_target, data);                                                 \
    pthread_mutex_unlock(&trace_mutex);                                                                     \
    errno = error_number;                                                                                   \
    return (__typeof__(original arguments))result;

#define ON_PATH(name, arguments, call) INTERCEPT(name, arguments, call, AT_FDCWD, path, 0, NULL, 0, NULL)
#define ON_FILE(name, arguments, call, argument, data) \
    INTERCEPT(name, arguments, call, fd, NULL, 0, NULL, argument, data)
#define ON_PATHS(name, arguments, call, fd, target_fd) \
    INTERCEPT(name, arguments, call, fd, path, target_fd, target, 0, NULL)
#define ON_OPEN(name, arguments, fd)        \
    va_list optional;                       \
    va_start(optional, flags);              \
    mode_t mode = va_arg(optional, mode_t); \
    va_end(optional);                       \
    INTERCEPT(name, arguments, (flags & O_CREAT ? CREATE : OPEN), fd, path, 0, NULL, flags, NULL)

int open64(const char *path, int flags, ...) { ON_OPEN(open64, (path, flags, mode), AT_FDCWD) }
int openat64(int fd, const char *path, int flags, ...) { ON_OPEN(openat64, (fd, path, flags, mode), fd) }
DIR *opendir(const char *path) { ON_PATH(opendir, (path), LIST) }
int stat64(const char *path, struct stat64 *status) { ON_PATH(stat64, (path, status), STAT) }
ssize_t read(int fd, void *data, size_t size) { ON_FILE(read, (fd, data, size), READ, 0, NULL) }
ssize_t pread64(int fd, void *data, size_t size, off64_t offset) {
    ON_FILE(pread64, (fd, data, size, offset), READ, offset, NULL)
}
ssize_t write(int fd, const void *data, size_t size) {
    ON_FILE(write, (fd, data, size), WRITE, lseek64(fd, 0, SEEK_CUR) - data_size, data)
}
ssize_t pwrite64(int fd, const void *data, size_t size, off64_t offset) {
    ON_FILE(pwrite64, (fd, data, size, offset), WRITE, offset, data)
}
int ftruncate64(int fd, off64_t size) { ON_FILE(ftruncate64, (fd, size), TRUNCATE, size, NULL) }
int fsync(int fd) { ON_FILE(fsync, (fd), SYNC, 0, NULL) }
int fdatasync(int fd) { ON_FILE(fdatasync, (fd), SYNC, 0, NULL) }
int rename(const char *path, const char *target) { ON_PATHS(rename, (path, target), RENAME, AT_FDCWD, AT_FDCWD) }
int link(const char *path, const char *target) { ON_PATHS(link, (path, target), LINK, AT_FDCWD, AT_FDCWD) }
int linkat(int fd, const char *path, int target_fd, const char *target, int flags) {
    ON_PATHS(linkat, (fd, path, target_fd, target, flags), LINK, fd, target_fd)
}
int unlink(const char *path) { ON_PATH(unlink, (path), UNLINK) }
int unlinkat(int fd, const char *path, int flags) {
    INTERCEPT(unlinkat, (fd, path, flags), UNLINK, fd, path, 0, NULL, 0, NULL)
}
int rmdir(const char *path) { ON_PATH(rmdir, (path), UNLINK) }
int mkdir(const char *path, mode_t mode) { ON_PATH(mkdir, (path, mode), MKDIR) }
int chmod(const char *path, mode_t mode) { ON_PATH(chmod, (path, mode), CHMOD) }

/* A copy inside the kernel would hide its data from the trace. Python falls back to read and write on ENOSYS. */
ssize_t sendfile64(int output_fd, int input_fd, off64_t *offset, size_t size) {
    errno = ENOSYS;
    return -1;
}
ssize_t copy_file_range(int input_fd, off64_t *input_offset, int output_fd, off64_t *output_offset,
                        size_t size, unsigned flags) {
    errno = ENOSYS;
    return -1;
}
