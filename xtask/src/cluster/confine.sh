#!/bin/sh
# confine.sh PROGRAMS FILES [SHARED]: run as process 1 of new namespaces of every kind, in an empty folder.
# Leaves the machine's file system, cgroups and sysctls behind, and boots a node.
set -eu
mkdir root
mount -t tmpfs node root
cd root
cp -a "$1/." .
cp -a "$2/." node
if [ -d node/root ]; then
  cp -a --remove-destination node/root/. .
  rm -r node/root
fi
if [ -n "${3-}" ]; then
  mkdir shared
  mount --bind "$3" shared
fi

mount -t proc proc proc
mount -t sysfs -o ro sys sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
mount -t tmpfs dev dev
for device in null zero full random urandom tty; do cp -a "/dev/$device" dev; done
ln -s null dev/kmsg

# Only the network's sysctls are the node's own. The kubelet insists on some others, and is shown
# the values that it wants.
mount --bind proc/sys proc/sys
mount --bind proc/sys/net proc/sys/net
mount -o remount,bind,ro proc/sys
pretend() {
  if [ -e "proc/sys/$1" ]; then
    echo "$2" >"dev/sysctl-${1##*/}"
    mount --bind "dev/sysctl-${1##*/}" "proc/sys/$1"
  fi
}
pretend kernel/keys/root_maxbytes 25000000
pretend kernel/keys/root_maxkeys 1000000
pretend kernel/panic 10
pretend kernel/panic_on_oops 1
pretend vm/overcommit_memory 1
pretend vm/panic_on_oom 0

mkdir machine
pivot_root . machine
cd /
/bin/umount -l machine
exec /bin/sh /node/boot.sh confined
