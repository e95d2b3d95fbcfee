/* The command's parent in a bubblewrap sandbox: it does job control, and serves held renames.
 *
 *     supervisor (fg|bg|none) (yes|"") COMMAND...
 *
 * The starter in process.py becomes this, with the same descriptors; `yes` means that it lingers.
 * With `none` the command is no job, and stays in our process group, which gets fumehood's signals.
 * On the control socket it takes F or B, to continue the command in the foreground or background.
 * To ? it answers how the input is used. It says L as the starter does, and a signal's
 * number when that has stopped the command.
 * It has only the command's rights, and fumehood relies on nothing that it says.
 */
#define _GNU_SOURCE
#include "../egress/channel_client.h"
#include "../process/input_use.h"
#include "../process/job.h"
#include "../stage/rename_server.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>

enum { CONTROL = 3, ERRORS = 4 };

static int code = -1; /* The command's. With 0, we linger. */

static void say(char what) { send(CONTROL, &what, 1, MSG_DONTWAIT); }

static void become_command(char **words) {
    dup2(ERRORS, STDERR_FILENO);
    close(CONTROL);
    close(ERRORS);
    execvp(words[0], words);
    int status = errno == ENOENT ? 127 : 126;
    perror(words[0]);
    _exit(status);
}

/* Exits when the command has ended, or all that it left behind if we linger. */
static void reap(pid_t command, bool lingers) {
    int status;
    pid_t child;
    while ((child = waitpid(-1, &status, WNOHANG | WUNTRACED | __WALL)) > 0) {
        if (child != command || code >= 0) continue;
        if (WIFSTOPPED(status)) say(WSTOPSIG(status));
        else code = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    }
    if (code < 0 || (code == 0 && lingers && child == 0)) return;
    if (child == 0) say('L');
    _exit(code);
}

int main(int count, char **words) {
    sigset_t all;
    if (is_channel(count, words)) return run_channel(words);
    if (count < 4) return 125;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    bool is_job = strcmp(words[1], "none");
    int terminal = isatty(STDIN_FILENO) ? STDIN_FILENO : -1;
    int signals = signalfd(-1, &all, SFD_CLOEXEC), listener = hold_renames();
    pid_t command = signals < 0 ? -1 : fork();
    if (command < 0) return 125;
    if (command == 0) {
        if (is_job) start_job(terminal, !strcmp(words[1], "fg"));
        sigprocmask(SIG_UNBLOCK, &all, NULL);
        become_command(words + 3);
    }
    if (is_job) setpgid(command, command);

    struct pollfd fds[] = {{signals, POLLIN}, {CONTROL, POLLIN}, {listener, POLLIN}};
    while (TEMP_FAILURE_RETRY(poll(fds, 3, -1)) > 0) {
        struct signalfd_siginfo told;
        struct held_call call;
        char order;
        if (fds[0].revents && read(signals, &told, sizeof told) > 0) {
            if (told.ssi_signo == SIGCHLD) reap(command, !strcmp(words[2], "yes"));
            else if (code == 0 && asks_to_end(told.ssi_signo)) kill(-1, SIGTERM);
            /* fumehood's signals come from outside the namespace. Its SIGCONT is for us alone. */
            else if (is_job && !told.ssi_pid && told.ssi_signo != SIGCONT) kill(-command, told.ssi_signo);
            if (code == 0 && terminal >= 0) tcsetpgrp(terminal, getpgrp()); /* To get Ctrl-C. */
        }
        if (fds[1].revents) {
            if (read(CONTROL, &order, 1) != 1) break;
            if (order == '?') say(input_use(STDIN_FILENO));
            else continue_job(command, terminal, order == 'F');
        }
        if (fds[2].revents) {
            if (take_call(listener, &call)) repair(&call);
            release_call(listener, &call);
        }
    }
    return 125;
}
