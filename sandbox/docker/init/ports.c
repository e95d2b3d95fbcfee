/* The way in to a server: connections that fumehood asks for, to the container's own loopback. */
#include "init.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define MAX_PORTS 1024
#define LISTENING 0x0A

void report_dialled(uint32_t number, uint32_t error) { send_frame(DIAL, number, &error, sizeof error); }

void dial(uint32_t number, const char *data) {
    struct {
        uint64_t family, port;
    } to;
    memcpy(&to, data, sizeof to);
    struct sockaddr_in four = {AF_INET, htons(to.port), {htonl(INADDR_LOOPBACK)}};
    struct sockaddr_in6 six = {AF_INET6, htons(to.port), .sin6_addr = IN6ADDR_LOOPBACK_INIT};
    bool is_six = to.family == AF_INET6;
    errno = EMFILE;
    int fd = has_room() ? socket(to.family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0) : -1;
    if (fd < 0) {
        report_dialled(number, errno);
        return;
    }
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    void *place = is_six ? (void *)&six : (void *)&four;
    if (connect(fd, place, is_six ? sizeof six : sizeof four) == 0 || errno == EINPROGRESS) {
        await_connection(number, fd);
    } else {
        report_dialled(number, errno);
        close(fd);
    }
}

void report_ports(uint32_t number) {
    static const char *tables[] = {"/proc/net/tcp", "/proc/net/tcp6"};
    uint32_t ports[MAX_PORTS], state;
    char row[256];
    int count = 0;
    for (int n = 0; n < 2; n++) {
        FILE *table = fopen(tables[n], "re");
        while (table && count < MAX_PORTS && fgets(row, sizeof row, table))
            count += sscanf(row, "%*s %*[0-9A-F]:%x %*s %x", &ports[count], &state) == 2 &&
                     state == LISTENING;
        if (table) fclose(table);
    }
    send_frame(PORTS, number, ports, count * sizeof *ports);
}
