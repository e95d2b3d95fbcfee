/* Mounts overlays in a namespace of its own, and then becomes bubblewrap.
 *
 *     mount_overlay (--public|--layered|--cache FOLDER TARGET)... (LOWER UPPER WORK TARGET)... -- PROGRAM ARGUMENT...
 *
 * bubblewrap takes no mount options, and the stage needs two. Without `volatile`, each copy-up
 * waits for the disk, and unmounting syncs the upper layer's whole file system. With `noatime`, a
 * file's access time tells whether the call made it or changed it in place.
 *
 * A FOLDER of the system is mounted at TARGET with no owner, so that root too may read there only
 * what every user may, and no socket in it can be reached. That takes root, Linux 5.12 and a file
 * system with idmapped mounts. Otherwise it is bound; or with --layered put behind an overlay,
 * where its sockets are dead, and left out if that fails too.
 *
 * With --cache, FOLDER has `upper`, `work`, and up to three lower layers called 0, 1 and 2.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

/* From linux/mount.h, which older C libraries lack or cannot include beside sys/mount.h. */
enum { OPEN_TREE = 428, MOVE_MOUNT = 429, MOUNT_SETATTR = 442 };
enum { TREE_CLONE = 1, FROM_DESCRIPTOR = 4, RECURSIVE = 0x8000, IDMAPPED = 0x100000 };
enum { READ_ONLY = 1, NO_SETUID = 2, NO_DEVICES = 4 };
struct attributes { uint64_t set, clear, propagation, namespace; };

static int checked(int result, const char *step) {
    if (result < 0) {
        perror(step);
        exit(1);
    }
    return result;
}

static void write_file(const char *path, const char *text) {
    int fd = checked(open(path, O_WRONLY | O_CLOEXEC), path);
    checked(write(fd, text, strlen(text)), path);
    close(fd);
}

static void map_id(const char *path, unsigned id) {
    char line[32];
    snprintf(line, sizeof line, "%u %u 1", id, id);
    write_file(path, line);
}

/* The options name each folder by a descriptor, so that no path needs escaping. */
static int open_folder(const char *path) {
    return checked(open(path, O_PATH | O_DIRECTORY | O_CLOEXEC), path);
}

static int wait_for_kill(void *unused) {
    (void)unused;
    syscall(SYS_prctl, 1 /* PR_SET_PDEATHSIG */, SIGKILL);
    return syscall(SYS_ppoll, NULL, 0, NULL, NULL, 0);
}

/* A user namespace that maps `nobody` alone, or -1. */
static int namespace_of_nobody(void) {
    static char stack[16384] __attribute__((aligned(16)));
    const char *files[] = {"uid_map", "gid_map", "ns/user"}, map[] = "65534 65534 1";
    int fd = -1, flags = CLONE_NEWUSER | CLONE_VM | CLONE_FILES | SIGCHLD;
    int child = clone(wait_for_kill, stack + sizeof stack, flags, NULL);
    if (child < 0) return -1;
    for (int n = 0; n < 3; n++) {
        char path[64];
        snprintf(path, sizeof path, "/proc/%d/%s", child, files[n]);
        fd = open(path, (n < 2 ? O_WRONLY : O_RDONLY) | O_CLOEXEC);
        if (n < 2 && (write(fd, map, strlen(map)) < 0 || close(fd) < 0)) {
            fd = -1;
            break;
        }
    }
    kill(child, SIGKILL);
    waitpid(child, NULL, 0);
    return fd;
}

/* A detached mount of the folder in which no file is root's, or -1. */
static int without_owner(const char *folder, int namespace) {
    struct attributes wanted = {IDMAPPED | READ_ONLY | NO_SETUID | NO_DEVICES, 0, MS_PRIVATE, namespace};
    int tree = syscall(OPEN_TREE, AT_FDCWD, folder, TREE_CLONE | RECURSIVE | O_CLOEXEC);
    if (tree < 0) return -1;
    int flags = AT_EMPTY_PATH | RECURSIVE;
    if (syscall(MOUNT_SETATTR, tree, "", flags, &wanted, sizeof wanted) == 0) return tree;
    /* What is mounted further down may be of a kind that cannot be idmapped. */
    if (syscall(MOUNT_SETATTR, tree, "", AT_EMPTY_PATH, &wanted, sizeof wanted) == 0) return tree;
    return -1;
}

/* If that fails, the call has an empty cache. */
static void mount_cache(const char *folder, const char *target) {
    char options[80];
    checked(chdir(folder), folder);
    const char *lowers = access("2", F_OK) == 0 ? "0:1:2" : access("1", F_OK) == 0 ? "0:1" : "0";
    snprintf(options, sizeof options, "lowerdir=%s,upperdir=upper,workdir=work,userxattr,volatile", lowers);
    mount("overlay", target, "overlay", MS_NOATIME | MS_NOSUID | MS_NODEV, options);
    checked(chdir("/"), "/");
}

static void show(const char *how, const char *folder, const char *target, int tree) {
    if (strcmp(how, "--cache") == 0) return mount_cache(folder, target);
    if (tree >= 0 && syscall(MOVE_MOUNT, tree, "", AT_FDCWD, target, FROM_DESCRIPTOR) == 0) return;
    if (strcmp(how, "--layered") == 0) {
        char options[80];
        snprintf(options, sizeof options, "lowerdir=/proc/self/fd/%d:/proc/self/fd/%d",
                 open_folder(folder), open_folder(target));
        mount("overlay", target, "overlay", MS_RDONLY | MS_NOSUID | MS_NODEV, options);
    } else {
        checked(mount(folder, target, NULL, MS_BIND | MS_REC, NULL), folder);
    }
}

int main(int count, char **words) {
    unsigned uid = geteuid(), gid = getegid();
    int trees[count], at = 1;
    int namespace = uid == 0 && count > 1 ? namespace_of_nobody() : -1;
    for (; at + 3 < count && words[at][0] == '-' && words[at][2]; at += 3)
        trees[at] = namespace < 0 || strcmp(words[at], "--cache") == 0 ? -1 : without_owner(words[at + 1], namespace);

    checked(unshare(CLONE_NEWUSER | CLONE_NEWNS), "unshare");
    write_file("/proc/self/setgroups", "deny");
    map_id("/proc/self/uid_map", uid);
    map_id("/proc/self/gid_map", gid);

    for (int n = 1; n < at; n += 3) show(words[n], words[n + 1], words[n + 2], trees[n]);
    for (; at + 4 < count && strcmp(words[at], "--") != 0; at += 4) {
        char options[160];
        int lower = open_folder(words[at]), upper = open_folder(words[at + 1]);
        int work = open_folder(words[at + 2]);
        snprintf(options, sizeof options,
                 "lowerdir=/proc/self/fd/%d,upperdir=/proc/self/fd/%d,workdir=/proc/self/fd/%d,"
                 "userxattr,volatile", lower, upper, work);
        unsigned long flags = MS_NOATIME | MS_NOSUID | MS_NODEV;
        checked(mount("overlay", words[at + 3], "overlay", flags, options), "mount an overlay");
        /* An overlay that cannot use its work folder is mounted read-only, with no error. */
        checked(access(words[at + 3], W_OK), "write to the overlay");
    }
    if (at + 1 >= count) return 0; /* It was only asked whether it can get this far. */
    return checked(execv(words[at + 1], words + at + 1), words[at + 1]);
}
