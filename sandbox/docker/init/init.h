/* The init process (PID 1) of a container. It is static, so any image will do.
 *
 * Its standard input and output are its only connection to fumehood, by way of the daemon. Over
 * them it carries the command's streams and its connections to the listeners, so the container needs
 * neither a network nor a file system in common with fumehood.
 *
 * Guarantees: it sends ENDED only once every other process of the container is dead; and it exits,
 * which ends the container, when its input closes. The call cannot prevent either: PID 1
 * takes no signal from inside, and this one cannot be looked into through /proc.
 */
#define _GNU_SOURCE
#include <poll.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>
#include <time.h>

/* A frame is this head, then `length` bytes. ../frames.py has the same kinds, and what each holds. */
struct head {
    uint32_t kind, number, length;
};
enum kind {
    DATA, END, DROP, TAKEN, DATAGRAM,
    LISTEN, PUT, LINK, WATCH, SHARED, OWN, FILTER, VARIABLE, ARGUMENT, RUN, SIGNAL, RESIZE, KILL,
    READY, ACCEPTED, OPENED, UNTRACKED, LIMIT, ENDED,
    DIAL, PORTS, WATCHING,
    STAT, LIST, READ, WRITE, SET_XATTR, SET_STATUS, ENTRY, XATTR, EXTENT, DONE,
    REPORT, CONTINUE, INPUT_READ,
};
enum limit { WITHIN, DISK, MEMORY, PROCESSES };
enum { INPUT, OUTPUT, ERRORS, FIRST_CONNECTION };

#define VERSION 6
#define WINDOW (1 << 18) /* What may be sent on a channel before it has been TAKEN. */
#define MAX_CHANNELS 320
#define MAX_PAYLOAD (1 << 17) /* In one frame. An attribute alone can have half of this. */

/* main.c */
void send_frame(enum kind kind, uint32_t number, const void *data, size_t length);
long must(long result, const char *what);
void *grown(void *block, size_t size);
struct list {
    char **items; /* Ends with NULL. */
    int count;
};
void append(struct list *list, const char *text);

/* channels.c */
void open_channel(uint32_t number, int fd, bool reads, bool writes);
void await_connection(uint32_t number, int fd);
bool has_room(void);
int poll_channels(struct pollfd *fds);
void serve_channels(const struct pollfd *fds, int count);
void channel_frame(const struct head *head, const char *data);
void drain_output(void);
extern uint64_t input_written;

/* opens.c */
void watch(const char *path);
void report_opened(void);
void report_watching(uint32_t number);

/* renames.c */
void listen_for_renames(void);
int renames_to_poll(void);
void serve_rename(void);
void note_child_ended(pid_t child);

/* ports.c */
void dial(uint32_t number, const char *data);
void report_dialled(uint32_t number, uint32_t error);
void report_ports(uint32_t number);

/* files.c */
bool serve_files(const struct head *head, char *data);

/* meter.c */
extern struct list shared_folders, own_folders;
void start_meter(uint64_t disk, uint64_t processes);
bool is_since_start(struct timespec moment);
enum limit passed_limit(void);
