#!/usr/bin/env bash
# Shared by the install and kernel tests. Sourced.
set -euo pipefail

tests=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
repository=$(realpath -m "$tests/../..")
output=${CARGO_TARGET_DIR:-$repository/target}/install

pass() { printf 'ok  [%3d s] %s\n' "$SECONDS" "$*"; }

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

# eventually COMMAND...: tries until it succeeds. Only a failing test waits out the two minutes.
eventually() {
  local deadline=$((SECONDS + 120))
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || fail "gave up waiting for: $*"
    sleep 0.1
  done
}

# expect TEXT COMMAND...: the command succeeds and prints the text.
expect() {
  local said
  said=$("${@:2}" 2>&1) || fail "'${*:2}' ended with status $?: $said"
  [[ $said == *"$1"* ]] || fail "wanted '$1' from '${*:2}', got: $said"
}

# expect_refusal TEXT COMMAND...: the command prints the text and exits with 1.
expect_refusal() {
  local said status=0
  said=$("${@:2}" 2>&1) || status=$?
  [[ $status == 1 && $said == *"$1"* ]] || fail "wanted '$1' from '${*:2}', got status $status and: $said"
}

ready_or_dead() { grep -q 'Corestage is ready' "$2" || ! kill -0 "$1"; }

# await_ready PID LOG
await_ready() {
  eventually ready_or_dead "$@"
  kill -0 "$1" || fail "the server did not start: $(<"$2")"
}

# stop PID LOG
stop() {
  kill "$1"
  wait "$1" || fail "the server ended with status $?: $(<"$2")"
}

# write_account FILE SECRET: makes an ACL file with one admin, as whom the commands then sign.
write_account() {
  printf 'accounts:\n  - { accessKey: operator, secretKey: %s, admin: true }\n' "$2" >"$1"
  export ROCKETMQ_ACCESS_KEY=operator ROCKETMQ_SECRET_KEY=$2
}

# need PACKAGE...: these tests run as root on Debian, and install what it lacks.
need() {
  ((EUID == 0)) || fail "run this as root: it makes namespaces and users"
  local package missing=()
  for package; do
    [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  if ((${#missing[@]})); then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "${missing[@]}" >/dev/null
  fi
}

# need_conda NAME=VERSION...: puts these programs from conda-forge on the PATH. Each is a Go program that needs no other.
need_conda() {
  local IFS=+
  local prefix=$output/conda/${*//=/-}
  if [[ ! -d $prefix/bin ]]; then
    type -P micromamba >/dev/null || fail "install micromamba, so that this script can install $*"
    micromamba create --yes --quiet --no-deps --prefix "$prefix" --override-channels --channel conda-forge "$@" >/dev/null
  fi
  PATH=$prefix/bin:$PATH
}

# isolated COMMAND...: with its own network, mounts and processes, which all end with it.
isolated() { PATH=$PATH:/usr/sbin unshare --net --mount-proc --pid --fork --kill-child "$@"; }

# enter ROOT [BWRAP_OPTION...] COMMAND...: with no network but its own loopback. Its processes end with it.
enter() {
  bwrap --bind "$1" / --proc /proc --dev /dev --ro-bind /sys /sys --unshare-net --unshare-pid --die-with-parent \
    --chdir / --clearenv --setenv PATH /usr/local/bin:/usr/sbin:/usr/bin "${@:2}"
}

# debian_root DIRECTORY [PACKAGE...]: a new minimal Debian 12, from a copy that is kept between runs.
debian_root() {
  local base=$output/roots/base
  if [[ ! -d $base ]]; then
    rm -rf "$base.part"
    debootstrap --variant=minbase bookworm "$base.part" ${DEBIAN_MIRROR:+"$DEBIAN_MIRROR"} >/dev/null
    mv "$base.part" "$base"
  fi
  rm -rf "$1" "$base"/var/cache/apt/archives/*.deb
  cp -a "$base" "$1"
  (($# > 1)) || return 0
  # shellcheck disable=SC2016
  enter "$1" --share-net --ro-bind /etc/hosts /etc/hosts --setenv DEBIAN_FRONTEND noninteractive sh -c \
    'apt-get update -qq && apt-get install -qq --yes --no-install-recommends "$@" && apt-get clean' - "${@:2}" >/dev/null 2>&1
}

add_scripts() {
  install -D -t "$1/test" "$tests"/{lib.sh,first-steps,package} "$repository/README.md"
}

# add_first_release ROOT: a package with nothing but the conffile that an upgrade must take over.
add_first_release() {
  local tree=$1/test/first-release
  install -d -m 0755 "$tree"/{DEBIAN,etc/corestage}
  printf '%s\n' 'brokerName = broker-a' 'namesrvAddr = 127.0.0.1:9876' 'storePathRootDir = /var/lib/corestage/store' \
    >"$tree/etc/corestage/broker.conf"
  echo /etc/corestage/broker.conf >"$tree/DEBIAN/conffiles"
  printf '%s\n' 'Package: corestage' 'Version: 0.1.0-0' 'Architecture: all' 'Maintainer: nobody' 'Description: old' \
    >"$tree/DEBIAN/control"
  dpkg-deb --build "$tree" >/dev/null
}

# add_tests ROOT CORESTAGE: puts the scripts and three versions of the package in ROOT/test.
add_tests() {
  add_scripts "$1"
  add_first_release "$1"
  for revision in 1 2; do
    DPKG_DEB_COMPRESSOR_TYPE=none DEB_REVISION=$revision "$repository/packaging/deb/build" "$2" "$1/test" >/dev/null
  done
}

# as_user NAME MEMLOCK_KIB COMMAND...: as a new session of that user would run it.
as_user() (
  ulimit -l "$2"
  exec setpriv --reuid "$1" --regid "$1" --clear-groups env "HOME=$(getent passwd "$1" | cut -d: -f6)" "${@:3}"
)
