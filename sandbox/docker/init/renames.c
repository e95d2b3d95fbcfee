/* Serves the held renames. A repair can take long, so a child does it, and the limits stay sampled. */
#include "init.h"

#include "../../stage/rename_server.h"

static int listener = -1;
static struct held_call call;
static pid_t repairer;

void listen_for_renames(void) { listener = hold_renames(); }

int renames_to_poll(void) { return repairer > 0 ? -1 : listener; }

void serve_rename(void) {
    repairer = take_call(listener, &call) ? fork() : -1;
    if (repairer < 0) release_call(listener, &call);
    if (repairer != 0) return;
    close(STDIN_FILENO);
    close(STDOUT_FILENO);
    repair(&call);
    _exit(0);
}

void note_child_ended(pid_t child) {
    if (child != repairer) return;
    repairer = -1;
    release_call(listener, &call);
}
