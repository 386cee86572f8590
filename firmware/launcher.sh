#!/bin/sh
# Installed as /usr/local/bin/lmic-edge. Runs the program as its caller, on the service's state.
#
# The service holds the devices and owns the state, whose files are private. For a command that
# needs either, this stops the service and makes the caller the state's owner, and undoes both when
# the command ends. Only that transfer uses sudo, so key.npz belongs to the caller.
set -eu

self=$(readlink -f "$0")
root=${self%/usr/local/bin/*}
state=$root/var/lib/lmic-edge
export LMIC_HOME="${LMIC_HOME:-$state}" LMIC_MODELS="${LMIC_MODELS:-$state/models}"
bin=$root/opt/lmic-edge/bin

needs_device() {
    words='' previous='' home=$LMIC_HOME
    for argument; do
        case $previous:$argument in
        *:--help | *:-h | *:--from-captures | *:--from-captures=*) return 1 ;;
        --home:*) home=$argument ;;
        *:--home=*) home=${argument#*=} ;;
        *:-*) ;;
        *) words="$words$argument " ;;
        esac
        previous=$argument
    done
    case $words in
    "models fetch "*) [ "$(readlink -m "$LMIC_MODELS")" = "$state/models" ] ;;
    "calibrate-psf "* | "record "* | "run "* | "doctor "* | "key signer "*)
        [ "$(readlink -m "$home")" = "$state" ]
        ;;
    *) return 1 ;;
    esac
}

# Runs as root. The unit that restores the service starts first, and waits for the caller's lock.
# It belongs to no session and needs no password, so it runs however and whenever the caller ends.
transfer_state() {
    systemd-run --quiet --collect --description="Return the lmic-edge state to its service" \
        flock "$self" "$self" --give-back
    systemctl stop lmic-edge
    chown -hR "$1" "$state"
}

restore_service() {
    chown -hR lmic-edge:lmic-edge "$state"
    runuser -u lmic-edge -- chmod -R a+rX "$state/models" || true
    if systemctl --quiet is-enabled lmic-edge; then
        systemctl --no-block start lmic-edge
    fi
}

case ${1:-} in
--transfer-to) transfer_state "$2"; exit ;;
# A unit that the previous release started can outlive an upgrade, so this option keeps its name.
--give-back) restore_service; exit ;;
esac

# Only the service's account can read its recordings. /etc/sudoers.d/lmic-edge allows this command.
if [ "$*" = "sync-server service" ] && [ "$LMIC_HOME" = "$state" ]; then
    exec sudo -n -u lmic-edge "$bin/lmic-edge" --home "$state" sync-server service
fi

if needs_device "$@"; then
    # The program inherits the lock. The timeout lets the previous command's restoration finish.
    exec 9<"$self"
    if ! flock -w 3 9; then
        echo "error: another lmic-edge command is using the device" >&2
        echo "hint: wait for it to finish" >&2
        exit 1
    fi
    echo "Pausing the lmic-edge service until this command ends." >&2
    if [ "$(id -u)" = 0 ]; then transfer_state 0:0; else sudo "$self" --transfer-to "$(id -u):$(id -g)"; fi
fi
exec "$bin/python" "$bin/lmic-edge" "$@"
