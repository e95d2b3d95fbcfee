/* Byte streams over stdin and stdout. Each has a window, so a stalled one holds up no other. */
#include "init.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

static struct channel {
    uint32_t number;
    int fd;
    bool reads, writes, ending, connecting;
    size_t credit, waiting;
    char *pending;
} channels[MAX_CHANNELS];
static int used;
uint64_t input_written;

void open_channel(uint32_t number, int fd, bool reads, bool writes) {
    fcntl(fd, F_SETFL, O_NONBLOCK);
    channels[used++] = (struct channel){number, fd, reads, writes, .credit = WINDOW};
}

void await_connection(uint32_t number, int fd) {
    open_channel(number, fd, true, true);
    channels[used - 1].connecting = true;
}

static void tell_connection(struct channel *c) {
    int error = 0;
    getsockopt(c->fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    c->connecting = false;
    if (error) c->reads = c->writes = false;
    report_dialled(c->number, error);
}

bool has_room(void) { return used < MAX_CHANNELS; }

static struct channel *find(uint32_t number) {
    for (int n = 0; n < used; n++)
        if (channels[n].number == number) return &channels[n];
    return NULL;
}

/* Returns whether there may be more. */
static bool take(struct channel *c, size_t most) {
    static char block[1 << 16];
    ssize_t count = read(c->fd, block, most < sizeof block ? most : sizeof block);
    if (count > 0) {
        c->credit -= count;
        report_opened();
        send_frame(DATA, c->number, block, count);
    } else if (count == 0 || errno != EAGAIN) {
        c->reads = false;
        send_frame(END, c->number, NULL, 0);
    }
    return count > 0;
}

static void give(struct channel *c) {
    ssize_t count = c->waiting ? write(c->fd, c->pending, c->waiting) : 0;
    if (count > 0) {
        uint32_t taken = count;
        memmove(c->pending, c->pending + count, c->waiting -= count);
        input_written += c->number == INPUT ? count : 0;
        send_frame(TAKEN, c->number, &taken, sizeof taken);
    } else if (count < 0 && errno != EAGAIN) {
        c->writes = false;
        c->waiting = 0;
        send_frame(DROP, c->number, NULL, 0);
    }
    if (!c->waiting) {
        free(c->pending);
        c->pending = NULL;
        if (c->ending) {
            shutdown(c->fd, SHUT_WR);
            c->writes = false;
        }
    }
}

int poll_channels(struct pollfd *fds) {
    for (int n = 0; n < used; n++) {
        struct channel *c = &channels[n];
        if (!c->reads && !c->writes) {
            close(c->fd);
            channels[n--] = channels[--used];
            continue;
        }
        short events = (c->reads && c->credit ? POLLIN : 0) | (c->waiting ? POLLOUT : 0);
        if (c->connecting) events = POLLOUT;
        fds[n] = (struct pollfd){events ? c->fd : -1, events};
    }
    return used;
}

void serve_channels(const struct pollfd *fds, int count) {
    for (int n = 0; n < count; n++) {
        struct channel *c = &channels[n];
        if (fds[n].revents && c->connecting) tell_connection(c);
        if (fds[n].revents && c->reads && c->credit) take(c, c->credit);
        if (fds[n].revents && c->waiting) give(c);
    }
}

void channel_frame(const struct head *head, const char *data) {
    struct channel *c = find(head->number);
    uint32_t taken;
    if (!c) return;
    if (head->kind == TAKEN) {
        memcpy(&taken, data, sizeof taken);
        c->credit += taken;
    } else if (head->kind == DROP) {
        c->reads = false;
    } else if (c->writes) {
        c->ending = head->kind == END;
        c->pending = grown(c->pending, c->waiting + head->length + 1);
        memcpy(c->pending + c->waiting, data, head->length);
        c->waiting += head->length;
        give(c);
    }
}

/* What the dead command's pipes still hold goes out past the window. No pipe holds more than this,
 * and a writer in another sandbox, to which one was passed, must not keep it going. */
void drain_output(void) {
    for (uint32_t number = OUTPUT; number <= ERRORS; number++) {
        struct channel *c = find(number);
        if (c) c->credit = (1 << 20) + (1 << 16);
        while (c && c->reads && c->credit && take(c, c->credit)) {}
    }
}
