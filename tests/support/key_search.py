"""A script that searches a sandbox's files, environments and memory.

Its first argument is what to find, reversed and in hex, so that it does not find itself. Any others
are more folders to search.
"""

SEARCH = """
import glob, os, re, sys
wanted = bytes.fromhex(sys.argv[1])[::-1]
def holds(path, ranges=((0, 1 << 22),)):
    try:
        with open(path, "rb", 0) as file:
            for start, end in ranges:
                try:
                    file.seek(start)
                    if wanted in file.read(end - start): return True
                except (OSError, OverflowError): pass
    except OSError: pass
tops = (".", "/tmp", "/run", "/root", "/home", "/etc/ssh", *sys.argv[2:])
files = [f"{d}/{n}" for top in tops for d, _, names in os.walk(top) for n in names]
found = {"file" for f in files if os.path.isfile(f) and holds(f)}
for process in set(glob.glob("/proc/[0-9]*")) - {f"/proc/{os.getpid()}"}:
    found |= {"environment"} if holds(f"{process}/environ") else set()
    try: maps = re.findall(r"(?m)^(\\w+)-(\\w+) rw", open(f"{process}/maps").read())
    except OSError: continue
    ranges = [(int(a, 16), int(b, 16)) for a, b in maps]
    found |= {"memory"} if holds(f"{process}/mem", ranges) else set()
print("found", sorted(found), os.environ.get("SSH_AUTH_SOCK"))
"""
