# shellcheck shell=bash
# What the scripts that build and check packages share.

# shellcheck source=scripts/common.sh
. "$(dirname "${BASH_SOURCE[0]}")/common.sh"

# That of RHEL 8, whose kernel is also the oldest that sidefs supports.
oldest_glibc=2.28

fail() {
    echo "error: $1" >&2
    [ $# -lt 2 ] || echo "hint: $2" >&2
    exit 1
}

architecture_of() {
    case $(LC_ALL=C readelf --file-header "$1") in
        *X86-64*) echo x86_64 ;;
        *AArch64*) echo aarch64 ;;
        *) fail "\`$1\` is not a program for x86_64 or aarch64" ;;
    esac
}

# Prints the newest version of glibc whose symbols a binary uses, or the oldest that sidefs supports if that is newer.
glibc_needed_by() {
    { echo $oldest_glibc && readelf --version-info "$1" | grep -oP 'GLIBC_\K[0-9]+\.[0-9]+'; } | sort -V | tail -n 1
}

libraries_needed_by() {
    readelf --dynamic "$1" | sed -n 's/.*(NEEDED).*\[\(.*\)\]/\1/p'
}

# Takes an architecture, and prints a root directory that has the oldest glibc for it.
oldest_system() {
    local prefix=$root/target/toolchains/glibc-$1
    step "$prefix.stamp" $oldest_glibc install_conda_packages "$prefix" "sysroot_linux-${1/x86_64/64}=$oldest_glibc"
    echo "$prefix/$1-conda-linux-gnu/sysroot"
}
