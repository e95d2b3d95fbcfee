/* Java reads no variable for its certificates but JAVA_TOOL_OPTIONS, which it announces on stderr.
 * So a JVM that opens its own truststore gets the sandbox's, if the call has one.
 */
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <string.h>
#include <unistd.h>

#define TRUSTSTORE "/run/fumehood/truststore.jks" /* As in addresses.py. */

static const char *with_our_truststore(const char *path, int flags) {
    const char *name = path && (flags & O_ACCMODE) == O_RDONLY ? strstr(path, "/lib/security/") : NULL;
    if (!name || strcmp(program_invocation_short_name, "java")) return path;
    name += strlen("/lib/security/");
    if (strcmp(name, "cacerts") && strcmp(name, "jssecacerts")) return path;
    return faccessat(AT_FDCWD, TRUSTSTORE, R_OK, 0) == 0 ? TRUSTSTORE : path;
}

/* Under musl. With glibc a JVM calls `open64`, which bytecode_cache.h has. */
static int open_anyhow(const char *path, int flags, ...) {
    va_list more;
    va_start(more, flags);
    int mode = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(more, int) : 0;
    va_end(more);
    return openat(AT_FDCWD, with_our_truststore(path, flags), flags, mode);
}

__typeof(open_anyhow) as_open __asm__("open") __attribute__((alias("open_anyhow")));
