/* Makes renaming a folder work in the overlay stage.
 *
 * An overlay in a user namespace answers EXDEV when a folder of its lower layer is renamed.
 * Every dynamic program in the sandbox preloads this. On that error it rebuilds the folder in
 * place, entry by entry, so that it lies wholly in the upper layer, and then asks the kernel
 * again. It runs with the rights of the program, so it is no part of the boundary.
 * It uses only what every C library has long had, since an image may bring any.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define FOLDER (O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC)
#define EXCHANGE (1 << 1)

static int plain_rename(int from, const char *old, int to, const char *new, unsigned flags) {
    return syscall(SYS_renameat2, from, old, to, new, flags);
}

static int status_of(int folder, const char *name, struct stat *status) {
#ifdef SYS_newfstatat
    return syscall(SYS_newfstatat, folder, name, status, AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH);
#else
    return fstatat(folder, name, status, AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH);
#endif
}

#include "bytecode_cache.h"

static int rebuild(int parent, const char *name);

/* Moves every entry across. Returns -1 at the first that stays. */
static int move_entries(int from, int to) {
    DIR *listing = fdopendir(openat(from, ".", FOLDER));
    if (!listing) return -1;
    int result = 0;
    for (struct dirent *entry; result == 0 && (entry = readdir(listing));) {
        const char *name = entry->d_name;
        struct stat status;
        if (!strcmp(name, ".") || !strcmp(name, "..")) continue;
        if (status_of(from, name, &status) != 0) continue;
        /* Moving a folder writes to it. */
        int shut = S_ISDIR(status.st_mode) && (status.st_mode & S_IRWXU) != S_IRWXU;
        if (shut) fchmodat(from, name, status.st_mode | S_IRWXU, 0);
        result = plain_rename(from, name, to, name, 0);
        if (result != 0 && errno == EXDEV && rebuild(from, name) == 0)
            result = plain_rename(from, name, to, name, 0);
        if (shut) fchmodat(result == 0 ? to : from, name, status.st_mode & 07777, 0);
    }
    closedir(listing);
    return result;
}

static int copy_xattrs(int from, int to) {
    char names[4096], value[4096];
    long length = syscall(SYS_flistxattr, from, names, sizeof names);
    if (length < 0) return errno == EOPNOTSUPP ? 0 : -1;
    for (char *name = names; name < names + length; name += strlen(name) + 1) {
        if (strncmp(name, "user.", 5) != 0) continue;
        long size = syscall(SYS_fgetxattr, from, name, value, sizeof value);
        if (size < 0 || syscall(SYS_fsetxattr, to, name, value, size, 0) != 0) return -1;
    }
    return 0;
}

/* Replaces a folder by an equal one in the upper layer. On failure it is as it was. */
static int rebuild(int parent, const char *name) {
    struct stat status, above;
    char draft[64];
    if (status_of(parent, "", &above) != 0) return -1;
    if (status_of(parent, name, &status) != 0 || !S_ISDIR(status.st_mode))
        return -1;
    snprintf(draft, sizeof draft, ".fumehood-rename-%ld", (long)syscall(SYS_gettid));
    if (mkdirat(parent, draft, S_IRWXU) != 0) return -1;
    fchmodat(parent, name, status.st_mode | S_IRWXU, 0);
    int old = openat(parent, name, FOLDER), new = openat(parent, draft, FOLDER);
    int result = old >= 0 && new >= 0 && copy_xattrs(old, new) == 0 ? move_entries(old, new) : -1;
    if (result == 0) result = plain_rename(parent, draft, parent, name, 0);
    if (result != 0) {
        move_entries(new, old);
        unlinkat(parent, draft, AT_REMOVEDIR);
    }
    const struct timespec times[2] = {status.st_atim, status.st_mtim};
    utimensat(parent, name, times, 0);
    fchmodat(parent, name, status.st_mode & 07777, 0);
    const struct timespec times_above[2] = {above.st_atim, above.st_mtim};
    utimensat(parent, ".", times_above, 0);
    close(old);
    close(new);
    return result;
}

/* Opens the folder that holds `path`, and puts the last part of `path` into `name`. */
static int open_parent(int base, const char *path, char *name) {
    char copy[PATH_MAX];
    size_t end = snprintf(copy, sizeof copy, "%s", path);
    while (end > 1 && end < sizeof copy && copy[end - 1] == '/') copy[--end] = '\0';
    const char *slash = strrchr(copy, '/');
    snprintf(name, NAME_MAX + 1, "%.*s", NAME_MAX, slash ? slash + 1 : copy);
    return openat(base, dirname(copy), O_PATH | O_DIRECTORY | O_CLOEXEC);
}

static int rename_anyhow(int from, const char *old, int to, const char *new, unsigned flags) {
    int result = plain_rename(from, old, to, new, flags);
    if (result == 0 || errno != EXDEV) return result;

    char old_name[NAME_MAX + 1], new_name[NAME_MAX + 1];
    int old_parent = open_parent(from, old, old_name), new_parent = open_parent(to, new, new_name);
    struct stat here, there;
    if (status_of(old_parent, "", &here) == 0 && status_of(new_parent, "", &there) == 0 &&
        here.st_dev == there.st_dev) {
        rebuild(old_parent, old_name);
        if (flags & EXCHANGE) rebuild(new_parent, new_name);
    }
    close(old_parent);
    close(new_parent);
    return plain_rename(from, old, to, new, flags);
}

int renameat2(int from, const char *old, int to, const char *new, unsigned flags) {
    return rename_anyhow(from, old, to, new, flags);
}

int renameat(int from, const char *old, int to, const char *new) {
    return rename_anyhow(from, old, to, new, 0);
}

int rename(const char *old, const char *new) {
    return keep_bytecode(old, new) ? 0 : rename_anyhow(AT_FDCWD, old, AT_FDCWD, new, 0);
}
