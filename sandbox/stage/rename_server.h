/* Makes renames and hard links work in the overlay stage, for programs that bypass rename_shim.c:
 * static ones, and those that make their own system calls, as Go's do.
 *
 * A seccomp filter holds each such call, and tells the command's parent. That repairs what the call
 * names, and then always lets the kernel carry it out. So it decides nothing, and it does not matter
 * if the caller changes the names meanwhile. It must be an ancestor, or Yama keeps it from reading them.
 */
#include "overlay_repairs.h"

#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/magic.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/ioctl.h>
#include <sys/vfs.h>

/* From linux/seccomp.h of 5.5, 5.19 and 6.6. */
enum { LET_CONTINUE = 1, WAIT_KILLABLE = 1 << 5, SYNC_WAKE_UP = 1 };
#define SET_LISTENER_FLAGS _IOW('!', 4, uint64_t)

enum { IS_LINK = 1, HAS_FOLDERS = 2, HAS_FLAGS = 4 };
static const struct held_kind {
    uint32_t abi, number, form;
} held_kinds[] = {
#if defined __x86_64__
#define NATIVE AUDIT_ARCH_X86_64
    {NATIVE, SYS_rename, 0},
    {NATIVE, SYS_link, IS_LINK},
    {AUDIT_ARCH_I386, 38, 0},
    {AUDIT_ARCH_I386, 302, HAS_FOLDERS},
    {AUDIT_ARCH_I386, 353, HAS_FOLDERS | HAS_FLAGS},
    {AUDIT_ARCH_I386, 9, IS_LINK},
    {AUDIT_ARCH_I386, 303, IS_LINK | HAS_FOLDERS},
#elif defined __aarch64__
#define NATIVE AUDIT_ARCH_AARCH64
#else
#define NATIVE 0 /* No call is held. */
#endif
#ifdef SYS_renameat
    {NATIVE, SYS_renameat, HAS_FOLDERS},
#endif
    {NATIVE, SYS_renameat2, HAS_FOLDERS | HAS_FLAGS},
    {NATIVE, SYS_linkat, IS_LINK | HAS_FOLDERS},
};
enum { HELD_KINDS = sizeof held_kinds / sizeof *held_kinds };

struct held_call {
    uint64_t id;
    bool is_link, is_exchange;
    int parents[2]; /* Of the old name and the new. */
    char names[2][NAME_MAX + 1];
};

static bool is_on_overlay(int fd) {
    struct statfs system;
    return (fd == AT_FDCWD ? statfs(".", &system) : fstatfs(fd, &system)) == 0 &&
           system.f_type == OVERLAYFS_SUPER_MAGIC;
}

#define LOAD(field) (struct sock_filter) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define SKIP(value, if_equal, if_not) (struct sock_filter) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, if_equal, if_not)
#define RETURN(action) (struct sock_filter) BPF_STMT(BPF_RET | BPF_K, action)

/* Holds the calls of this process's future children. Returns the listener, or -1 if none is held. */
static int hold_renames(void) {
    struct sock_filter steps[4 * HELD_KINDS + 5], *step = steps;
    if (!is_on_overlay(AT_FDCWD)) return -1;
    for (int n = 0; n < HELD_KINDS; n++) {
        *step++ = LOAD(arch);
        *step++ = SKIP(held_kinds[n].abi, 0, 2);
        *step++ = LOAD(nr);
        *step++ = SKIP(held_kinds[n].number, 4 * (HELD_KINDS - n - 1) + 1, 0);
    }
    *step++ = RETURN(SECCOMP_RET_ALLOW);
    *step++ = LOAD(args[5]);
    *step++ = SKIP(DIRECT, 0, 1);
    *step++ = RETURN(SECCOMP_RET_ALLOW);
    *step++ = RETURN(SECCOMP_RET_USER_NOTIF);
    struct sock_fprog filter = {step - steps, steps};
    int flags = SECCOMP_FILTER_FLAG_NEW_LISTENER;
    int listener = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags | WAIT_KILLABLE, &filter);
    if (listener < 0) listener = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &filter);
    ioctl(listener, SET_LISTENER_FLAGS, SYNC_WAKE_UP);
    return listener;
}

/* Opens the folder of a path that a process has at `address`, relative to its descriptor `base`. */
static int open_their_parent(pid_t pid, int base, uint64_t address, char *name) {
    char place[64], path[PATH_MAX];
    snprintf(place, sizeof place, "/proc/%d/mem", pid);
    int memory = open(place, O_RDONLY | O_CLOEXEC);
    ssize_t count = pread(memory, path, sizeof path, address);
    close(memory);
    if (count <= 0 || !memchr(path, '\0', count)) return -1;
    if (base == AT_FDCWD) snprintf(place, sizeof place, "/proc/%d/cwd", pid);
    else snprintf(place, sizeof place, "/proc/%d/fd/%d", pid, base);
    int start = open(place, O_PATH | O_DIRECTORY | O_CLOEXEC), parent = open_parent(start, path, name);
    close(start);
    return parent;
}

static bool is_of_kind(const struct held_call *call, int side, mode_t kind) {
    struct stat status;
    return status_of(call->parents[side], call->names[side], &status) == 0 &&
           (status.st_mode & S_IFMT) == kind && is_on_overlay(call->parents[side]);
}

/* Takes the next call, which must then be released. Returns whether it may need `repair` first. */
static bool take_call(int listener, struct held_call *call) {
    struct seccomp_notif told = {0};
    uint32_t form = 0;
    *call = (struct held_call){.parents = {-1, -1}};
    if (ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &told) != 0) return false;
    for (int n = 0; n < HELD_KINDS; n++)
        if (held_kinds[n].abi == told.data.arch && held_kinds[n].number == (uint32_t)told.data.nr)
            form = held_kinds[n].form;
    call->id = told.id;
    call->is_link = form & IS_LINK;
    call->is_exchange = form & HAS_FLAGS && told.data.args[4] & EXCHANGE;
    for (int side = 0; side < 2; side++) {
        int base = form & HAS_FOLDERS ? (int)told.data.args[2 * side] : AT_FDCWD;
        uint64_t path = told.data.args[form & HAS_FOLDERS ? 2 * side + 1 : side];
        call->parents[side] = open_their_parent(told.pid, base, path, call->names[side]);
        if (!call->is_exchange && !is_of_kind(call, 0, call->is_link ? S_IFREG : S_IFDIR)) return false;
    }
    struct stat here, there;
    return status_of(call->parents[0], "", &here) == 0 && status_of(call->parents[1], "", &there) == 0 &&
           here.st_dev == there.st_dev;
}

/* Renaming onto a folder that is not empty fails either way, but with EXDEV only for a lower one. */
static bool is_lower_folder(int parent, const char *name) {
    struct stat above;
    char draft[DRAFT_SIZE], inside[DRAFT_SIZE + 2];
    draft_for(draft, "probe");
    snprintf(inside, sizeof inside, "%s/x", draft);
    if (status_of(parent, "", &above) != 0 || mkdirat(parent, draft, S_IRWXU) != 0) return false;
    bool is_lower = mkdirat(parent, inside, S_IRWXU) == 0 &&
                    plain_rename(parent, name, parent, draft, 0) != 0 && errno == EXDEV;
    unlinkat(parent, inside, AT_REMOVEDIR);
    unlinkat(parent, draft, AT_REMOVEDIR);
    restore_times(parent, ".", &above);
    return is_lower;
}

static void repair(const struct held_call *call) {
    if (call->is_link) renumber(call->parents[0], call->names[0]);
    for (int side = 0; !call->is_link && side <= call->is_exchange; side++)
        if (is_of_kind(call, side, S_IFDIR) && is_lower_folder(call->parents[side], call->names[side]))
            rebuild(call->parents[side], call->names[side]);
}

static void release_call(int listener, const struct held_call *call) {
    ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &(struct seccomp_notif_resp){.id = call->id, .flags = LET_CONTINUE});
    close(call->parents[0]);
    close(call->parents[1]);
}
