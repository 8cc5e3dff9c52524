# shellcheck shell=bash
# Fresh Debian roots, for the tests that source lib.sh. Two variables save time, if they are set:
#   TENSORD_BASE_ROOT   a folder that keeps debootstrap's result for the next run
#   TENSORD_CCACHE      a ccache folder for the builds to share
# shellcheck source=tests/system/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"
need_root
need debootstrap bwrap

# fresh_root FOLDER: a minimal Debian 12, which has no compiler, Python or git.
fresh_root() {
  local base=${TENSORD_BASE_ROOT:-$work/base}
  [[ -x $base/usr/bin/apt-get && ! -d $base/debootstrap ]] ||
    debootstrap --variant=minbase bookworm "$base" >"$work/debootstrap.log"
  cp -a "$base" "$1"
}

# in_root ROOT [BWRAP_FLAG...] COMMAND...: runs it there, with this host's way to the registries.
in_root() {
  local flags=(--ro-bind /etc/resolv.conf /etc/resolv.conf --setenv DEBIAN_FRONTEND noninteractive
    --ro-bind /etc/ssl/certs/ca-certificates.crt /run/host-ca.crt --setenv PIP_CERT /run/host-ca.crt)
  if [[ -n ${TENSORD_CCACHE:-} ]]; then
    # ccache takes another language for another compilation.
    flags+=(--bind "$TENSORD_CCACHE" /run/ccache --setenv CCACHE_DIR /run/ccache
      --setenv LANG "${LANG:-}"
      --setenv CCACHE_MAXSIZE "$(ccache --get-config max_size)")
  fi
  "${sandbox[@]}" "$1" "${flags[@]}" "${@:2}"
}

# apt_install ROOT PACKAGE...
apt_install() {
  in_root "$1" sh -ec 'apt-get update; apt-get install -y --no-install-recommends "$@"' sh "${@:2}" \
    >>"$work/apt.log" 2>&1
}

# lacks ROOT PROGRAM...
lacks() {
  local program
  for program in "${@:2}"; do [[ ! -e $1/usr/bin/$program ]] || return 1; done
}

# built_package GLOB: the one file in dist/ that matches.
built_package() {
  local files
  mapfile -t files < <(compgen -G "$repo/dist/$1")
  ((${#files[@]} == 1)) || fail "dist/ must have one $1. Run ./dev package."
  echo "${files[0]}"
}
