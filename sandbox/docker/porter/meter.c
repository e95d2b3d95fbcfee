/* Telling which limit a call has passed. The container's cgroup holds memory and processes, and
 * counts the times they were hit. Disk is sampled, and so are processes where there is no cgroup.
 */
#include "porter.h"

#include <ftw.h>
#include <glob.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <time.h>

#define MAX_FOLDERS 8
#define MAX_UNLINKED 4096

struct list shared_folders; /* Others write to their file systems too. */
struct list own_folders;
static uint64_t disk_limit, process_limit, growth, written, last_used[MAX_FOLDERS];
static struct timespec began;

static uint64_t bytes_used(const char *folder) {
    struct statvfs system;
    return statvfs(folder, &system) ? 0 : (system.f_blocks - system.f_bfree) * system.f_frsize;
}

void start_meter(uint64_t disk, uint64_t processes) {
    disk_limit = disk;
    process_limit = processes;
    clock_gettime(CLOCK_REALTIME_COARSE, &began);
    for (int n = 0; n < shared_folders.count && n < MAX_FOLDERS; n++)
        last_used[n] = bytes_used(shared_folders.items[n]);
}

static bool was_hit(const char *pattern, const char *event) {
    glob_t files;
    char name[64];
    unsigned long long count;
    bool hit = false;
    if (glob(pattern, GLOB_BRACE, NULL, &files)) return false;
    FILE *file = fopen(files.gl_pathv[0], "re");
    while (file && fscanf(file, "%63s %llu", name, &count) == 2) hit |= count && !strcmp(name, event);
    if (file) fclose(file);
    globfree(&files);
    return hit;
}

static size_t count_processes(void) {
    glob_t found;
    if (glob("/proc/[0-9]*", GLOB_NOSORT, NULL, &found)) return 0;
    size_t count = found.gl_pathc - 1;
    globfree(&found);
    return count;
}

static bool has(const struct list *list, const char *path) {
    for (int n = 0; n < list->count; n++)
        if (!strcmp(list->items[n], path)) return true;
    return false;
}

static int count_file(const char *path, const struct stat *status, int type, struct FTW *where) {
    if (type == FTW_NS) return FTW_CONTINUE;
    if (where->level && (has(&shared_folders, path) || has(&own_folders, path)))
        return FTW_SKIP_SUBTREE;
    struct timespec changed = status->st_ctim;
    if (changed.tv_sec != began.tv_sec ? changed.tv_sec < began.tv_sec : changed.tv_nsec < began.tv_nsec)
        return FTW_CONTINUE;
    written += status->st_blocks * 512;
    bool is_shut = type == FTW_DNR || (type == FTW_D && !(status->st_mode & S_IXUSR));
    return is_shut ? FTW_STOP : FTW_CONTINUE;
}

/* What is held open under no name. */
static uint64_t unlinked(void) {
    static ino_t seen[MAX_UNLINKED];
    glob_t links;
    uint64_t total = 0;
    int known = 0;
    if (glob("/proc/[0-9]*/fd/*", GLOB_NOSORT, NULL, &links)) return 0;
    for (size_t n = 0; n < links.gl_pathc; n++) {
        struct stat status;
        if (stat(links.gl_pathv[n], &status) || status.st_nlink) continue;
        int place = 0;
        while (place < known && seen[place] != status.st_ino) place++;
        if (place < known) continue;
        if (known < MAX_UNLINKED) seen[known++] = status.st_ino;
        total += status.st_blocks * 512;
    }
    globfree(&links);
    return total;
}

/* Walks the call's folders only when their file systems have grown by enough. */
static bool passed_disk(void) {
    uint64_t own = 0;
    for (int n = 0; n < own_folders.count; n++) own += bytes_used(own_folders.items[n]);
    for (int n = 0; n < shared_folders.count && n < MAX_FOLDERS; n++) {
        uint64_t used = bytes_used(shared_folders.items[n]);
        growth += used > last_used[n] ? used - last_used[n] : 0;
        last_used[n] = used;
    }
    if (own + growth <= disk_limit) return false;
    written = unlinked();
    for (int n = 0; n < shared_folders.count; n++)
        if (nftw(shared_folders.items[n], count_file, 32, FTW_PHYS | FTW_ACTIONRETVAL) == FTW_STOP)
            return true; /* What cannot be measured may hold all of the growth. */
    growth = written;    /* The rest was someone else's. */
    return own + growth > disk_limit;
}

enum limit passed_limit(void) {
    if (was_hit("/sys/fs/cgroup/{memory.events,memory/memory.oom_control}", "oom_kill")) return MEMORY;
    if (process_limit && (was_hit("/sys/fs/cgroup/{,pids/}pids.events", "max") ||
                          count_processes() > process_limit))
        return PROCESSES;
    return passed_disk() ? DISK : WITHIN;
}
