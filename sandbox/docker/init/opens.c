/* Reports the files that the command opens. ../../view/opens.py does the same for bubblewrap. */
#include "init.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

static int inotify = -1, *watches, watch_count;

void watch(const char *path) {
    if (inotify < 0) inotify = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
    watches = grown(watches, (watch_count + 1) * sizeof *watches);
    watches[watch_count] = inotify_add_watch(inotify, path, IN_OPEN | IN_MOVED_FROM | IN_DONT_FOLLOW);
    if (watches[watch_count] < 0) send_frame(UNTRACKED, watch_count, NULL, 0);
    watch_count++;
}

static void report(const struct inotify_event *event) {
    bool is_open = event->mask & (IN_OPEN | IN_MOVED_FROM) && !(event->mask & IN_ISDIR);
    for (int n = 0; n < watch_count; n++) {
        if (event->mask & IN_Q_OVERFLOW) send_frame(UNTRACKED, n, NULL, 0);
        else if (is_open && watches[n] == event->wd) send_frame(OPENED, n, event->name, strnlen(event->name, event->len));
    }
}

static bool has_watch(const char *pid, const char *device) {
    char path[600], row[256];
    bool found = false;
    snprintf(path, sizeof path, "/proc/%s/fdinfo", pid);
    DIR *fds = opendir(path);
    for (struct dirent *fd; fds && !found && (fd = readdir(fds));) {
        snprintf(path, sizeof path, "/proc/%s/fdinfo/%s", pid, fd->d_name);
        FILE *facts = fopen(path, "re");
        while (facts && !found && fgets(row, sizeof row, facts))
            found = !strncmp(row, "inotify ", 8) && strstr(row, device);
        if (facts) fclose(facts);
    }
    if (fds) closedir(fds);
    return found;
}

/* Whether a process of the command watches the workspace, which is the current folder. */
void report_watching(uint32_t number) {
    struct stat here = {0};
    char device[32];
    uint32_t found = 0;
    stat(".", &here);
    snprintf(device, sizeof device, " sdev:%x ", major(here.st_dev) << 20 | minor(here.st_dev));
    DIR *proc = opendir("/proc");
    for (struct dirent *each; proc && !found && (each = readdir(proc));)
        found = atoi(each->d_name) > 1 && has_watch(each->d_name, device);
    if (proc) closedir(proc);
    send_frame(WATCHING, number, &found, sizeof found);
}

/* Only what is queued now, so that a flood of later events cannot keep this going. */
void report_opened(void) {
    static char *block;
    int size = 0;
    if (inotify < 0 || ioctl(inotify, FIONREAD, &size) || !size) return;
    ssize_t count = must(read(inotify, block = grown(block, size), size), "inotify");
    for (ssize_t place = 0; place < count;) {
        const struct inotify_event *event = (const void *)(block + place);
        report(event);
        place += sizeof *event + event->len;
    }
}
