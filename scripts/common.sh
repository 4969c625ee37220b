# shellcheck shell=bash
# Installing packages and toolchains, for the scripts beside this file.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

install_packages() {
    if ! command -v apt-get > /dev/null; then
        echo "error: Install your system's equivalent of these Debian packages, then try again: $*" >&2
        exit 1
    fi
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends \
        -o DPkg::Lock::Timeout=300 "$@" > /dev/null
}

# Takes PROGRAM:PACKAGE pairs, and installs the packages whose programs are missing.
install_programs() {
    local pair missing=()
    for pair in "$@"; do
        command -v "${pair%%:*}" > /dev/null || missing+=("${pair#*:}")
    done
    [ ${#missing[@]} = 0 ] || install_packages "${missing[@]}"
}

# Takes a Debian package and a file, and saves the package as that file without installing it.
download_package() {
    local draft
    draft=$(mktemp -d)
    as_root apt-get update -qq
    # Without this, apt warns that its own user cannot write there.
    (cd "$draft" && apt-get download -qq -o APT::Sandbox::User="$(id -un)" "$1")
    mv "$draft"/*.deb "$2"
    rmdir "$draft"
}

# Takes a stamp file, a text that describes a step's inputs, and the step's command. Runs the command unless it has
# already finished with those inputs. The stamp is written last, so an interrupted step is done again.
step() {
    [ "$(cat "$1" 2> /dev/null)" != "$2" ] || return 0
    mkdir -p "$(dirname "$1")"
    rm -f "$1"
    "${@:3}"
    echo "$2" > "$1"
}

# Without a micromamba on the PATH, this puts conda-forge's there, from target/toolchains.
require_micromamba() {
    local home=$root/target/toolchains/micromamba platform
    ! command -v micromamba > /dev/null || return 0
    if [ ! -e "$home/done" ]; then
        install_programs curl:curl bzip2:bzip2 >&2
        platform=linux-$(uname -m | sed s/x86_64/64/)
        mkdir -p "$home"
        curl -fsSL "https://conda.anaconda.org/conda-forge/$platform/micromamba-2.9.0-0.tar.bz2" |
            tar -xjC "$home" bin/micromamba || return
        touch "$home/done"
    fi
    PATH=$home/bin:$PATH
}

# Takes a directory, then conda-forge packages, and replaces the directory with an environment that has them.
install_conda_packages() {
    local prefix=$1 downloads status=0
    shift
    require_micromamba || return
    rm -rf "$prefix"
    mkdir -p "$(dirname "$prefix")"
    downloads=$(mktemp -d "$prefix.XXXXXX")
    micromamba create --quiet --yes --root-prefix "$downloads" --prefix "$prefix" \
        --override-channels --channel conda-forge "$@" >&2 || status=$?
    rm -rf "$downloads"
    return $status
}

# Takes a least version, then a command that prints a version. Succeeds if that one is at least as new.
has_version() {
    local found
    found=$("${@:2}" 2> /dev/null | grep -oE '[0-9]+(\.[0-9]+)*' | sed -n 1p) || return
    printf '%s\n' "$1" "$found" | sort --check=quiet --version-sort
}

# Takes a conda-forge package, a least version, and a command that prints the version. If the one on the PATH is
# older or missing, this puts conda-forge's in front of it, from target/toolchains.
require_toolchain() {
    local prefix=$root/target/toolchains/$1
    ! has_version "${@:2}" || return 0
    if [ ! -e "$prefix/version-$2" ]; then
        echo "Fetching $1 $2, since \`$3\` is older or missing" >&2
        if ! install_conda_packages "$prefix" "$1=$2"; then
            echo "error: This needs $1 $2 or later; put its \`$3\` on the PATH" >&2
            exit 1
        fi
        touch "$prefix/version-$2"
    fi
    PATH=$prefix/bin:$PATH
}

require_python() {
    require_toolchain python "$(cat "$root/.python-version")" python3 --version
}

# Also sets JAVA_HOME, so that Maven runs on the same JDK.
require_java() {
    require_toolchain openjdk 25 javac --version
    JAVA_HOME=$(java -XshowSettings:properties -version 2>&1 | sed -n 's/^ *java\.home = //p')
    export JAVA_HOME
}

# Takes a pom under tests/servers, a directory, and any further goals. Puts the pom's jars into `jars` there.
install_jars() {
    require_toolchain maven 3.10 mvn --batch-mode --version
    require_java
    rm -rf "$2/jars" "$2/maven"
    mvn --batch-mode --quiet --file "$1" -Dinstall.directory="$2" validate dependency:copy-dependencies "${@:3}" >&2
}

make_virtual_environment() {
    python3 -c 'import ensurepip' 2> /dev/null || install_packages python3-venv
    python3 -m venv --clear "$1"
    "$1/bin/pip" install --quiet "${@:2}"
}

# Takes a directory for a virtual environment, then PyPI packages with their versions.
install_python_programs() {
    require_python
    step "$1.stamp" "$(python3 --version) ${*:2}" make_virtual_environment "$@"
}

# Takes a class path, a directory for the classes, then javac's other arguments.
compile_against_hadoop() {
    rm -rf "$2"
    # The two lints left out are about Hadoop's jars: their manifests and annotations name classes that are not there.
    javac -Xlint:all,-path,-classfile -Werror -proc:none -cp "$1" -d "$2" "${@:3}"
}
