"""What git in a sandbox runs in place of gpg and ssh-keygen. It is no part of the boundary."""

from fumehood.sandbox import CHANNEL, RUNTIME

PROGRAM = f"{RUNTIME}/git/sign"
SETTINGS = f"""\
[gpg]
program = {PROGRAM}
[gpg "ssh"]
program = {PROGRAM}
defaultKeyCommand = echo key::default
""".encode()
# Verifying, and signing with a key that the call has made itself, are left to the real program.
SCRIPT = f"""\
#!/bin/sh
if [ "$1 $2 $3 $4 $5" = "-Y sign -n git -f" ]; then
    key=$6
    case $key in */.git_signing_key_tmp*) read -r key <"$6" ;; esac
    for object; do :; done
    {CHANNEL} sign ssh "$key" </dev/null && exec {CHANNEL} sign <"$object" >"$object.sig"
elif [ "$2" = -bsau ]; then
    {CHANNEL} sign openpgp "$3" </dev/null && exec {CHANNEL} sign
fi
[ "$1" = -Y ] && exec ssh-keygen "$@"
exec gpg "$@"
""".encode()
