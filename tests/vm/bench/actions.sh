# Shell functions that the scenarios call in the guest.
state=/var/lib/lmic-edge

print_uptime() { read -r seconds _ </proc/uptime && echo "$seconds"; }

print_status() { systemctl show --value -p ActiveState -p StatusText lmic-edge | tr '\n' ' '; }

# Usage: wait_for_status WORD. Waits for that word in the running service's status.
# A stopped service keeps its last status.
wait_for_status() {
    for _ in $(seq 240); do
        case " $(print_status)" in *" $1"[\ :]*) systemctl --quiet is-active lmic-edge && return ;; esac
        sleep 0.25
    done
    echo "the service is not $1 but: $(print_status)"
    return 1
}

# Usage: wait_for_text TEXT FILE
wait_for_text() {
    for _ in $(seq 240); do
        if grep -qs "$1" "$2"; then return; fi
        sleep 0.25
    done
    cat "$2" >&2
    return 1
}

press_button() {
    : >/dev/shm/pins/17.grounded
    sleep 0.1
    rm /dev/shm/pins/17.grounded
}

# The microphone is the capture side of this loopback card.
play_speech() { aplay -q -D plughw:Loopback,0 /srv/bench/speech.wav >/dev/null 2>&1 & }

plug_in_microphone() {
    echo snd-aloop >/etc/modules-load.d/microphone.conf
    modprobe snd-aloop
}

# Usage: install_state NAME. Installs a state directory that was calibrated on the host.
install_state() {
    install -o lmic-edge -g lmic-edge -m 600 "/srv/bench/$1"/* $state
    sed -i 's/^microphone = ""/microphone = "hw:0,1"/' $state/lmic.toml
}

# Creates the board for the rpi-fw-crypto stand-in, from the next boot on. Its mailbox is a real
# character device that DevicePolicy=closed denies: 10:183 is the hardware random generator.
install_board() {
    install -D -m 644 /srv/bench/board/otp /etc/fake-board/otp
    ln -s /dev /etc/fake-board/dev
    echo virtio_rng >/etc/modules-load.d/board.conf
    echo 'c /dev/vcio_crypto 0660 root video - 10:183' >/etc/tmpfiles.d/board.conf
}

run_as_maker() { runuser -l maker -c "$1"; }

authorize_ssh_key() {
    run_as_maker 'mkdir -m 700 .ssh; ssh-keygen -q -t ed25519 -N "" -f .ssh/id_ed25519'
    run_as_maker 'cp .ssh/id_ed25519.pub .ssh/authorized_keys'
    run_as_maker 'echo StrictHostKeyChecking accept-new >.ssh/config; chmod 600 .ssh/config'
}

# Usage: run_with_sudo COMMAND. sudo asks for the password each time.
run_with_sudo() { run_as_maker "echo maker | sudo -S -p '' $1"; }
