/* Reading and writing the container's files, while no process of the call is alive.
 *
 * Docker's archives have no holes, and those that it sends have neither attributes nor parts of
 * a second. Every request is about one path, so no tree is too deep for the descriptors.
 */
#include "init.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/limits.h>
#include <linux/magic.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <sys/xattr.h>
#include <unistd.h>

#define PIECE (1 << 16)
enum { SINCE_RUN = 1, IN_MEMORY = 2 };

static char reply[MAX_PAYLOAD];
static struct {
    size_t length;
    mode_t mode;
} opened_up[PATH_MAX];
static int opened_count;

/* Gives the owner what `need` asks of a path, and the way to it. We have no capabilities. */
static void open_up(char *path, int need) {
    if (!access(path, need) || errno != EACCES) return;
    for (size_t length = 1, whole = strlen(path); length <= whole; length++) {
        char next = path[length];
        struct stat status;
        if (next && next != '/') continue;
        path[length] = '\0';
        if (access(path, next ? X_OK : need) && !lstat(path, &status) && !S_ISLNK(status.st_mode) &&
            !chmod(path, status.st_mode | S_IRWXU)) {
            opened_up[opened_count].length = length;
            opened_up[opened_count++].mode = status.st_mode;
        }
        path[length] = next;
    }
}

static void restore_modes(char *path) {
    while (opened_count) {
        path[opened_up[--opened_count].length] = '\0';
        chmod(path, opened_up[opened_count].mode);
    }
}

/* Closes a descriptor, and returns the result of what was done with it. */
static int closing(int fd, int result) {
    int error = errno;
    close(fd);
    errno = error;
    return result;
}

static int tell_entry(int folder, const char *name, uint32_t flags) {
    struct stat s;
    if (fstatat(folder, name, &s, AT_SYMLINK_NOFOLLOW)) return -1;
    int64_t facts[] = {s.st_dev, s.st_ino, s.st_mode, s.st_size, s.st_blocks,
                       s.st_atim.tv_sec, s.st_atim.tv_nsec, s.st_mtim.tv_sec, s.st_mtim.tv_nsec,
                       s.st_ctim.tv_sec, s.st_ctim.tv_nsec};
    char *target = stpcpy(mempcpy(reply, facts, sizeof facts), name) + 1;
    ssize_t length = S_ISLNK(s.st_mode) ? readlinkat(folder, name, target, PATH_MAX) : 0;
    if (length < 0) return -1;
    send_frame(ENTRY, flags | (is_since_start(s.st_ctim) ? SINCE_RUN : 0), reply, target + length - reply);
    return 0;
}

static int open_to_read(char *path, int need, int flags) {
    open_up(path, need);
    flags |= O_RDONLY | O_NOFOLLOW | O_NONBLOCK;
    int fd = open(path, flags | O_NOATIME);
    return fd < 0 && errno == EPERM ? open(path, flags) : fd;
}

static int list_folder(char *path, uint32_t most) {
    struct statfs system;
    int fd = open_to_read(path, R_OK | X_OK, O_DIRECTORY), result = 0;
    if (fd < 0) return -1;
    DIR *folder = fstatfs(fd, &system) ? NULL : fdopendir(fd);
    if (!folder) return closing(fd, -1);
    for (uint32_t count = 0; !result && (!most || count < most);) {
        errno = 0;
        struct dirent *entry = readdir(folder);
        if (!entry) {
            result = errno ? -1 : 0;
            break;
        }
        if (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, "..")) continue;
        result = tell_entry(fd, entry->d_name, system.f_type == TMPFS_MAGIC ? IN_MEMORY : 0);
        count++;
    }
    int error = errno;
    closedir(folder);
    errno = error;
    return result;
}

static int tell_xattrs(int fd) {
    static char names[XATTR_LIST_MAX];
    ssize_t length = flistxattr(fd, names, sizeof names);
    if (length < 0) return errno == ENOTSUP ? 0 : -1;
    for (char *name = names; name < names + length; name += strlen(name) + 1) {
        if (strncmp(name, "user.", 5)) continue;
        char *value = stpcpy(reply, name) + 1;
        ssize_t size = fgetxattr(fd, name, value, XATTR_SIZE_MAX);
        if (size < 0) return -1;
        send_frame(XATTR, 0, reply, value + size - reply);
    }
    return 0;
}

static int tell_extents(int fd) {
    for (int64_t offset = 0, end; (offset = lseek(fd, offset, SEEK_DATA)) >= 0;) {
        if ((end = lseek(fd, offset, SEEK_HOLE)) < 0) return -1;
        for (ssize_t count; offset < end; offset += count) {
            char *data = mempcpy(reply, &offset, sizeof offset);
            count = pread(fd, data, end - offset < PIECE ? end - offset : PIECE, offset);
            if (count <= 0) return count;
            send_frame(EXTENT, 0, reply, sizeof offset + count);
        }
    }
    return errno == ENXIO ? 0 : -1;
}

static int read_file(char *path) {
    struct stat status;
    int fd = open_to_read(path, R_OK, 0);
    if (fd < 0) return -1;
    if (fstat(fd, &status) || tell_xattrs(fd)) return closing(fd, -1);
    return closing(fd, S_ISREG(status.st_mode) ? tell_extents(fd) : 0);
}

static int write_file(char *path, const char *data, const char *end) {
    int64_t offset;
    memcpy(&offset, data, sizeof offset);
    open_up(path, W_OK);
    int fd = open(path, O_WRONLY | O_NOFOLLOW);
    if (fd < 0) return -1;
    for (data += sizeof offset; data < end;) {
        ssize_t count = pwrite(fd, data, end - data, offset);
        if (count < 0) return closing(fd, -1);
        data += count;
        offset += count;
    }
    return closing(fd, 0);
}

static int set_xattr(char *path, const char *name, const char *end) {
    const char *value = name + strlen(name) + 1;
    open_up(path, W_OK);
    return lsetxattr(path, name, value, end - value, 0);
}

static int set_status(char *path, const char *data) {
    struct {
        int64_t mode, size, atime, atime_ns, mtime, mtime_ns;
    } wanted;
    memcpy(&wanted, data, sizeof wanted);
    open_up(path, S_ISREG(wanted.mode) ? W_OK : F_OK);
    /* Writing has cleared any setuid bit. */
    if (S_ISREG(wanted.mode) && (truncate(path, wanted.size) || chmod(path, wanted.mode))) return -1;
    struct timespec times[] = {{wanted.atime, wanted.atime_ns}, {wanted.mtime, wanted.mtime_ns}};
    return utimensat(AT_FDCWD, path, times, AT_SYMLINK_NOFOLLOW);
}

/* Returns whether the frame was a request about files. */
bool serve_files(const struct head *head, char *path) {
    if (head->kind < STAT || head->kind > SET_STATUS) return false;
    const char *rest = path + strlen(path) + 1, *end = path + head->length;
    int result = -1;
    errno = ENAMETOOLONG;
    switch (strlen(path) < PATH_MAX ? head->kind : DONE) {
    case STAT: result = tell_entry(AT_FDCWD, path, 0); break;
    case LIST: result = list_folder(path, head->number); break;
    case READ: result = read_file(path); break;
    case WRITE: result = write_file(path, rest, end); break;
    case SET_XATTR: result = set_xattr(path, rest, end); break;
    case SET_STATUS: result = set_status(path, rest); break;
    }
    uint32_t error = result ? errno : 0;
    restore_modes(path);
    send_frame(DONE, error, NULL, 0);
    return true;
}
