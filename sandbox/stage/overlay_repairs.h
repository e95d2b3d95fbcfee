/* Repairs two faults of an overlay in a user namespace, with ordinary calls from inside.
 *
 * It answers EXDEV when a folder of its lower layer is renamed: `rebuild` moves the folder into the
 * upper layer. And it gives a new hard link to a lower file another inode number than the old name
 * shows: `renumber` makes them equal. Both run with the command's rights, so they are no part of the
 * boundary. They use only what every C library has long had, since an image may bring any.
 */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define FOLDER (O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC)
#define EXCHANGE (1 << 1)
#define DRAFT_SIZE 64
/* As a call's unused sixth argument, it keeps the call from going to rename_server.h. */
#define DIRECT 0x66756d65L

static int plain_rename(int from, const char *old, int to, const char *new, unsigned flags) {
    return syscall(SYS_renameat2, from, old, to, new, flags, DIRECT);
}

static int plain_link(int from, const char *old, int to, const char *new, int flags) {
    return syscall(SYS_linkat, from, old, to, new, flags, DIRECT);
}

static bool is_same_file(const struct stat *one, const struct stat *other) {
    return one->st_ino == other->st_ino && one->st_dev == other->st_dev;
}

static int status_of(int folder, const char *name, struct stat *status) {
#ifdef SYS_newfstatat
    return syscall(SYS_newfstatat, folder, name, status, AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH);
#else
    return fstatat(folder, name, status, AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH);
#endif
}

static void draft_for(char *draft, const char *purpose) {
    snprintf(draft, DRAFT_SIZE, ".fumehood-%s-%ld", purpose, (long)syscall(SYS_gettid));
}

static void restore_times(int parent, const char *name, const struct stat *status) {
    utimensat(parent, name, (struct timespec[]){status->st_atim, status->st_mtim}, 0);
}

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
    char draft[DRAFT_SIZE];
    if (status_of(parent, "", &above) != 0) return -1;
    if (status_of(parent, name, &status) != 0 || !S_ISDIR(status.st_mode))
        return -1;
    draft_for(draft, "rename");
    if (mkdirat(parent, draft, S_IRWXU) != 0) return -1;
    fchmodat(parent, name, status.st_mode | S_IRWXU, 0);
    int old = openat(parent, name, FOLDER), new = openat(parent, draft, FOLDER);
    int result = old >= 0 && new >= 0 && copy_xattrs(old, new) == 0 ? move_entries(old, new) : -1;
    if (result == 0) result = plain_rename(parent, draft, parent, name, 0);
    if (result != 0) {
        move_entries(new, old);
        unlinkat(parent, draft, AT_REMOVEDIR);
    }
    restore_times(parent, name, &status);
    fchmodat(parent, name, status.st_mode & 07777, 0);
    restore_times(parent, ".", &above);
    close(old);
    close(new);
    return result;
}

/* Makes a file's name show the inode number of its copy in the upper layer, as a new link will.
 * Only a new directory entry does. For a moment the name is a symlink, so it never leads nowhere. */
static void renumber(int parent, const char *name) {
    struct stat above, old, new;
    char draft[DRAFT_SIZE], stand_in[DRAFT_SIZE];
    draft_for(draft, "link");
    draft_for(stand_in, "symlink");
    if (status_of(parent, "", &above) != 0 || plain_link(parent, name, parent, draft, 0) != 0) return;
    bool differs = status_of(parent, name, &old) == 0 && status_of(parent, draft, &new) == 0 &&
                   !is_same_file(&old, &new);
    if (differs && symlinkat(draft, parent, stand_in) == 0 &&
        plain_rename(parent, stand_in, parent, name, 0) == 0) {
        plain_rename(parent, draft, parent, name, 0);
    } else {
        unlinkat(parent, stand_in, 0);
        unlinkat(parent, draft, 0);
    }
    restore_times(parent, ".", &above);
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
