/* What a shell does for a job, done for the command by its parent in the sandbox.
 *
 * The kernel discards Ctrl-Z for a process group with no parent in its session. So the command gets
 * a group of its own. While fumehood is a background job, that group is one on its own terminal
 * too, and stops when it reads there. The parent blocks or ignores SIGTTOU.
 */
#include <signal.h>
#include <stdbool.h>
#include <unistd.h>

/* In the child. `terminal` is the session's, or -1. */
static void start_job(int terminal, bool in_foreground) {
    setpgid(0, 0);
    if (in_foreground) tcsetpgrp(terminal, getpid());
}

/* As `fg` or `bg`. A shell may have given the terminal to a job of its own, which gets it back. */
static void continue_job(pid_t command, int terminal, bool in_foreground) {
    static pid_t holder;
    pid_t group = tcgetpgrp(terminal);
    if (group > 0 && group != getpgrp()) holder = group;
    if (!in_foreground) tcsetpgrp(terminal, getpgrp());
    else if (!holder || tcsetpgrp(terminal, holder) != 0) tcsetpgrp(terminal, command);
    if (holder > 1 && holder != command) kill(-holder, SIGCONT);
    kill(-command, SIGCONT);
    kill(command, SIGCONT);
}

/* What a server has left behind gets SIGTERM for any of these: a background job ignores SIGINT. */
static inline bool asks_to_end(int number) {
    return number == SIGHUP || number == SIGINT || number == SIGQUIT || number == SIGTERM;
}
