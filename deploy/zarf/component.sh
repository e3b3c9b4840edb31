#!/bin/sh
# Runs towline from a Zarf component. `cargo xtask dist` copies this into zarf.yaml, with the arguments set.
files=$HOME/.towline-init
copy=
trap 'rm -rf "$files" "$copy"' EXIT

# towline may have been installed from another machine, so the init goes on.
skip() {
  echo "warning: skipping \`towline $command\`, since $1. If pulls hang, run that from another Linux machine." >&2
  exit 0
}
command=$1
[ "$(uname -s)" = Linux ] || skip "towline's components need Linux, and this is $(uname -s)"
[ -e "$files/$(uname -m)" ] || skip "this package has no binary for $(uname -m)"

# A hardened machine mounts several of these noexec.
for folder in "$files" "${TMPDIR:-/tmp}" "${XDG_RUNTIME_DIR:-/run}" /var/tmp /dev/shm .; do
  copy=$(mktemp -d "$folder/towline.XXXXXX" 2>/dev/null) || continue
  if cp "$files/$(uname -m)" "$copy/towline" 2>/dev/null && "$copy/towline" --version >/dev/null 2>&1; then break; fi
  rm -rf "$copy"
  copy=
done
[ -n "$copy" ] || skip "no writable folder here allows programs to run; TMPDIR can name one"

for binary in "$files"/x86_64 "$files"/aarch64; do
  [ ! -e "$binary" ] || set -- "$@" --binary "$binary"
done
"$copy/towline" "$@" && exit
[ "$command" = preload ] || exit 1
echo "warning: Zarf is initialised, but its registry's image is not kept on every node." >&2
