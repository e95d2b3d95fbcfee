/* The main loop: handles fumehood's frames, and runs the container's one command. */
#include "init.h"

#include "../../egress/channel_client.h"
#include "../../process/input_use.h"
#include "../../process/job.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MAX_LISTENERS 200
#define SAMPLE_MS 50
enum { PTY = 1, MERGED = 2, LINGERS = 4, BACKGROUND = 8, NO_INPUT = 16 };
enum { NOT_FOUND = 1, LEFT_RUNNING = 2, NO_CWD = 4 };
enum { CONTROL, CHILDREN, RENAMES, FIRST_LISTENER };

static int listeners[MAX_LISTENERS], listener_count, dns_socket = -1; /* `dns_socket` is the one listener for datagrams. */
static int terminal = -1, input = -1, missing = -1;
static struct list arguments, variables;
static struct winsize size;
static pid_t command;
static bool lingers; /* After a command that succeeded, it waits for what that has left behind. */

long must(long result, const char *what) {
    if (result >= 0) return result;
    fprintf(stderr, "%s: %s\n", what, strerror(errno));
    _exit(125);
}

void *grown(void *block, size_t length) {
    void *result = realloc(block, length);
    must(result ? 0 : -1, "memory");
    return result;
}

void append(struct list *list, const char *text) {
    list->items = grown(list->items, (list->count + 2) * sizeof(char *));
    list->items[list->count++] = strcpy(grown(NULL, strlen(text) + 1), text);
    list->items[list->count] = NULL;
}

static void write_all(int fd, const char *data, size_t length) {
    for (size_t done = 0; done < length;) done += must(write(fd, data + done, length - done), "write");
}

void send_frame(enum kind kind, uint32_t number, const void *data, size_t length) {
    static char frame[sizeof(struct head) + MAX_PAYLOAD];
    memcpy(frame, &(struct head){kind, number, length}, sizeof(struct head));
    if (length) memcpy(frame + sizeof(struct head), data, length);
    write_all(STDOUT_FILENO, frame, sizeof(struct head) + length);
}

static void read_all(void *block, size_t length) {
    for (size_t done = 0, count; done < length; done += count)
        if (!(count = must(read(STDIN_FILENO, (char *)block + done, length - done), "read"))) _exit(0);
}

static void open_listener(int type, const char *address) {
    struct sockaddr_in place = {.sin_family = AF_INET};
    memcpy(&place.sin_addr, address, 4);
    memcpy(&place.sin_port, address + 4, 2);
    int listener = must(socket(AF_INET, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "socket");
    must(bind(listener, (struct sockaddr *)&place, sizeof place), "bind");
    if (type == SOCK_STREAM) must(listen(listener, 1024), "listen");
    else dns_socket = listener;
    listeners[listener_count++] = listener;
}

static void serve_listener(int index) {
    static uint32_t next = FIRST_CONNECTION;
    struct {
        struct sockaddr_in sender;
        char query[4096];
    } datagram;
    socklen_t length = sizeof datagram.sender;
    if (listeners[index] == dns_socket) {
        ssize_t count = recvfrom(dns_socket, datagram.query, sizeof datagram.query, 0,
                                 (struct sockaddr *)&datagram.sender, &length);
        if (count > 0) send_frame(DATAGRAM, 0, &datagram, sizeof datagram.sender + count);
    } else if (has_room()) {
        int connection = accept4(listeners[index], NULL, NULL, SOCK_CLOEXEC);
        if (connection < 0) return;
        setsockopt(connection, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
        open_channel(next, connection, true, true);
        struct sockaddr_in local = {0};
        getsockname(connection, (struct sockaddr *)&local, &length);
        send_frame(ACCEPTED, next++, (uint32_t[]){index, local.sin_addr.s_addr}, 2 * sizeof(uint32_t));
    }
}

static void make_parents(char *path) {
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0755);
    }
}

static void put(char *path, const char *content, size_t length) {
    make_parents(path);
    int fd = must(open(path, O_WRONLY | O_CREAT | O_EXCL, 0555), path);
    write_all(fd, content, length);
    close(fd);
}

static void become_command(const int stdio[3], int tell_missing, bool in_foreground) {
    sigset_t none;
    for (int fd = 0; fd < 3; fd++) dup2(stdio[fd], fd);
    start_job(terminal < 0 ? -1 : STDIN_FILENO, in_foreground);
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    signal(SIGPIPE, SIG_DFL);
    signal(SIGTTOU, SIG_DFL);
    environ = variables.items;
    if (getenv("PWD") && chdir(getenv("PWD"))) {
        write_all(tell_missing, "W", 1);
        _exit(125);
    }
    if (!strcmp(arguments.items[0], "/bin/bash") && access("/bin/bash", X_OK)) arguments.items[0] = "/bin/sh";
    execvp(arguments.items[0], arguments.items);
    int status = errno == ENOENT ? 127 : 126;
    if (errno == ENOENT) write_all(tell_missing, "N", 1);
    else perror(arguments.items[0]);
    _exit(status);
}

static int pipe_for(uint32_t channel) {
    int ends[2];
    must(pipe2(ends, O_CLOEXEC), "pipe");
    open_channel(channel, ends[channel == INPUT], channel != INPUT, channel == INPUT);
    return ends[channel != INPUT];
}

static void run(uint32_t flags, const char *data) {
    uint64_t limits[2];
    int stdio[3], told[2];
    lingers = flags & LINGERS;
    memcpy(limits, data, sizeof limits);
    must(chdir(data + sizeof limits), "the workspace");
    setsid();
    if (flags & PTY) {
        terminal = must(posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC), "pty");
        must(unlockpt(terminal), "pty");
        ioctl(terminal, TIOCSWINSZ, &size);
        stdio[0] = stdio[1] = must(open(ptsname(terminal), O_RDWR | O_NOCTTY | O_CLOEXEC), "pty");
        ioctl(stdio[0], TIOCSCTTY, 0);
        open_channel(INPUT, fcntl(terminal, F_DUPFD_CLOEXEC, 0), false, true);
        open_channel(OUTPUT, fcntl(terminal, F_DUPFD_CLOEXEC, 0), true, false);
    } else {
        stdio[0] = pipe_for(INPUT);
        stdio[1] = pipe_for(OUTPUT);
    }
    input = stdio[0];
    stdio[2] = flags & MERGED ? stdio[1] : pipe_for(ERRORS);
    must(pipe2(told, O_CLOEXEC | O_NONBLOCK), "pipe");
    missing = told[0];
    start_meter(limits[0], limits[1]);
    listen_for_renames();
    if (!(command = must(fork(), "fork"))) {
        if (flags & NO_INPUT) stdio[0] = must(open("/dev/null", O_RDONLY | O_CLOEXEC), "/dev/null");
        become_command(stdio, told[1], !(flags & BACKGROUND));
    }
    setpgid(command, command);
    if (stdio[1] != input) close(stdio[1]);
    if (!(flags & MERGED)) close(stdio[2]);
}

/* Returns the frame's data, with a NUL after it. That lasts until the next frame. */
static char *next_frame(struct head *head) {
    static char *data;
    read_all(head, sizeof *head);
    read_all(data = grown(data, head->length + 1), head->length);
    data[head->length] = '\0';
    return data;
}

static int its_status = -1; /* The command's. With 0, a server's other processes are left. */

/* They need not be in the terminal's foreground group. */
static bool interrupts_leftovers(const struct head *head, const char *data) {
    bool is_typed = terminal >= 0 && head->kind == DATA && head->number == INPUT;
    bool is_ending = head->kind == SIGNAL && asks_to_end(head->number);
    return its_status == 0 && (is_typed ? !!memchr(data, '\3', head->length) : is_ending);
}

static void handle_frame(void) {
    struct head head;
    char *data = next_frame(&head);
    if (serve_files(&head, data)) return;
    size_t name = strlen(data) + 1;
    pid_t group = terminal < 0 ? command : tcgetpgrp(terminal);
    if (interrupts_leftovers(&head, data)) kill(-1, SIGTERM);
    switch (head.kind) {
    case LISTEN: open_listener(head.number, data); break;
    case PUT: put(data, data + name, head.length - name); break;
    case LINK: make_parents(data); (void)!symlink(data + name, data); break;
    case WATCH: watch(data); break;
    case SHARED: append(&shared_folders, data); break;
    case OWN: append(&own_folders, data); break;
    case FILTER:
        must(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "no new privileges");
        must(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER,
                   &(struct sock_fprog){head.length / sizeof(struct sock_filter), (void *)data}),
             "seccomp");
        break;
    case VARIABLE: append(&variables, data); break;
    case ARGUMENT: append(&arguments, data); break;
    case READY: send_frame(READY, VERSION, NULL, 0); break;
    case DIAL: dial(head.number, data); break;
    case PORTS: report_opened(); report_ports(head.number); break;
    case WATCHING: report_watching(head.number); break;
    case RUN: run(head.number, data); break;
    case SIGNAL: if (command) kill(group > 1 ? -group : -command, head.number); break;
    case REPORT: send_frame(REPORT, input_use(input), NULL, 0); break;
    case CONTINUE: if (command) continue_job(command, terminal, head.number); break;
    case RESIZE: memcpy(&size, data, 4); ioctl(terminal, TIOCSWINSZ, &size); break;
    case KILL: kill(-1, SIGKILL); break;
    case DATAGRAM:
        sendto(dns_socket, data + sizeof(struct sockaddr_in), head.length - sizeof(struct sockaddr_in), 0,
               (struct sockaddr *)data, sizeof(struct sockaddr_in));
        break;
    default: channel_frame(&head, data);
    }
}

/* Tells how much of its input the command has read. Returns how soon that is worth another look. */
static int report_input(void) {
    static uint64_t told, written;
    static int wait = SAMPLE_MS;
    int unread = 0;
    if (terminal >= 0 || told == input_written || ioctl(input, FIONREAD, &unread) != 0) return SAMPLE_MS;
    uint64_t taken = (uint64_t)unread < input_written ? input_written - unread : 0;
    wait = taken > told || written != input_written ? 1 : wait * 2 < SAMPLE_MS ? wait * 2 : SAMPLE_MS;
    written = input_written;
    if (taken > told) {
        told = taken;
        send_frame(INPUT_READ, 0, &told, sizeof told);
    }
    return wait;
}

static void end(int status) {
    char byte;
    uint64_t flags = read(missing, &byte, 1) != 1 ? 0 : byte == 'W' ? NO_CWD : NOT_FOUND;
    if (kill(-1, 0) == 0) flags |= LEFT_RUNNING;
    do kill(-1, SIGKILL); /* Every orphan becomes our child, so with none left, nothing lives. */
    while (waitpid(-1, NULL, __WALL) > 0 || errno != ECHILD);
    drain_output();
    report_opened();
    enum limit limit = passed_limit();
    if (limit) send_frame(LIMIT, limit, NULL, 0);
    report_input();
    send_frame(ENDED, WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status), &flags, sizeof flags);
    for (struct head head;;) serve_files(&head, next_frame(&head)); /* Until the input closes. */
}

static void reap(int children) {
    struct signalfd_siginfo told;
    int status;
    pid_t child;
    (void)!read(children, &told, sizeof told);
    while ((child = waitpid(-1, &status, WNOHANG | WUNTRACED | __WALL)) > 0) {
        if (!WIFSTOPPED(status)) note_child_ended(child);
        if (child != command || its_status >= 0) continue;
        if (WIFSTOPPED(status)) send_frame(REPORT, WSTOPSIG(status), NULL, 0);
        else its_status = status;
    }
    if (its_status > 0 || (its_status == 0 && (!lingers || child < 0))) end(its_status);
}

static long milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

int main(int count, char **words) {
    static struct pollfd fds[FIRST_LISTENER + MAX_LISTENERS + MAX_CHANNELS];
    sigset_t child_ends;
    if (is_channel(count, words)) return run_channel(words);
    errno = EPERM;
    must(getpid() == 1 ? prctl(PR_SET_DUMPABLE, 0) : -1, "becoming the first process");
    signal(SIGPIPE, SIG_IGN);
    signal(SIGTTOU, SIG_IGN);
    sigemptyset(&child_ends);
    sigaddset(&child_ends, SIGCHLD);
    sigprocmask(SIG_BLOCK, &child_ends, NULL);
    fds[CONTROL] = (struct pollfd){STDIN_FILENO, POLLIN};
    fds[CHILDREN] = (struct pollfd){must(signalfd(-1, &child_ends, SFD_CLOEXEC), "signalfd"), POLLIN};
    for (long sampled = 0;;) {
        int wait = command ? report_input() : -1;
        fds[RENAMES] = (struct pollfd){renames_to_poll(), POLLIN};
        for (int n = 0; n < listener_count; n++)
            fds[FIRST_LISTENER + n] = (struct pollfd){has_room() ? listeners[n] : -1, POLLIN};
        int known_listeners = listener_count, count = poll_channels(fds + FIRST_LISTENER + listener_count);
        must(TEMP_FAILURE_RETRY(poll(fds, FIRST_LISTENER + listener_count + count, wait)), "poll");
        serve_channels(fds + FIRST_LISTENER + known_listeners, count);
        for (int n = 0; n < known_listeners; n++)
            if (fds[FIRST_LISTENER + n].revents) serve_listener(n);
        if (fds[CONTROL].revents) handle_frame();
        if (fds[RENAMES].revents & POLLIN) serve_rename();
        if (fds[CHILDREN].revents) reap(fds[CHILDREN].fd);
        if (!command || !sampled) {
            sampled = command ? milliseconds() : 0;
        } else if (milliseconds() - sampled >= SAMPLE_MS) {
            report_opened();
            enum limit limit = passed_limit();
            if (limit) {
                send_frame(LIMIT, limit, NULL, 0);
                kill(-1, SIGKILL);
            }
            sampled = milliseconds();
        }
    }
}
