/* Telling which limit a call has passed. The container's cgroup holds memory and processes, and
 * counts the times they were hit. Disk is sampled, and so are the others where there is no cgroup.
 */
#include "init.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define MAX_UNLINKED 4096
#define SAMPLE_SIZE 100 /* Names in each of the call's folders. */

struct list shared_folders; /* Others write to their file systems too. */
struct list own_folders;
static int64_t disk_limit, growth, written, first_used, last_used, names_left;
static uint64_t process_limit, memory_limit;
static bool is_complete;
static struct timespec began;

/* On the file systems of these folders. Two of one size, and as full, are taken for one. */
static int64_t bytes_used(const struct list *folders) {
    struct statvfs systems[folders->count + 1];
    int64_t total = 0;
    for (int n = 0, other; n < folders->count; n++) {
        struct statvfs *system = &systems[n];
        if (statvfs(folders->items[n], system)) *system = (struct statvfs){0};
        for (other = folders == &own_folders ? n : 0; other < n; other++)
            if (systems[other].f_blocks == system->f_blocks && systems[other].f_files == system->f_files) break;
        if (other == n) total += (system->f_blocks - system->f_bfree) * system->f_frsize;
    }
    return total;
}

void start_meter(uint64_t disk, uint64_t processes) {
    disk_limit = disk;
    process_limit = processes;
    const char *memory = getenv("FUMEHOOD_SAMPLED_MEMORY");
    memory_limit = memory ? strtoull(memory, NULL, 10) : 0;
    clock_gettime(CLOCK_REALTIME_COARSE, &began);
    first_used = last_used = bytes_used(&shared_folders);
}

bool is_since_start(struct timespec moment) {
    return moment.tv_sec != began.tv_sec ? moment.tv_sec > began.tv_sec : moment.tv_nsec >= began.tv_nsec;
}

static int note_unread(const char *path, int error) {
    (void)path;
    is_complete &= error == ENOENT || error == ESRCH;
    return 0;
}

static bool find(const char *pattern, glob_t *found) {
    int result = glob(pattern, GLOB_BRACE | GLOB_NOSORT, note_unread, found);
    must(result == GLOB_NOSPACE ? -1 : 0, "measuring");
    return !result;
}

static bool was_hit(const char *pattern, const char *event) {
    glob_t files;
    char name[64];
    unsigned long long count;
    bool hit = false;
    if (!find(pattern, &files)) return false;
    FILE *file = fopen(files.gl_pathv[0], "re");
    while (file && fscanf(file, "%63s %llu", name, &count) == 2) hit |= count && !strcmp(name, event);
    if (file) fclose(file);
    globfree(&files);
    return hit;
}

static size_t count_processes(void) {
    glob_t found;
    if (!find("/proc/[0-9]*", &found)) return 0;
    size_t count = found.gl_pathc - 1;
    globfree(&found);
    return count;
}

/* The sum of a process's rows with these names, which are in KiB. -1 if they cannot be read. */
static int64_t memory_of(const char *process, const char *name, const char *anon, const char *shared) {
    char path[64], row[256];
    snprintf(path, sizeof path, "%s/%s", process, name);
    FILE *file = fopen(path, "re");
    if (!file) return -1;
    int64_t total = 0;
    while (fgets(row, sizeof row, file))
        if (!strncmp(row, anon, strlen(anon)) || !strncmp(row, shared, strlen(shared)))
            total += atoll(strchr(row, ':') + 1) * 1024;
    fclose(file);
    return total;
}

/* Resident size is quick to read, but counts a page once for each fork that shares it. */
static bool passed_memory(bool proportional) {
    glob_t found;
    uint64_t total = 0;
    if (!find("/proc/[0-9]*", &found)) return false;
    for (size_t n = 0; n < found.gl_pathc; n++) {
        const char *process = found.gl_pathv[n];
        int64_t used = proportional ? memory_of(process, "smaps_rollup", "Pss_Anon:", "Pss_Shmem:") : -1;
        if (used < 0) used = memory_of(process, "status", "RssAnon:", "RssShmem:");
        total += used > 0 ? used : 0;
    }
    globfree(&found);
    return total > memory_limit;
}

static bool has(const struct list *list, const char *path) {
    for (int n = 0; n < list->count; n++)
        if (!strcmp(list->items[n], path)) return true;
    return false;
}

static void count_file(const struct stat *status) {
    if (is_since_start(status->st_ctim)) written += status->st_blocks * 512;
    names_left--;
}

/* One folder at a time, so that depth takes no descriptors. It leaves access times alone: they
 * tell whether the call set a folder's times. Appends the folders that it finds to `pending`. */
static void count_folder(const char *path, struct list *pending) {
    int flags = O_RDONLY | O_DIRECTORY | O_NOFOLLOW, fd = open(path, flags | O_NOATIME);
    if (fd < 0 && errno == EPERM) fd = open(path, flags);
    DIR *folder = fd < 0 ? NULL : fdopendir(fd);
    if (!folder) {
        is_complete = false;
        if (fd >= 0) close(fd);
        return;
    }
    for (struct dirent *entry; names_left > 0 && (entry = readdir(folder));) {
        char below[PATH_MAX + NAME_MAX + 1];
        struct stat status;
        if (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, "..")) continue;
        snprintf(below, sizeof below, "%s/%s", path, entry->d_name);
        if (has(&shared_folders, below) || has(&own_folders, below)) continue;
        if (fstatat(fd, entry->d_name, &status, AT_SYMLINK_NOFOLLOW)) {
            is_complete = false;
            continue;
        }
        count_file(&status);
        if (S_ISDIR(status.st_mode)) append(pending, below);
    }
    closedir(folder);
}

static void count_tree(const char *top) {
    struct list pending = {0};
    for (append(&pending, top); pending.count;) {
        char *path = pending.items[--pending.count];
        if (names_left > 0) count_folder(path, &pending);
        free(path);
    }
    free(pending.items);
    is_complete &= names_left > 0;
}

/* What is held open under no name. */
static int64_t unlinked(void) {
    static ino_t seen[MAX_UNLINKED];
    glob_t links;
    int64_t total = 0;
    int known = 0;
    if (!find("/proc/[0-9]*/fd/*", &links)) return 0;
    for (size_t n = 0; n < links.gl_pathc; n++) {
        struct stat status;
        if (stat(links.gl_pathv[n], &status)) {
            note_unread(NULL, errno);
        } else if (!status.st_nlink) {
            int place = 0;
            while (place < known && seen[place] != status.st_ino) place++;
            if (place < known) continue;
            if (known < MAX_UNLINKED) seen[known++] = status.st_ino;
            total += status.st_blocks * 512;
        }
    }
    globfree(&links);
    return total;
}

static void measure(int64_t most_names) {
    is_complete = true;
    written = unlinked();
    for (int n = 0; n < shared_folders.count; n++) {
        names_left = most_names;
        count_tree(shared_folders.items[n]);
    }
}

/* Walks all of the call's folders only when their file systems have grown by enough. */
static bool passed_disk(void) {
    int64_t room = disk_limit - bytes_used(&own_folders), used = bytes_used(&shared_folders);
    growth += used > last_used ? used - last_used : 0;
    if (used != last_used) { /* What others free in the same moment hides a gain. */
        measure(SAMPLE_SIZE);
        growth = written > growth ? written : growth;
    }
    last_used = used;
    if (growth <= room) return false;
    measure(INT64_MAX);
    /* The rest was someone else's, unless it may lie in what could not be measured. */
    if (is_complete) first_used = used - written;
    growth = used - first_used > written ? used - first_used : written;
    return growth > room;
}

enum limit passed_limit(void) {
    if (was_hit("/sys/fs/cgroup/{memory.events,memory/memory.oom_control}", "oom_kill")) return MEMORY;
    if (memory_limit && passed_memory(false) && passed_memory(true)) return MEMORY;
    if (process_limit && (was_hit("/sys/fs/cgroup/{,pids/}pids.events", "max") ||
                          count_processes() > process_limit))
        return PROCESSES;
    return passed_disk() ? DISK : WITHIN;
}
