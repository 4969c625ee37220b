# shellcheck shell=bash
# Installing system packages, for the scripts beside this file.

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

install_packages() {
    if ! command -v apt-get > /dev/null; then
        echo "error: Install your system's equivalent of these Debian packages, then try again: $*" >&2
        exit 1
    fi
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "$@" > /dev/null
}

# Takes PROGRAM:PACKAGE pairs, and installs the packages whose programs are missing.
install_programs() {
    local pair missing=()
    for pair in "$@"; do
        command -v "${pair%%:*}" > /dev/null || missing+=("${pair#*:}")
    done
    [ ${#missing[@]} = 0 ] || install_packages "${missing[@]}"
}

# Takes a directory for a virtual environment, then PyPI packages, the last of which has a program of its own name.
install_python_programs() {
    [ ! -x "$1/bin/${*: -1}" ] || return 0
    python3 -c 'import ensurepip' 2> /dev/null || install_packages python3-venv
    python3 -m venv "$1"
    "$1/bin/pip" install --quiet "${@:2}"
}

# Prints the path of a micromamba: the one on the PATH, else conda-forge's build, fetched into target/.
find_micromamba() {
    local home=$PWD/target/micromamba platform
    command -v micromamba && return
    if [ ! -x "$home/bin/micromamba" ]; then
        install_programs curl:curl bzip2:bzip2 >&2
        platform=linux-$(uname -m | sed s/x86_64/64/)
        mkdir -p "$home"
        curl -fsSL "https://conda.anaconda.org/conda-forge/$platform/micromamba-1.5.8-0.tar.bz2" |
            tar -xjC "$home" bin/micromamba || return
    fi
    echo "$home/bin/micromamba"
}
