//! The packages, each installed in a copy of the system and used from there.
//!
//! They are built from the binary under test, unless `SIDEFS_TEST_PACKAGES` lists ready ones, as
//! `scripts/release-check` does.

use super::{Machine, REPOSITORY};
use crate::mounting::with_personal_node;
use crate::support::*;

const EMULATE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/servers/emulate-aarch64");
const PACKAGING: &[&str] = &["dpkg-deb", "rpmbuild", "readelf", "strip", "patchelf"];

/// A package manager's commands.
struct Manager {
    install: &'static str,
    remove: &'static str,
}

const DPKG: Manager = Manager { install: "dpkg --install", remove: "dpkg --purge sidefs" };
/// On Debian, rpm does not know of anything that is installed.
const RPM: Manager = Manager { install: "rpm --upgrade --force --nodeps", remove: "rpm --erase sidefs" };

impl Machine {
    fn for_packages() -> Option<Self> {
        let machine = needs(PACKAGING).then(Self::new)??;
        // Slim images tell dpkg to leave manuals out.
        machine.sh("rm -f /etc/dpkg/dpkg.cfg.d/* /usr/{,local/}bin/sidefs").ok();
        Some(machine)
    }

    /// Puts the package of this format in the sandbox, and returns its path.
    fn package(&self, format: &str) -> String {
        let Ok(ready) = std::env::var("SIDEFS_TEST_PACKAGES") else {
            return self
                .sh(&format!("{REPOSITORY}/scripts/build-packages --format {format} --output . bin/sidefs"))
                .ok();
        };
        let ending = format.replace("tar", "tar.gz").replace("wheel", "whl");
        let package = ready.lines().find(|path| path.ends_with(&ending)).expect("each format should be listed");
        self.sh("cp \"$PACKAGE\" .; realpath \"${PACKAGE##*/}\"").env("PACKAGE", package).ok()
    }

    /// Runs the example by `script`, as an ordinary user who has only the system's programs and those in `bin`.
    #[track_caller]
    fn run_example(&self, bin: &str, script: &str) {
        assert_is_joined(&self.0.sh_as(User::ALICE, &format!("PATH={bin}:/usr/bin:/bin; {script}")).ok());
    }
}

#[track_caller]
fn assert_is_joined(output: &str) {
    assert_eq!(output.lines().count(), include_str!("../../../examples/movie-join/ratings.dat").lines().count());
    assert!(output.starts_with("1\tMetropolis (1927)\t5\tloved it\n"), "{output}");
}

fn installs_runs_the_example_and_upgrades_under_a_running_node(machine: &Machine, manager: &Manager, package: &str) {
    let install = format!("{} {package}", manager.install);
    machine.sh(&format!("{install}; id sidefs")).ok();
    machine.sh("cd /usr/lib/sidefs/slurm; ./task-prolog; test -x epilog").ok();
    assert!(machine.sh("man sidefs-container-create").ok().contains("--link-into"));
    let completion = machine.sh(". /usr/share/bash-completion/completions/sidefs; complete -p sidefs").ok();
    assert!(completion.contains("_sidefs"), "{completion}");

    let verify = "systemd-analyze verify /usr/lib/systemd/system/sidefs.service
        XDG_RUNTIME_DIR=$PWD systemd-analyze --user verify /usr/lib/systemd/user/sidefs.service";
    let complaints = machine.sh(verify).exits(0).stderr;
    assert!(!complaints.contains("sidefs"), "{complaints}");

    machine.sh("mount -t sidefs sidefs /run/sidefs").ok();
    machine.run_example("/usr/bin", "timeout 200 /usr/share/doc/sidefs/examples/movie-join/run");
    assert!(machine.status("resources") > 0);

    machine.sh("echo kept > $(sidefs container create c)/note").ok();
    machine.sh(&install).exits(0).says(&["Reloaded"]);
    // The administrator's config outlives an upgrade, even a config that is wrong.
    let spoil = "echo 'no_such_key = 1' >> /etc/sidefs/config.toml";
    machine.sh(&format!("{spoil}; {install}")).exits(0).says(&["not reloaded"]);
    assert_eq!(machine.sh("timeout 20 cat /run/sidefs/containers/c/note").ok(), "kept");

    machine.sh(&format!("sidefs container remove c --discard; {}", manager.remove)).ok();
    machine.sh("for path in /etc/sidefs/config.toml /usr/{bin,lib,share/doc}/sidefs; do test ! -e $path; done").ok();
    machine.assert_nothing_is_left();
}

#[test]
fn the_deb_installs_runs_the_example_and_upgrades_under_a_running_node() {
    let Some(machine) = needs(&["systemd-analyze", "man"]).then(Machine::for_packages).flatten() else { return };
    installs_runs_the_example_and_upgrades_under_a_running_node(&machine, &DPKG, &machine.package("deb"));
    machine.sh("test ! -e /etc/sidefs").ok();
}

#[test]
fn the_rpm_does_all_that_the_deb_does() {
    let Some(machine) = needs(&["systemd-analyze", "man"]).then(Machine::for_packages).flatten() else { return };
    let package = machine.package("rpm");
    installs_runs_the_example_and_upgrades_under_a_running_node(&machine, &RPM, &package);

    // rpm was told not to check these, so each must be one that RHEL 8 is known to have.
    let requirements = machine.sh(&format!("rpm --query --requires --package {package}")).ok();
    let programs = "/bin/sh /usr/bin/env /usr/sbin/useradd coreutils fuse3 grep sed util-linux";
    let is_known = |name: &str| name.contains(['(', ')']) || programs.split(' ').any(|known| known == name);
    assert!(requirements.lines().all(is_known) && !requirements.contains("Zstd"), "{requirements}");
    assert!(requirements.contains("libc.so.6(GLIBC_2.") && requirements.contains("fuse3"), "{requirements}");

    // What RHEL's mlocate installs, after sidefs.
    let spec =
        "Name: mlocate\nVersion: 1\nRelease: 1\nSummary: x\nLicense: x\n%description\n%files\n/etc/updatedb.conf";
    machine.0.write("mlocate.spec", spec);
    machine.0.write("mlocate/etc/updatedb.conf", "PRUNEFS = \"9p afs\"\n");
    machine.sh("rpmbuild --quiet -bb --buildroot $PWD/mlocate mlocate.spec").ok();
    let after = |script: &str| machine.sh(&format!("{script} >&2; cat /etc/updatedb.conf")).ok();
    let both = format!("{0} {package} >&2; {0} rpmbuild/RPMS/*/*.rpm", RPM.install);
    assert_eq!(after(&both), "PRUNEFS = \"fuse.sidefs 9p afs\"");
    assert_eq!(after(RPM.remove), "PRUNEFS = \"9p afs\"");
}

#[test]
fn an_ordinary_user_unpacks_the_tarball_and_runs_the_example() {
    let Some(machine) = Machine::for_packages() else { return };
    let unpack = format!("tar -xf {}; realpath *", machine.package("tar"));
    let top = machine.0.sh_as(User::ALICE, &unpack).ok();
    let example = format!("timeout 200 {top}/share/doc/sidefs/examples/movie-join/run");
    machine.run_example(&format!("{top}/bin"), &with_personal_node(&example));
    machine.sh(&format!("cd {top}; test -x sbin/mount.sidefs; test -f etc/sidefs/config.toml")).ok();
}

#[test]
fn an_ordinary_user_installs_the_wheel_with_pip_and_runs_the_example() {
    let Some(machine) = Machine::for_packages() else { return };
    let install = format!(
        "/usr/bin/python3 -m venv venv; venv/bin/pip install --no-index --disable-pip-version-check {}",
        machine.package("wheel")
    );
    machine.0.sh_as(User::ALICE, &install).ok();
    machine.sh(&format!("cp -R {REPOSITORY}/examples .; chmod -R a+rX examples")).ok();
    machine.run_example("$HOME/venv/bin", &with_personal_node("timeout 200 ../examples/movie-join/run"));
}

#[test]
fn a_package_asks_for_what_its_binary_needs_and_not_for_the_compilers_own_libraries() {
    let Some(machine) = Machine::for_packages() else { return };
    let foreign_compiler =
        "mkdir compiler; cp /lib/*/libgcc_s.so.1 compiler; echo $PWD/compiler > /etc/ld.so.conf.d/0.conf
        cp bin/sidefs built; patchelf --set-rpath $PWD/compiler built; ldd built";
    assert!(machine.sh(foreign_compiler).ok().contains("/compiler/libgcc_s.so.1"));
    // dpkg refuses a package that depends on anything but what is installed.
    machine.sh(&format!("dpkg --install $({REPOSITORY}/scripts/build-deb built .)")).ok();
    assert_eq!(machine.sh("patchelf --print-rpath /usr/bin/sidefs").ok(), "");
    let glibc = machine.sh("objdump -T built | grep -oP 'GLIBC_\\K[0-9.]+' | sort -V | tail -n 1").ok();
    let depends = machine.sh("dpkg-query --show --showformat '${Depends}' sidefs").ok();
    assert!(depends.contains("libgcc-s1") && depends.contains(&format!("libc6 (>= {glibc})")), "{depends}");
}

#[test]
fn what_cannot_be_packaged_is_refused() {
    if !needs(PACKAGING) {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.write("text", "no program");
    for (arguments, words) in [("--format zip", "`zip`"), ("riscv64", "neither"), ("text", "not a program")] {
        sandbox.sh(&format!("{REPOSITORY}/scripts/build-packages --output out {arguments}")).fails(&[words]);
    }
    assert!(!sandbox.path("out").exists());
}

#[test]
fn the_deb_keeps_updatedb_out_of_the_mounts_until_it_is_purged() {
    let plocate = format!("{REPOSITORY}/target/test-servers/plocate.deb");
    if !std::path::Path::new(&plocate).exists() {
        return skip("it needs plocate's package; `scripts/install-plocate` fetches it");
    }
    let Some(machine) = Machine::for_packages() else { return };
    let (install, settings) =
        (format!("{} {}", DPKG.install, machine.package("deb")), || machine.sh("cat /etc/updatedb.conf").ok());
    machine.sh(&format!("dpkg --purge plocate mlocate; {install}; test ! -e /etc/updatedb.conf")).ok();
    machine.sh(&format!("dpkg --install {plocate}")).ok();
    let changed = settings();
    machine.sh(&install).ok();
    assert_eq!(settings(), changed);

    let (node, origin) = (Node::start(), Origin::start());
    node.sh("touch member; tar -czf a.tgz member").ok();
    origin.copy(&node, &["a.tgz"]);
    node.create(&format!("--archives {}", origin.url("a.tgz")));
    let crawl = || drop(node.sh("timeout 60 /usr/sbin/updatedb.plocate --database-root $PWD --output index").ok());
    assert_eq!(origin.traffic(crawl), (0, 0));
    // The updatedb of GNU findutils needs no setting, since it runs as an ordinary user.
    let stranger = || drop(node.sh_as(User::BOB, "timeout 60 find $SIDEFS_MOUNT").run());
    assert_eq!(origin.traffic(stranger), (0, 0));
    // No setting reaches root's own `find` and `du`, so the docs give these options.
    let by_hand = "find . -xdev; find . -fstype fuse.sidefs -prune -o -print; du -x .";
    assert_eq!(origin.traffic(|| drop(node.sh(by_hand).ok())), (0, 0));

    machine.sh("dpkg --purge sidefs").ok();
    assert!(!machine.sh("dpkg --verify plocate").run().stdout.contains("updatedb.conf"), "{}", settings());
    assert_ne!(origin.traffic(crawl), (0, 0));

    for (own, changed) in [
        ("PRUNEFS = \"9p afs\"", "PRUNEFS = \"fuse.sidefs 9p afs\""),
        ("#PRUNEFS=\"afs\"", "#PRUNEFS=\"afs\"\nPRUNEFS=\"fuse.sidefs\""),
        ("PRUNEFS=\"afs FUSE.SIDEFS\"", "PRUNEFS=\"afs FUSE.SIDEFS\""),
    ] {
        std::fs::write("/etc/updatedb.conf", own).unwrap();
        machine.sh(&format!("{REPOSITORY}/mount-helpers/debian/postinst configure")).ok();
        assert_eq!(settings(), changed);
        machine.sh(&format!("{REPOSITORY}/mount-helpers/debian/postrm purge")).ok();
        assert_eq!(settings(), own);
    }
}

#[test]
#[ignore = "it needs a cross build; `scripts/release-check` runs it"]
fn each_package_for_aarch64_installs_and_runs_the_example_under_emulation() {
    let Some(machine) = Machine::for_packages() else { return };
    // The loader looks for that glibc in /lib64, where it does not disturb this machine's own.
    let glibc = std::env::var("SIDEFS_TEST_SYSTEM").expect("it should name a root directory for aarch64");
    machine.sh(&format!("cp -an {glibc}/lib64/*.so* /lib64/; ln -sf /lib64/ld-linux-aarch64.so.1 /lib/")).ok();
    let script = format!(
        "sidefs mount mnt --cache-dir cache; trap 'sidefs unmount --force mnt' EXIT
        SIDEFS_MOUNT=$PWD/mnt {REPOSITORY}/examples/movie-join/run"
    );
    let wheel = "/usr/bin/python3 -m venv venv; venv/bin/pip install --no-index --disable-pip-version-check \
        --platform manylinux_2_28_aarch64 --only-binary :all: --target site";
    for (format, install, bin, remove) in [
        ("deb", "dpkg --install --force-architecture --force-depends", "/usr/bin", DPKG.remove),
        ("rpm", "rpm --install --ignorearch --nodeps", "/usr/bin", RPM.remove),
        ("tar", "mkdir top; tar -C top --strip-components 1 -xf", "$PWD/top/bin", "rm -r top"),
        ("wheel", wheel, "$PWD/site/bin", "rm -r site"),
    ] {
        machine.sh(&format!("test -z \"$(command -v sidefs)\"; {install} {}", machine.package(format))).ok();
        assert!(machine.sh(&format!("readelf --file-header {bin}/sidefs")).ok().contains("AArch64"));
        let emulated = format!("PATH={bin}:$PATH; timeout 600 {EMULATE} bash -euc \"$SCRIPT\"");
        assert_is_joined(&machine.sh(&emulated).env("SCRIPT", &script).ok());
        machine.sh(remove).ok();
    }
}
