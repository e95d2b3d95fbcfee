/* The sandbox's end of a channel to fumehood. channel.py has the other end, and the protocol.
 *
 *     /run/fumehood/channel NAME [ARGUMENT...]
 *
 * That file is a `#!` line for the supervisor or the container's init, so this needs nothing of
 * the image. It has only the command's rights, and fumehood relies on nothing that it says.
 */
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { CHANNEL_HOST = 0x7f000002, CHANNEL_PORT = 61081, CHANNEL_FAILED = 255 };

static bool channel_write(int fd, const void *data, size_t length) {
    for (ssize_t count; length; data = (const char *)data + count, length -= count)
        if ((count = write(fd, data, length)) < 0) return false;
    return true;
}

/* Copies `length` bytes. False if either side ends first. */
static bool channel_copy(int from, int to, uint64_t length) {
    static char block[1 << 16];
    for (ssize_t count; length; length -= count) {
        count = read(from, block, length < sizeof block ? length : sizeof block);
        if (count <= 0 || !channel_write(to, block, count)) return false;
    }
    return true;
}

static int channel_answer(int fd) {
    uint32_t head[2];
    while (recv(fd, head, sizeof head, MSG_WAITALL) == sizeof head) {
        if (!head[0]) return ntohl(head[1]);
        if (!channel_copy(fd, ntohl(head[0]), ntohl(head[1]))) return CHANNEL_FAILED;
    }
    fputs("fumehood: the connection to fumehood broke off\n", stderr);
    return CHANNEL_FAILED;
}

static bool is_channel(int count, char **words) {
    return count > 2 && !strcmp(words[1], "--channel");
}

static int run_channel(char **words) {
    struct sockaddr_in address = {AF_INET, htons(CHANNEL_PORT), {htonl(CHANNEL_HOST)}, {0}};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    if (connect(fd, (struct sockaddr *)&address, sizeof address)) {
        perror("fumehood: connecting to fumehood");
        return CHANNEL_FAILED;
    }
    signal(SIGPIPE, SIG_IGN);
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    uint32_t length = 0;
    for (char **word = words + 3; *word; word++) length += strlen(*word) + 1;
    channel_write(fd, &(uint32_t){htonl(length)}, sizeof length);
    for (char **word = words + 3; *word; word++) channel_write(fd, *word, strlen(*word) + 1);
    pid_t sender = fork();
    if (sender < 0) return perror("fumehood: fork"), CHANNEL_FAILED;
    if (!sender) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        channel_copy(STDIN_FILENO, fd, UINT64_MAX);
        _exit(shutdown(fd, SHUT_WR));
    }
    int status = channel_answer(fd);
    kill(sender, SIGKILL);
    waitpid(sender, NULL, 0);
    return status;
}
