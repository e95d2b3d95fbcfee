/* Tells whether any process of the sandbox waits for the command's input.
 *
 * fumehood leaves typed keys in the user's terminal until one does. The kernel shows the system call
 * of a sleeping thread, and its memory, to an ancestor. What cannot be seen counts as waiting.
 */
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/select.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <termios.h>
#include <unistd.h>

/* As in typeahead.py. */
enum { NO_READER = 'n', READS_LINE = 'r', READS_KEYS = 'k' };

struct thread {
    const char *folder; /* In /proc. */
    const struct stat *input;
};

static FILE *open_of(struct thread thread, const char *name) {
    char path[96];
    snprintf(path, sizeof path, "%s/%s", thread.folder, name);
    return fopen(path, "re");
}

static bool is_input(struct thread thread, int fd) {
    char path[96];
    struct stat status;
    snprintf(path, sizeof path, "%s/fd/%d", thread.folder, fd);
    return stat(path, &status) == 0 &&
           ((status.st_dev == thread.input->st_dev && status.st_ino == thread.input->st_ino) ||
            status.st_rdev == makedev(5, 0)); /* /dev/tty */
}

static bool read_memory(struct thread thread, unsigned long address, void *block, size_t size) {
    FILE *memory = open_of(thread, "mem");
    bool is_read = memory && pread(fileno(memory), block, size, address) == (ssize_t)size;
    if (memory) fclose(memory);
    return is_read;
}

static bool polls_input(struct thread thread, unsigned long address, unsigned long count) {
    struct pollfd fds[256];
    if (count > 256 || !read_memory(thread, address, fds, count * sizeof *fds)) return true;
    for (unsigned long n = 0; n < count; n++)
        if (fds[n].events & POLLIN && is_input(thread, fds[n].fd)) return true;
    return false;
}

static bool selects_input(struct thread thread, unsigned long count, unsigned long address) {
    fd_set fds = {0};
    if (!address) return false;
    if (count > FD_SETSIZE || !read_memory(thread, address, &fds, (count + 7) / 8)) return true;
    for (unsigned long fd = 0; fd < count; fd++)
        if (FD_ISSET(fd, &fds) && is_input(thread, fd)) return true;
    return false;
}

static bool epolls_input(struct thread thread, int epoll) {
    char name[32], row[256];
    unsigned fd, events;
    bool found = false;
    snprintf(name, sizeof name, "fdinfo/%d", epoll);
    FILE *rows = open_of(thread, name);
    while (rows && !found && fgets(row, sizeof row, rows))
        found = sscanf(row, "tfd: %u events: %x", &fd, &events) == 2 && events & POLLIN && is_input(thread, fd);
    if (rows) fclose(rows);
    return found;
}

static bool waits_for_input(struct thread thread) {
    long number;
    unsigned long first, second;
    FILE *file = open_of(thread, "syscall");
    if (!file) return errno != ENOENT;
    int count = fscanf(file, "%ld %lx %lx", &number, &first, &second);
    bool is_hidden = ferror(file) && errno != ESRCH;
    fclose(file);
    if (count != 3) return is_hidden; /* Otherwise it is running. */
    switch (number) {
    case SYS_read:
    case SYS_readv:
    case SYS_splice: return is_input(thread, first);
#ifdef SYS_poll
    case SYS_poll:
#endif
    case SYS_restart_syscall: /* A `poll` goes on as this, once it has been stopped. */
    case SYS_ppoll: return polls_input(thread, first, (unsigned)second);
#ifdef SYS_select
    case SYS_select:
#endif
    case SYS_pselect6: return selects_input(thread, (unsigned)first, second);
#ifdef SYS_epoll_wait
    case SYS_epoll_wait:
#endif
    case SYS_epoll_pwait: return epolls_input(thread, first);
    default: return false;
    }
}

/* `input` is the command's end. The asking process is the command's parent. */
static char input_use(int input) {
    struct stat status;
    struct termios mode;
    glob_t threads;
    bool is_awaited = false;
    if (tcgetattr(input, &mode) == 0 && ~mode.c_lflag & (ICANON | ECHO)) return READS_KEYS;
    /* This also makes a terminal deliver what is on its way, and wake its reader. */
    if (fstat(input, &status) != 0 || poll(&(struct pollfd){input, POLLIN}, 1, 0) != 0) return NO_READER;
    if (access("/proc/self/syscall", F_OK) != 0 || glob("/proc/[0-9]*/task/*", GLOB_NOSORT, NULL, &threads) != 0)
        return READS_KEYS;
    for (size_t n = 0; n < threads.gl_pathc && !is_awaited; n++) {
        int pid = 0;
        sscanf(threads.gl_pathv[n], "/proc/%d", &pid);
        is_awaited = pid > getpid() && waits_for_input((struct thread){threads.gl_pathv[n], &status});
    }
    globfree(&threads);
    return is_awaited ? READS_LINE : NO_READER;
}
