#!/bin/busybox sh
# shellcheck shell=dash
# Process 1 of a test machine, or a service where that has systemd. It runs each line from the virtio console,
# and answers with the output and then the exit status, on a line that starts with "@status".
if [ $$ = 1 ]; then
    /bin/busybox --install -s /bin
    export PATH=/usr/bin:/bin
    mkdir -p /dev /proc /sys /tmp
    mount -t devtmpfs dev /dev
    mount -t proc proc /proc
    mount -t sysfs sys /sys
    mount -t debugfs debug /sys/kernel/debug
    mount -t tmpfs tmp /tmp
    ip link set lo up
    # A stock kernel has the console's driver as modules. Their names put them in order.
    for module in /lib/early/*.ko; do
        [ ! -e "$module" ] || insmod "$module"
    done
fi

until [ -c /dev/hvc0 ] && true 2>/dev/null </dev/hvc0; do sleep 0.1; done
exec </dev/hvc0 >/dev/hvc0
stty raw -echo
printf '\n@status 0\n'
while read -r line; do
    sh -ec "$line" </dev/null 2>&1
    printf '\n@status %d\n' $?
done
