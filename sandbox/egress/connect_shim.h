/* Sends a TCP connection that no listener would take to the proxy, as a CONNECT: one to the address
 * of another machine, or to a name's port that no rule spells out. So it gets a verdict, and not
 * "connection refused". It runs with the command's rights, and is no part of the boundary.
 */
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

/* As in addresses.py. A row of the file is an address and a port, in network order. */
#define LISTENERS "/run/fumehood/listeners"
#define PROXY_PORT 61080
static const unsigned char proxy_host[16] = {[10] = 0xFF, 0xFF, 127, 0, 0, 2}, any_host[15];

static bool has_listener(const unsigned char *host, in_port_t port) {
    unsigned char rows[200][6];
    int fd = openat(AT_FDCWD, LISTENERS, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return false;
    long count = read(fd, rows, sizeof rows) / 6;
    close(fd);
    while (count-- > 0)
        if (!memcmp(rows[count] + 4, &port, 2) && (!memcmp(rows[count], host, 4) || !memcmp(rows[count], any_host, 4)))
            return true;
    return false;
}

/* `host` is an IPv6 address, or an IPv4 one that is mapped. */
static bool needs_proxy(const unsigned char *host, in_port_t port) {
    const unsigned char *four = host + 12;
    if (memcmp(host, proxy_host, 12)) return memcmp(host, any_host, 15) != 0;
    if (four[0] != 127) return four[0] != 0;
    return four[1] >> 6 == 2 && !has_listener(four, port); /* A name's address: see dns.py. */
}

static bool may_retry(int fd, short event) {
    if (errno != EAGAIN && errno != EINTR) return false;
    syscall(SYS_ppoll, &(struct pollfd){fd, event, 0}, 1, NULL, NULL, 0);
    return true;
}

/* Returns the proxy's HTTP status, or 0. What follows the reply's head is the server's. */
static int ask_proxy(int fd, const unsigned char *host, in_port_t port) {
    char text[128] = "CONNECT [", byte;
    int length = strlen(text), status = 0;
    for (int n = 0; n < 16; n += 2) length += snprintf(text + length, 6, "%x:", host[n] << 8 | host[n + 1]);
    length += snprintf(text + length - 1, 64, "]:%d HTTP/1.0\r\n\r\n", ntohs(port)) - 1;
    while (send(fd, text, length, MSG_NOSIGNAL) < 0)
        if (!may_retry(fd, POLLOUT)) return 0;
    for (unsigned last = 0, seen = 0; last != 0x0D0A0D0A;) {
        long count = recv(fd, &byte, 1, 0);
        if (count < 0 && may_retry(fd, POLLIN)) continue;
        if (count <= 0) return 0;
        if (++seen > 9 && seen <= 12) status = status * 10 + byte - '0';
        last = last << 8 | (unsigned char)byte;
    }
    return status;
}

static int connect_anyhow(int fd, const struct sockaddr *to, socklen_t size) {
    struct sockaddr_in four = {0};
    struct sockaddr_in6 six = {0};
    unsigned char host[16];
    int protocol = 0, family = to && size >= sizeof four ? to->sa_family : AF_UNSPEC, error = errno;
    if (family == AF_INET) {
        memcpy(&four, to, sizeof four);
        memcpy(host, proxy_host, 12);
        memcpy(host + 12, &four.sin_addr, 4);
    } else if (family == AF_INET6 && size >= sizeof six) {
        memcpy(&six, to, sizeof six);
        memcpy(host, &six.sin6_addr, 16);
    }
    in_port_t port = four.sin_port | six.sin6_port;
    if (port && needs_proxy(host, port)) getsockopt(fd, SOL_SOCKET, SO_PROTOCOL, &protocol, &(socklen_t){sizeof protocol});
    errno = error;
    if (protocol != IPPROTO_TCP) return syscall(SYS_connect, fd, to, size);

    four.sin_port = six.sin6_port = htons(PROXY_PORT);
    memcpy(&four.sin_addr, proxy_host + 12, 4);
    memcpy(&six.sin6_addr, proxy_host, 16);
    void *proxy = family == AF_INET ? (void *)&four : (void *)&six;
    long result = syscall(SYS_connect, fd, proxy, family == AF_INET ? sizeof four : sizeof six);
    if (result != 0 && errno != EINPROGRESS && errno != EINTR) return -1;
    int status = ask_proxy(fd, host, port);
    if (status != 200) syscall(SYS_connect, fd, &(struct sockaddr){.sa_family = AF_UNSPEC}, sizeof *to);
    else syscall(SYS_connect, fd, to, size); /* Or a non-blocking socket still counts as connecting. */
    errno = status == 200 ? error : status == 403 ? EACCES : status == 504 ? ETIMEDOUT : ECONNREFUSED;
    return status == 200 ? 0 : -1;
}

/* glibc's header declares it with a union. */
__typeof(connect_anyhow) as_connect __asm__("connect") __attribute__((alias("connect_anyhow")));
