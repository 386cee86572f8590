# Sets up the fake hardware, then runs as root each script that the host sends as a line of base64.
mkdir -m 777 /dev/shm/pins
for log in 24 25 27 spi; do install -m 666 /dev/null /dev/shm/pins/$log.log; done
chrt --fifo 1 python3 /srv/bench/python/monitor.py &
until [ -e /dev/virtio-ports/agent ]; do sleep 0.1; done
exec <>/dev/virtio-ports/agent >&0
echo @ready
while read -r line; do
    echo "$line" | base64 -d >/run/script
    sh -e /run/script </dev/null >&1 2>&1
    printf '\n@done %s\n' $?
done
