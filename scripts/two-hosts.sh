# shellcheck shell=bash
# For test-launchers and test-slurm, which source it: two hosts made of namespaces,
# and the checks that every launcher must pass on them.
#
# The script starts again in network, mount, host-name and process namespaces of its
# own, so all that it starts ends with it. It is then on node1, in a temporary directory.

fail() {
  echo "${0##*/}: $*" >&2
  exit 1
}

# need PACKAGES TOOL...
need() {
  for tool in "${@:2}"; do
    command -v "$tool" >/dev/null || fail "$tool is missing; on Debian: apt-get install $1"
  done
}

PATH=$PATH:/usr/sbin
root=$(realpath "$(dirname "$0")/..")
if [[ $$ != 1 || -z ${TWO_HOSTS:-} ]]; then
  need "golang iproute2 util-linux" go ip unshare nsenter
  dir=$(mktemp -d)
  trap 'rm -rf "$dir"' EXIT
  CGO_ENABLED=0 go -C "$root" build -buildvcs=false -o "$dir" ./examples/heat ./scripts/jobcheck
  as_root=()
  [[ $EUID == 0 ]] || as_root=(--map-root-user)
  TWO_HOSTS=$dir unshare "${as_root[@]}" --net --mount --uts --pid --mount-proc --kill-child "$(realpath "$0")" "$@"
  exit
fi

dir=$TWO_HOSTS
cd "$dir" || exit
chmod 755 .
unset TWO_HOSTS "${!SLURM_@}" "${!PMI@}" "${!OMPI_@}" "${!WEFT_@}" RANK WORLD_SIZE MASTER_ADDR MASTER_PORT
export TMPDIR=$dir

printf '%s\n' "127.0.0.1 localhost" "10.0.0.1 node1" "10.0.0.2 node2" >hosts
mount --bind hosts /etc/hosts
hostname node1
touch node2.net node2.uts
unshare --net=node2.net --uts=node2.uts hostname node2

# on HOST COMMAND...
cat >on <<ON
#!/bin/sh
[ "\$1" = node1 ] && shift && exec "\$@"
shift && exec nsenter --net="$dir/node2.net" --uts="$dir/node2.uts" "\$@"
ON
# ssh [OPTION...] HOST SHELL-TEXT, for the launchers: as under the real one, the variables stay behind.
mkdir bin
PATH=$dir/bin:$PATH
cat >bin/ssh <<SSH
#!/bin/sh
while [ "\${1#-}" != "\$1" ]; do shift; done
host=\$1 && shift
exec "$dir/on" "\$host" env -i PATH="$PATH" HOME="$dir" TMPDIR="$dir" sh -c "\$*"
SSH
# report COMMAND...: a launcher may exit with 0 while a rank has failed, so each reports its own end.
cat >report <<'REPORT'
#!/bin/sh
"$@"
echo "status $?"
REPORT
chmod +x on bin/ssh report

ip link add eth0 type veth peer name eth0 netns "$dir/node2.net"
for n in 1 2; do
  printf '%s\n' "link set lo up" "address add 10.0.0.$n/24 dev eth0" "link set eth0 up" | ./on node$n ip -batch -
done

heat=("$dir/heat" --size 101 --steps 40)
checksum=$("${heat[@]}")
[[ $checksum == checksum=* ]] || fail "with no launcher, heat printed: $checksum"

# attempt COMMAND...: sets status, and leaves the sorted output in got.
attempt() {
  status=0
  "$@" >stdout 2>stderr </dev/null || status=$?
  got=$(sort stdout)
}

# expect WHAT OUTPUT COMMAND...: the command must succeed, and print those lines in any order.
expect() {
  attempt "${@:3}"
  [[ $status == 0 && $got == "$(sort <<<"$2")" ]] ||
    fail "$1: want status 0 and:"$'\n'"$2"$'\n'"got status $status and:"$'\n'"$(cat stdout stderr)"
}

# check_heat NAME LAUNCH N: LAUNCH N COMMAND... starts N ranks, the first half on node1.
check_heat() {
  expect "$1: heat on $3 ranks" "$(echo "$checksum" && seq "$3" | sed 's/.*/status 0/')" "$2" "$3" "$dir/report" "${heat[@]}"
}

# check NAME LAUNCH [STATUS]: STATUS is a pattern for the launcher's own, after an abort with 42.
check() {
  for ranks in 1 2 6; do check_heat "$1" "$2" $ranks; done
  expect "$1: values" "$(printf 'rank %d of 4 on node%d\n' 0 1 1 1 2 2 3 2)" "$2" 4 "$dir/jobcheck" exchange "$(mktemp -d)"
  for way in abort-and-stay abort; do
    attempt "$2" 4 "$dir/jobcheck" $way
    if [[ ! $status =~ ^(${3:-42})$ ]] || grep -q outlived stderr; then
      fail "$1: $way with 42 ended the job with $status: $(cat stdout stderr)"
    fi
  done
  echo "ok: $1: $checksum; status $status after an abort"
}

# limited COMMAND...: a job that hangs is a failure.
limited() { timeout --kill-after=5 120 "$@"; }
