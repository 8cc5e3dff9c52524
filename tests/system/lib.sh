# shellcheck shell=bash disable=SC2034  # The tests use the variables.
# What the system tests share. Each gets a folder, $work, and undoes all that it did when it exits.
set -euo pipefail

repo=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
bin=$repo/build/bin
model=$repo/build/tests/system_model
work=$(mktemp -d -t tensord-system.XXXXXX)
chmod 755 "$work"
net=tensord$$

undo=()
started=()
passed=0

# at_exit COMMAND...: runs it at the end, after the processes have been stopped; the last one first.
at_exit() { undo=("$(printf '%q ' "$@")" "${undo[@]}"); }

finish() {
  local status=$? pid command
  set +e
  for pid in "${started[@]}"; do stop "$pid"; done
  for command in "${undo[@]}"; do eval "$command"; done
  ((status == 0)) || tail -n 15 "$work"/*.log 2>/dev/null
  rm -rf --one-file-system "$work"
  echo "$(basename "$0"): $passed passed, $((status != 0)) failed"
  exit "$status"
}
trap finish EXIT
trap 'exit 1' INT TERM

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

# need PROGRAM...
need() {
  local program
  for program in "$@"; do
    command -v "$program" >/dev/null || fail "$program is missing. See tests/system/README.md."
  done
}

need_root() { ((EUID == 0)) || fail "this test makes namespaces, so run it as root"; }

# check CLAIM COMMAND...: the command must succeed. Within it, errexit is off.
check() {
  "${@:2}" || fail "$1"
  echo "ok: $1"
  passed=$((passed + 1))
}

# prints PATTERN COMMAND...: whether the command succeeds, with a line that matches.
prints() {
  local output
  output=$("${@:2}" 2>&1) && grep -qE -- "$1" <<<"$output" && return
  echo "$output" >&2
  return 1
}

# fails_with PATTERN COMMAND...: whether the command fails, with a line that matches.
fails_with() {
  local output
  ! output=$("${@:2}" 2>&1) && grep -qE -- "$1" <<<"$output" && return
  echo "$output" >&2
  return 1
}

# within SECONDS COMMAND...: whether the command comes to succeed.
within() {
  local end=$((SECONDS + $1))
  until "${@:2}" >/dev/null 2>&1; do
    ((SECONDS < end)) || return 1
    sleep 0.05
  done
}

# start NAME PROGRAM...: runs it in the background, logging to $work/NAME.log. Its pid is $!.
start() {
  "${@:2}" >>"$work/$1.log" 2>&1 &
  started=($! "${started[@]}")
}

# await PID: waits for what `start` started, and returns its status.
await() {
  local i
  for i in "${!started[@]}"; do
    [[ ${started[i]} != "$1" ]] || unset 'started[i]'
  done
  wait "$1" 2>/dev/null
}

has_ended() { ! kill -0 "$1"; }

# stop PID [SIGNAL]
stop() {
  kill "-${2:-TERM}" "$1" 2>/dev/null || true
  within 15 has_ended "$1" || kill -KILL "$1"
  await "$1" || true
}

# daemon_stat NAME TENSORCTL...: a figure of "tensorctl stats".
daemon_stat() { "${@:2}" stats --json | grep -oP "\"$1\": *\K[0-9]+"; }

# make_credentials FOLDER SUBJECT_ALT_NAME: ca.crt, tls.crt, tls.key and token.
make_credentials() {
  local key=(-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1)
  mkdir -p "$1"
  openssl req -x509 "${key[@]}" -subj /CN=ca -keyout "$work/ca.key" -out "$1/ca.crt" 2>/dev/null
  openssl req -x509 "${key[@]}" -subj /CN=origin -CA "$1/ca.crt" -CAkey "$work/ca.key" \
    -addext "subjectAltName=$2" -addext basicConstraints=CA:FALSE \
    -keyout "$1/tls.key" -out "$1/tls.crt" 2>/dev/null
  openssl rand -hex 32 >"$1/token"
}

# copy_programs ROOT PROGRAM...: puts them in ROOT/usr/bin, with the libraries that they load.
copy_programs() {
  install -D -t "$1/usr/bin" "${@:2}"
  ldd "${@:2}" | grep -oP '\s\K/\S+' | sort -u | xargs cp --parents -L -t "$1"
  chmod -R a+rX "$1"
}

# The start of a command line, which goes on with ROOT, more flags of bwrap, and a command. That
# runs in ROOT, with mounts, processes and an environment of its own, all of which end with it.
# shellcheck disable=SC2016
sandbox=(sh -c 'cd /; exec bwrap --bind "$0" / --proc /proc --dev /dev --die-with-parent \
  --unshare-pid --unshare-ipc --unshare-uts --clearenv --setenv HOME /root \
  --setenv PATH /usr/local/bin:/usr/sbin:/usr/bin "$@"')

# make_hosts HOST=ADDRESS...: a network namespace $net-HOST for each, all on one bridge. The bridge
# is in $net-switch, where each host's port has the host's name.
make_hosts() {
  local pair host
  for pair in switch "$@"; do
    ip netns add "$net-${pair%=*}"
    at_exit ip netns delete "$net-${pair%=*}"
  done
  ip -n "$net-switch" link add bridge0 up type bridge
  for pair in "$@"; do
    host=${pair%=*}
    ip -n "$net-switch" link add "$host" up master bridge0 type veth peer eth0 netns "$net-$host"
    ip -n "$net-$host" address add "${pair#*=}/24" dev eth0
    ip -n "$net-$host" link set eth0 up
    ip -n "$net-$host" link set lo up
  done
}
