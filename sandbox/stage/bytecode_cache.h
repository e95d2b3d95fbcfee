/* Keeps Python's bytecode in the chain's private home, since no call's `__pycache__` is applied.
 *
 * A part of rename_shim.c, and active only in a process that has CPython in it. Python and pytest
 * write `__pycache__/NAME.TAG.pyc.NUMBER`, and rename that. The result is copied to the cache, and
 * opened from there when the real file is missing or out of date. An entry is named by a hash of
 * its path and of its source's content, so no other version of the source finds it.
 *
 * PYTHONPYCACHEPREFIX would make Python ignore the bytecode that is installed, trust a source's
 * size and time alone, and write the cache's paths into the RECORD of each package that pip installs.
 */
#include <stdarg.h>
#include <stdint.h>
#include <sys/auxv.h>

#define CACHE "/run/fumehood/home/.bytecode_cache"
#define PYCACHE "/__pycache__"
enum { NAME_SIZE = 96, BY_TIME = 0, BY_CHECKED_HASH = 3 }; /* The last two are from PEP 552. */

extern int Py_IsInitialized(void) __attribute__((weak));

static uint64_t hashed(uint64_t hash, const void *data, size_t size) {
    for (size_t at = 0; at < size; at += 8) {
        uint64_t word = 0;
        if (size - at >= 8) memcpy(&word, (const char *)data + at, 8);
        else memcpy(&word, (const char *)data + at, size - at);
        hash = (hash ^ word) * 0x9e3779b97f4a7c15;
        hash ^= hash >> 29;
    }
    return hash + size;
}

/* Set once the process has imported py_compile, as compileall does. It then wants the real files,
 * and may compile them with other options than an import would. */
static bool compiles_by_hand;

/* For bytecode, or a draft of it: fills in `source`, and returns what follows ".pyc". Or NULL. */
static const char *source_of(const char *path, char *source) {
    const char *name = Py_IsInitialized && path ? strrchr(path, '/') : NULL;
    if (!name || name - path < (long)strlen(PYCACHE) || strlen(path) >= PATH_MAX) return NULL;
    const char *folder = name - strlen(PYCACHE), *tag = strstr(name, ".cpython-");
    const char *end = tag ? strstr(tag, ".pyc") : NULL;
    if (!end || strncmp(folder, PYCACHE, strlen(PYCACHE)) != 0) return NULL;
    if (strstr(name, "/py_compile.cpython-")) compiles_by_hand = true;
    if (compiles_by_hand) return NULL;
    snprintf(source, PATH_MAX, "%.*s%.*s.py", (int)(folder - path), path, (int)(tag - name), name);
    return end + strlen(".pyc");
}

/* Whether Python would check this bytecode against its source, and find its size and time right. */
static int fits(int bytecode, const char *source) {
    uint32_t header[4];
    struct stat status;
    if (pread(bytecode, header, sizeof header, 0) != sizeof header) return 0;
    if (header[1] != BY_TIME) return header[1] == BY_CHECKED_HASH;
    int fd = openat(AT_FDCWD, source, O_PATH | O_CLOEXEC), found = status_of(fd, "", &status) == 0;
    close(fd);
    return found && header[2] == (uint32_t)status.st_mtime && header[3] == (uint32_t)status.st_size;
}

static int name_entry(const char *path, const char *source, char *entry) {
    char block[8192];
    long size;
    unsigned long long content = 0, place = hashed(0, path, strlen(path));
    int fd = openat(AT_FDCWD, source, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    while ((size = read(fd, block, sizeof block)) > 0) content = hashed(content, block, size);
    close(fd);
    snprintf(entry, NAME_SIZE, CACHE "/%016llx%016llx", place, content);
    return size;
}

/* Calls that share the cache may have the same process ids. */
static void name_draft(const char *path, char *draft) {
    uint64_t own = hashed(getpid(), (const void *)getauxval(AT_RANDOM), 16);
    snprintf(draft, NAME_SIZE, CACHE "/%016llx", (unsigned long long)hashed(own, path, strlen(path)));
}

static int create_draft(const char *path, int flags) {
    char draft[NAME_SIZE];
    name_draft(path, draft);
    mkdirat(AT_FDCWD, CACHE, 0700);
    return openat(AT_FDCWD, draft, flags, 0600);
}

static int is_in_read_only_folder(char *source) {
    return faccessat(AT_FDCWD, dirname(source), W_OK, 0) != 0 && errno != ENOENT;
}

int open64(const char *path, int flags, ...) {
    va_list more;
    va_start(more, flags);
    int mode = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(more, int) : 0;
    va_end(more);
    int fd = openat(AT_FDCWD, with_our_truststore(path, flags), flags | O_LARGEFILE, mode);
    int error = errno, other = -1;
    if (!Py_IsInitialized || (fd < 0 && error != ENOENT && error != EROFS)) return fd;

    char source[PATH_MAX], entry[NAME_SIZE];
    const char *rest = source_of(path, source);
    if (rest && !*rest && (flags & (O_ACCMODE | O_CREAT | O_PATH)) == O_RDONLY) {
        if ((fd < 0 || !fits(fd, source)) && name_entry(path, source, entry) == 0)
            other = openat(AT_FDCWD, entry, flags);
    } else if (rest && *rest == '.' && (flags & O_CREAT) && fd < 0) {
        if (error == EROFS || is_in_read_only_folder(source)) other = create_draft(path, flags);
    }
    if (other >= 0 && fd >= 0) close(fd);
    errno = error;
    return other >= 0 ? other : fd;
}

/* Python writes no bytecode if it cannot make the folder, as in a toolchain. */
int mkdir(const char *path, mode_t mode) {
    int result = mkdirat(AT_FDCWD, path, mode);
    const char *name = result != 0 && errno == EROFS && Py_IsInitialized ? strrchr(path, '/') : NULL;
    return name && !compiles_by_hand && strcmp(name, PYCACHE) == 0 ? 0 : result;
}

static void copy_to_draft(const char *path) {
    int from = openat(AT_FDCWD, path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    int to = from < 0 ? -1 : create_draft(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC);
    long size;
    while ((size = syscall(SYS_sendfile, to, from, NULL, 1 << 30)) > 0) continue;
    char draft[NAME_SIZE];
    name_draft(path, draft);
    if (size < 0 && to >= 0) unlinkat(AT_FDCWD, draft, 0);
    close(from);
    close(to);
}

/* Called before each rename. True if `old` was only ever in the cache, so that nothing is left to do. */
static int keep_bytecode(const char *old, const char *new) {
    char source[PATH_MAX], draft[NAME_SIZE], entry[NAME_SIZE];
    const char *rest = source_of(new, source);
    if (!rest || *rest || strncmp(old, new, strlen(new)) != 0 || old[strlen(new)] != '.') return 0;
    name_draft(old, draft);
    int is_redirected = faccessat(AT_FDCWD, draft, F_OK, 0) == 0;
    if (!is_redirected) copy_to_draft(old);
    int fd = openat(AT_FDCWD, draft, O_RDONLY | O_CLOEXEC);
    int is_kept = name_entry(new, source, entry) == 0 && fits(fd, source) &&
                  plain_rename(AT_FDCWD, draft, AT_FDCWD, entry, 0) == 0;
    if (!is_kept) unlinkat(AT_FDCWD, draft, 0);
    close(fd);
    return is_redirected;
}
