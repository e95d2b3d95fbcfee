/* Makes renames and hard links work in the overlay stage, for dynamic programs, which all preload it.
 *
 * It makes the call first, and repairs only what went wrong, so other calls cost next to nothing.
 * rename_server.h serves the programs that do not come through here. The headers below add what
 * else such programs need: bytecode, connections to any address, and Java's truststore.
 */
#define _GNU_SOURCE
#include "overlay_repairs.h"

/* A Go program may have the loader and no C library. It calls nothing here, but must still load. */
#pragma weak program_invocation_short_name

#include "../egress/connect_shim.h"
#include "../egress/truststore_shim.h"
#include "bytecode_cache.h"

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

/* The file that git has just linked, as it was before. */
static struct stat linked_by_git;

static int link_anyhow(int from, const char *old, int to, const char *new, int flags) {
    struct stat before, after;
    int error = errno;
    bool is_file = status_of(from, old, &before) == 0 && S_ISREG(before.st_mode);
    if (plain_link(from, old, to, new, flags) != 0) return -1;
    if (is_file && status_of(to, new, &after) == 0 && !is_same_file(&before, &after)) {
        char name[NAME_MAX + 1];
        int parent = open_parent(from, old, name);
        renumber(parent, name);
        close(parent);
        if (!strcmp(program_invocation_short_name, "git")) linked_by_git = before;
    }
    errno = error;
    return 0;
}

int linkat(int from, const char *old, int to, const char *new, int flags) {
    return link_anyhow(from, old, to, new, flags);
}

int link(const char *old, const char *new) { return link_anyhow(AT_FDCWD, old, AT_FDCWD, new, 0); }

#if defined __x86_64__ || defined __aarch64__ /* There, every C library has the kernel's `struct stat`. */
/* A local `git clone` links each object, and dies unless the next `lstat` shows the number that the
 * object had before. No overlay can keep that number, so this one answer is given it. */
static int lstat_anyhow(const char *path, struct stat *status) {
    int result = syscall(SYS_newfstatat, AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW);
    if (!linked_by_git.st_ino) return result;
    if (result == 0 && status->st_nlink > 1 && status->st_size == linked_by_git.st_size) {
        status->st_dev = linked_by_git.st_dev;
        status->st_ino = linked_by_git.st_ino;
    }
    linked_by_git.st_ino = 0;
    return result;
}

static int old_lstat(int version, const char *path, struct stat *status) {
    (void)version;
    return lstat_anyhow(path, status);
}

/* The names in musl, in glibc, and in glibc before 2.33. Headers may rename or inline each. */
__typeof(lstat_anyhow) as_musl __asm__("lstat") __attribute__((alias("lstat_anyhow")));
__typeof(lstat_anyhow) as_glibc __asm__("lstat64") __attribute__((alias("lstat_anyhow")));
__typeof(old_lstat) as_old_glibc __asm__("__lxstat64") __attribute__((alias("old_lstat")));
#endif
