//! Older kernels: Debian's Linux 6.1 under QEMU, and an imitation of 4.18.
//!
//! Neither has passthrough or can resend a request, and 6.1 treats a FUSE file's cached pages and size differently from
//! newer kernels. For each, one test runs this very test program again, on the tests that [`IN_THE_GUEST`] or
//! [`IN_THE_IMITATION`] selects. The guest has the host's `/usr`, a disk of its own and no network.

use std::process::Command;

use crate::support::*;

const KERNEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/test-servers/older-kernel");
const IN_THE_GUEST: &str = "scratch:: older_kernel::on_any_kernel:: reloading::a_reload reloading::requests \
    recovery::readers recovery::no_call_fails archives::links mounting::unmount running::streams";
const IMITATION: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/servers/older-kernel/imitate.c");
const IN_THE_IMITATION: &str = "scratch:: older_kernel::on_any_kernel:: reloading:: recovery:: verdicts:: running:: \
    lifecycle:: mounting:: sharing:: users:: profiles:: archives::every_member archives::links";

/// Both programs keep their paths, since the tests know the binary by its own. `fusermount3 -u` reads `mtab`.
const MAKE_DISK: &str = r#"
    mkdir -p disk/etc; cp -a /etc/{passwd,group,alternatives} disk/etc; ln -s /proc/self/mounts disk/etc/mtab
    cp --parents "$TESTS" "$SIDEFS" disk
    printf 'uname -r; PATH=/usr/sbin:/usr/bin SIDEFS_TEST_ALL=1 %q --color never %s' "$TESTS" "$FILTERS" > disk/script
    /sbin/mkfs.ext4 -q -d disk disk.img 32G"#;

/// The processor is emulated, so this also works where there is no KVM. Emulation is faster with one
/// plain processor and with `norandmaps`, which lets QEMU reuse a program's translated code when it is started again.
const BOOT: &str = r#"
    timeout 1800 qemu-system-x86_64 -accel tcg -cpu Nehalem -m 2G -nodefaults -display none -serial stdio -no-reboot \
        -kernel "$KERNEL/vmlinuz" -initrd "$KERNEL/initrd" \
        -append 'console=ttyS0 quiet panic=-1 mitigations=off norandmaps' \
        -drive file=disk.img,format=raw,if=virtio,cache=unsafe \
        -virtfs local,path=/usr,mount_tag=usr,security_model=none,readonly=on,multidevs=remap"#;

#[test]
fn the_core_of_the_suite_passes_on_linux_6_1() {
    if std::env::var_os("SIDEFS_TEST_ALL").is_none_or(|all| all != "1") {
        return skip("it is slow; run `scripts/install-older-kernel`, then set `SIDEFS_TEST_ALL=1`");
    }
    assert!(std::path::Path::new(KERNEL).join("vmlinuz").exists(), "run `scripts/install-older-kernel` first");
    let (sandbox, passed) = (Sandbox::new(), all_passed(IN_THE_GUEST));
    let (tests, sidefs) = (std::env::current_exe().unwrap(), env!("CARGO_BIN_EXE_sidefs"));
    sandbox.sh(MAKE_DISK).env("TESTS", &tests).env("SIDEFS", sidefs).env("FILTERS", IN_THE_GUEST).ok();
    let Outcome { stdout: console, stderr, .. } = sandbox.sh(BOOT).env("KERNEL", KERNEL).run();
    assert!(["6.1.", &passed, "exit status: 0"].iter().all(|words| console.contains(words)), "{console}{stderr}");
}

/// What this program prints if the tests that `filters` select all pass. A filter that no longer matches is an error.
fn all_passed(filters: &str) -> String {
    let list =
        |filters: &str| Command::new(std::env::current_exe().unwrap()).arg("--list").args(filters.split(' ')).ok();
    filters.split(' ').for_each(|filter| assert!(list(filter).contains(": test"), "no test matches `{filter}`"));
    format!("test result: ok. {} passed", list(filters).matches(": test").count())
}

/// Builds the imitation in `sandbox`, and returns the variables that put a process and its descendants under it.
fn imitation(sandbox: &Sandbox) -> [(String, String); 2] {
    sandbox.sh("cc -std=c23 -Wall -Wextra -Werror -shared -fPIC -o imitate.so \"$C\"").env("C", IMITATION).ok();
    [("LD_PRELOAD".into(), sandbox.path("imitate.so").display().to_string()), ("INSTALL_FILTER".into(), "1".into())]
}

#[test]
fn the_core_of_the_suite_passes_with_only_what_linux_4_18_has() {
    if std::env::var_os("SIDEFS_TEST_ALL").is_none_or(|all| all != "1") {
        return skip("it is slow; set `SIDEFS_TEST_ALL=1`");
    }
    let (sandbox, mut tests) = (Sandbox::new(), Command::new(std::env::current_exe().unwrap()));
    let report = tests.args(["--color", "never"]).args(IN_THE_IMITATION.split(' ')).envs(imitation(&sandbox)).run();
    assert!(report.stdout.contains(&all_passed(IN_THE_IMITATION)), "{}{}", report.stdout, report.stderr);
}

#[test]
fn doctor_says_what_a_kernel_lacks_and_only_such_a_kernel_has_its_requests_kept() {
    if !needs_root() || !needs(&["cc"]) {
        return;
    }
    let keeps_requests = |node: &Node| {
        node.sh(&format!("ls -l /proc/{}/fd/ || true", node.server_pid())).ok().contains("sidefs-requests")
    };
    let mut sandbox = Sandbox::new();
    let variables = imitation(&sandbox);
    sandbox.environment.extend(variables);
    let old = Node::start_in(sandbox, "");
    let report = old.sh("sidefs doctor").ok();
    for cost in ["No `pidfd_open`", "No `openat2`", "No `RESOLVE_CACHED`", "passthrough  Off"] {
        assert!(report.lines().any(|line| line.starts_with("WARN") && line.contains(cost)), "{report}");
    }
    assert!(keeps_requests(&old));
    // Passthrough came in the same release as resending.
    let new = Node::start();
    if new.status()["passthrough"] == true {
        assert!(!keeps_requests(&new) && !new.sh("sidefs doctor").ok().contains("WARN   kernel"));
    }
}

#[test]
fn a_kernel_below_the_floor_is_refused_by_name() {
    if !needs(&["setarch"]) {
        return;
    }
    let (sandbox, refusal) = (Sandbox::new(), "needs Linux 4.18 or later, and this is 2.6.");
    sandbox.sh("setarch --uname-2.6 sidefs mount mnt --cache-dir cache").fails(&[refusal]);
    assert!(!sandbox.path("mnt").exists());
    let report = sandbox.sh("setarch --uname-2.6 sidefs doctor --mount mnt").exits(1).stdout;
    assert!(report.starts_with("ERROR  kernel") && report.contains(refusal), "{report}");
}

/// What tasks rely on and kernels do differently. These run on the host as well.
mod on_any_kernel {
    use crate::support::*;

    /// Runs `test` on root's node, and then on an ordinary user's.
    fn with_and_without_root(test: impl Fn(&Node)) {
        if needs_root() && needs(&["python3", "fusermount3"]) {
            test(&Node::start());
            private_mounts_with_fuse();
            test(&Node::start_in(Sandbox::owned_by(User::ALICE), ""));
        }
    }

    fn task(node: &Node, script: &str) -> String {
        node.sh("timeout 200 sidefs run --discard -- bash -euc \"$TASK\"").env("TASK", script).ok()
    }

    #[test]
    fn a_reader_that_follows_a_log_gets_what_is_appended() {
        let by_hand = "exec 3>> log; echo one >&3; exec 4< log; cat <&4; echo two >&3; stat log > /dev/null; cat <&4";
        // Each line is written only once `tail` has shown the one before it.
        let with_tail = "exec 3>> log; exec 4< <(exec tail -f -s 0.1 log); trap \"kill $!\" EXIT
            for line in one two three; do echo $line >&3; head -c $((${#line} + 1)) <&4; done";
        with_and_without_root(|node| {
            assert_eq!(task(node, by_hand), "one\ntwo");
            assert_eq!(task(node, with_tail), "one\ntwo\nthree");
        });
    }

    #[test]
    fn an_open_reader_sees_a_file_overwritten_in_place() {
        let script = "python3 -S - <<'END'
import os
writer = os.open('f', os.O_CREAT | os.O_WRONLY); os.write(writer, b'a' * 9000)
reader = os.open('f', os.O_RDONLY); assert os.pread(reader, 9999, 0) == b'a' * 9000
os.pwrite(writer, b'bb', 4095); assert os.pread(reader, 4, 4094) == b'abba'
os.pwrite(os.open('f', os.O_WRONLY), b'c', 0); assert os.pread(reader, 2, 0) == b'ca'
os.ftruncate(writer, 1); os.pwrite(writer, b'd', 3); print(os.pread(reader, 9999, 0))
END";
        with_and_without_root(|node| assert_eq!(task(node, script), r"b'c\x00\x00d'"));
    }

    #[test]
    fn mappings_reads_and_writes_agree() {
        let script = "python3 -S - <<'END'
import mmap, os
writer = os.open('f', os.O_CREAT | os.O_WRONLY); os.write(writer, b'a' * 9000)
seen = mmap.mmap(os.open('f', os.O_RDONLY), 0, prot=mmap.PROT_READ); assert seen[:] == b'a' * 9000
os.pwrite(writer, b'b', 5000); assert seen[4999:5002] == b'aba'
shared = mmap.mmap(os.open('f', os.O_RDWR), 0); shared[5001] = ord('c'); os.pwrite(writer, b'd', 5002)
assert seen[5000:5003] == b'bcd'; shared.close(); seen.close()
END
            tr -d a < f";
        with_and_without_root(|node| assert_eq!(task(node, script), "bcd"));
    }

    #[test]
    fn a_file_is_one_file_under_all_its_names() {
        let script = "echo one > a; exec 3>> a 4< a; cat <&4
            ln a b; mv a c; echo two >> b; cat <&4; rm b; echo three >&3; cat c
            echo other > d; mv d c; echo four >&3; cat - c <&4";
        with_and_without_root(|node| assert_eq!(task(node, script), "one\ntwo\none\ntwo\nthree\nthree\nfour\nother"));
    }

    #[test]
    fn output_is_delivered_with_what_was_written_through_a_mapping() {
        let script = "sidefs run --output out -- bash -euc \"$TASK\"; cat out/d/log out/mapped; ls -A mnt/containers";
        let task = "mkdir d; echo one > d/log; echo two >> d/log; echo xxxxx > mapped
            python3 -Sc \"import mmap, os; mmap.mmap(os.open('mapped', os.O_RDWR), 0)[:5] = b'three'; os._exit(0)\"";
        with_and_without_root(|node| assert_eq!(node.sh(script).env("TASK", task).ok(), "one\ntwo\nthree"));
    }

    #[test]
    fn a_swallowed_failed_read_gives_125() {
        with_and_without_root(|node| {
            let origin = Origin::start();
            let url = origin.put("f", "content");
            let mut run = node.sidefs(["run", "--discard", "--files", &url, "--", "sh", "-c"]);
            origin.intercept(|request| request.is_get.then_some(Trouble::Status(404)));
            let outcome = run.arg("cat f || echo swallowed").exits(125).says(&[&url]);
            assert_eq!(outcome.stdout, "swallowed\n");
        });
    }
}
