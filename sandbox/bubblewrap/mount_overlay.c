/* Mounts overlays in a namespace of its own, and then becomes bubblewrap.
 *
 *     mount_overlay (LOWER UPPER WORK TARGET)... -- PROGRAM ARGUMENT...
 *
 * bubblewrap takes no mount options, and the stage needs two. Without `volatile`, each copy-up
 * waits for the disk, and unmounting syncs the upper layer's whole file system. With `noatime`, a
 * file's access time tells whether the call made it or changed it in place.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <unistd.h>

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

int main(int count, char **words) {
    unsigned uid = geteuid(), gid = getegid();
    checked(unshare(CLONE_NEWUSER | CLONE_NEWNS), "unshare");
    write_file("/proc/self/setgroups", "deny");
    map_id("/proc/self/uid_map", uid);
    map_id("/proc/self/gid_map", gid);

    int at = 1;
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
