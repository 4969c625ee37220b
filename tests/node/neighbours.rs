//! One user's working directories cannot stop another's.

use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use crate::support::*;

const ALICE: User = User::ALICE;
const BOB: User = User::BOB;

/// For the Python programs below.
const PRELUDE: &str = r#"
import errno, mmap, os, resource, subprocess, sys, time
resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
def until_refused(code, action):
    for count in range(100000):
        try: action(count)
        except OSError as error:
            assert error.errno == code, error
            return count
    raise AssertionError('never refused')
def eventually(condition):
    deadline = time.time() + 60
    while not condition():
        assert time.time() < deadline
        time.sleep(0.02)
def await_metering(*descriptors):
    # Only what the kernel has cached, asked for as such, shows the mark.
    paths = [f'/proc/{os.getpid()}/fd/{it}' for it in descriptors]
    cached = lambda: subprocess.check_output(['stat', '-L', '--cached=always', '-c', '%a', *paths]).split()
    eventually(lambda: all(int(mode, 8) & 0o4000 for mode in cached()))
def pause(name):
    open(f'{os.environ["HOME"]}/{name}', 'w').close()
    eventually(lambda: not os.path.exists(f'{os.environ["HOME"]}/{name}'))
"#;

/// A sparse ext4 file system of the test's own, which is thawed and unmounted when dropped.
struct LoopDisk(PathBuf);

impl LoopDisk {
    fn new(sandbox: &Sandbox, name: &str, size: &str, options: &str) -> Self {
        let make = format!("mkfs.ext4 -q -O ^has_journal -E lazy_itable_init=1,nodiscard {options} {name}.img");
        sandbox.sh(&format!("truncate -s {size} {name}.img; {make}; mkdir {name}")).ok();
        sandbox.sh(&format!("mount -o loop,noinit_itable {name}.img {name}")).ok();
        Self(sandbox.path(name))
    }

    fn space(&self) -> rustix::fs::StatVfs {
        rustix::fs::statvfs(&self.0).unwrap()
    }

    fn available_mib(&self) -> u64 {
        (self.space().f_bavail * self.space().f_frsize) >> 20
    }

    /// Takes the disk's space from outside, until so much is available.
    fn fill_to(&self, mib: u64) {
        shell(&format!("fallocate -l {}M {}/ballast", self.available_mib() - mib, self.0.display())).ok();
    }
}

impl Drop for LoopDisk {
    fn drop(&mut self) {
        shell(&format!("fsfreeze -u {0} || true; umount -l {0}", self.0.display())).run();
    }
}

/// A node whose cache is on a disk of its own, or `None` if the test must be skipped.
fn node_on_disk(size: &str, options: &str, config: &str) -> Option<(Node, LoopDisk)> {
    (needs_root() && needs(&["python3", "mkfs.ext4"])).then(|| {
        private_mounts_with_fuse();
        let sandbox = Sandbox::new();
        let disk = LoopDisk::new(&sandbox, "cache", size, options);
        (Node::start_in(sandbox, config), disk)
    })
}

/// The command that runs a Python program as a task.
fn python(node: &Node, program: &str) -> String {
    let name = format!("task-{}.py", fastrand::u32(..));
    node.write(&name, format!("{PRELUDE}{program}"));
    format!("sidefs run --discard -- python3 {}", node.path(&name).display())
}

/// Runs `task`, and `meanwhile` once it has called `pause('paused')`.
fn while_paused(mut task: Command, home: &Path, meanwhile: impl FnOnce()) -> Outcome {
    std::thread::scope(|scope| {
        let (task, sign) = (scope.spawn(move || task.run()), home.join("paused"));
        while !sign.exists() {
            assert!(!task.is_finished(), "{:#?}", task.join());
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
        meanwhile();
        std::fs::remove_file(sign).unwrap();
        task.join().unwrap()
    })
}

fn while_alice_pauses(node: &Node, program: &str, meanwhile: impl FnOnce()) -> Outcome {
    let outcome = while_paused(node.sh_as(ALICE, &python(node, program)), &node.path("home-daemon"), meanwhile);
    assert_eq!(outcome.code, 0, "{outcome:#?}");
    outcome
}

/// Bob's task, with a resource to fetch and files to write, succeeds without a word.
#[track_caller]
fn bob_works(node: &Node) {
    let input = node.write(&format!("input-{}", fastrand::u32(..)), "input");
    let task = "mkdir d; exec 3>d/a 4>d/b 5>d/c; head -c 1M /dev/zero >&3; ls d; cat in";
    let outcome = node.sh_as(BOB, &format!("sidefs run --discard --files {input}#in -- sh -ec '{task}'")).exits(0);
    assert_eq!((&*outcome.stdout, &*outcome.stderr), ("a\nb\nc\ninput", ""));
}

fn supervisor_has(node: &Node, what: &str) -> usize {
    std::fs::read_dir(format!("/proc/{}/{what}", node.status()["supervisor_pid"])).unwrap().count()
}

fn supervisor_threads(node: &Node, name: &str) -> usize {
    let threads = std::fs::read_dir(format!("/proc/{}/task", node.status()["supervisor_pid"])).unwrap().flatten();
    threads
        .filter(|thread| std::fs::read_to_string(thread.path().join("comm")).is_ok_and(|it| it.trim() == name))
        .count()
}

#[test]
fn linking_and_unlinking_pins_no_descriptor() {
    let node = Node::start();
    let (workdir, before) = (node.create(""), supervisor_has(&node, "fd"));
    std::fs::create_dir(workdir.join("objects")).unwrap();
    for number in 0..300 {
        let (temporary, object) = (workdir.join("temporary"), workdir.join(format!("objects/{number}")));
        std::fs::write(&temporary, number.to_string()).unwrap();
        std::fs::hard_link(&temporary, &object).unwrap();
        std::fs::remove_file(&temporary).unwrap();
        assert_eq!(std::fs::read_to_string(object).unwrap(), number.to_string());
    }
    eventually("the descriptors are closed", || supervisor_has(&node, "fd") <= before + 5);
}

#[test]
fn each_user_has_a_share_of_descriptors_and_the_node_a_reserve() {
    if !needs_root() || !needs(&["python3"]) {
        return;
    }
    let mut sandbox = Sandbox::new();
    // Only the shell that mounts the node finds a limit in this file.
    sandbox.write("limit.sh", "ulimit -n 1024");
    sandbox.environment.push(("BASH_ENV".into(), sandbox.path("limit.sh").display().to_string()));
    let node = Node::start_in(sandbox, "");
    node.write("limit.sh", "");
    let hoard = "
held = []
count = until_refused(errno.EMFILE, lambda n: held.append(os.open(str(n), os.O_CREAT | os.O_WRONLY)))
assert count == (1024 - 256) * 9 // 10, count
for n in range(200): os.mkdir('gone'); held.append(os.open('gone', os.O_PATH)); os.rmdir('gone')
pause('paused')";
    let outcome = while_alice_pauses(&node, hoard, || {
        assert!(supervisor_has(&node, "fd") < 750);
        bob_works(&node);
        node.sh("sidefs reload").ok();
        bob_works(&node);
    });
    outcome.says(&["share of open files"]);
    eventually("it is logged", || node.sh("grep -q 'share of open files' cache/v1/node.log").run().code == 0);
    node.sh_as(ALICE, "sidefs run --discard -- touch again").ok();
}

#[test]
fn calls_that_hang_on_a_frozen_disk_hold_up_nobody_else() {
    if !needs_root() || !needs(&["mkfs.ext4", "fsfreeze"]) {
        return;
    }
    private_mounts_with_fuse();
    let sandbox = Sandbox::new();
    let disk = LoopDisk::new(&sandbox, "cold", "32M", "");
    // The disk is dropped first, so that it is thawed before the node is unmounted.
    let (node, disk) = (Node::start_in(sandbox, "cache_dirs = ['cache', 'cold/cache']"), disk);
    let create = |user, id: &str| (node.sh_as(user, &format!("sidefs container create {id}")).ok(), id.to_owned());
    let [mut alices, mut bobs] = [ALICE, BOB].map(|user| ["1", "2"].map(|n| create(user, &format!("{}{n}", user.0))));
    for both in [&mut alices, &mut bobs] {
        both.sort_by_key(|(_, id)| node.path("cold/cache/v1/scratch").join(id).exists());
    }
    let (stuck, bobs_cold) = (&alices[1].0, &bobs[1].0);
    node.sh_as(ALICE, &format!("cd {stuck}; mkdir $(seq 50); touch $(seq -f %g/f 50)")).ok();
    node.sh_as(BOB, &format!("cd {bobs_cold}; echo kept > f; mkdir d")).ok();

    node.sh("fsfreeze -f cold").ok();
    let start = |n| node.sh_as(ALICE, &format!("cd {stuck}/{n}; touch f; rm f")).stdin(Stdio::null()).spawn().unwrap();
    let remover = node.sh_as(ALICE, &format!("rm {stuck}/50/f")).spawn().unwrap();
    let mut waiting: Vec<Child> = (1..50).map(start).chain([remover]).collect();
    eventually("Alice's calls fill her queue", || supervisor_threads(&node, "scratch-io") >= 32);
    // A call that the node has read cannot be interrupted, so only thawing the disk would end these.
    let finishes = |user, script: String| {
        let mut child = node.sh_as(user, &script).stdout(Stdio::null()).spawn().unwrap();
        eventually(&script, || child.try_wait().unwrap().is_some());
        assert!(child.wait().unwrap().success(), "{script}");
    };
    for (user, (workdir, _)) in [(BOB, &bobs[0]), (ALICE, &alices[0])] {
        finishes(user, format!("cd {workdir}; echo x > a; sync a; mv a b; rm b; ls -l .. .; stat -f . .."));
    }
    finishes(BOB, format!("grep kept {bobs_cold}/f; stat {stuck}; stat -f {stuck}"));
    assert!(supervisor_has(&node, "task") < 60);
    // The kernel would make every later rename between directories wait for this one.
    finishes(BOB, format!("cd {bobs_cold}; {{ mv f d 2>&1 || true; }} | grep 'Input/output error'"));
    finishes(ALICE, format!("cd {}; mkdir d; touch f; mv f d", alices[0].0));
    assert!(waiting.iter_mut().all(|child| child.try_wait().unwrap().is_none()));

    shell(&format!("fsfreeze -u {}", disk.0.display())).ok();
    assert!(waiting.iter_mut().all(|child| child.wait().unwrap().success()));
    node.sh_as(BOB, &format!("cd {bobs_cold}; mv f d")).ok();
}

/// Freezes the disk under Alice's task, which makes the `call` that hangs, and then renames `a/f` to `b/f`.
fn a_rename_behind_a_hung_call_holds_up_nobody_else(call: &str) {
    if !needs_root() || !needs(&["python3", "mkfs.ext4", "fsfreeze"]) {
        return;
    }
    private_mounts_with_fuse();
    let sandbox = Sandbox::new();
    let disk = LoopDisk::new(&sandbox, "cold", "6G", "-N 4000");
    let (node, disk) = (Node::start_in(sandbox, "cache_dirs = ['cache', 'cold/cache']"), disk);
    // Disks take turns, so Alice gets the cold one.
    let bobs = node.sh_as(BOB, "sidefs container create bobs").ok();
    assert!(node.path("cache/v1/scratch/bobs").exists());
    let before = supervisor_has(&node, "fd");
    let program = format!(
        "
import contextlib, threading
os.mkdir('a'); os.mkdir('b'); file = os.open('a/f', os.O_CREAT | os.O_WRONLY)
pause('ready')
def hang():
    with contextlib.suppress(OSError): {call}
hung = threading.Thread(target=hang); hung.start()
# The kernel's memory of the file's name expires meanwhile.
time.sleep(1.5)
eventually(lambda: open(f'/proc/self/task/{{hung.native_id}}/stat').read().split()[2] != 'R')
assert until_refused(errno.EIO, lambda n: os.rename('a/f', 'b/f')) == 0
pause('refused'); hung.join()
eventually(lambda: os.path.exists('a/f')); print('recovered')"
    );
    let mut task = node.sh_as(ALICE, &python(&node, &program).replace("--discard", "--keep --id hers"));
    let task = std::thread::spawn(move || task.run());
    let at_pause = |name: &str, meanwhile: &dyn Fn()| {
        let sign = node.path("home-daemon").join(name);
        eventually(name, || sign.exists());
        meanwhile();
        std::fs::remove_file(sign).unwrap();
    };
    at_pause("ready", &|| drop(node.sh("fsfreeze -f cold").ok()));
    at_pause("refused", &|| {
        let mut rename = node.sh_as(BOB, &format!("cd {bobs}; mkdir d; touch f; mv f d")).spawn().unwrap();
        eventually("Bob has renamed", || rename.try_wait().unwrap().is_some());
        assert!(rename.wait().unwrap().success());
        shell(&format!("fsfreeze -u {}", disk.0.display())).ok();
    });
    let outcome = task.join().unwrap().says(&["disk hung"]);
    assert_eq!((outcome.code, &*outcome.stdout), (125, "recovered\n"), "{outcome:#?}");
    eventually("the loss is stored", || node.sh("grep -q 'disk hung' cold/cache/v1/containers/hers").run().code == 0);
    node.sh_as(ALICE, "sidefs container rebind hers --output $HOME/out").fails(&["is not whole", "disk hung"]);
    node.sh_as(ALICE, "sidefs container remove hers").ok();
    eventually("what was opened too late is closed", || supervisor_has(&node, "fd") <= before);
}

#[test]
fn a_rename_behind_a_hung_create_holds_up_nobody_else() {
    a_rename_behind_a_hung_call_holds_up_nobody_else("os.open('b/new', os.O_CREAT)");
}

/// The disk has room for passthrough, so the node never sees this write.
#[test]
fn a_rename_behind_a_hung_write_holds_up_nobody_else() {
    a_rename_behind_a_hung_call_holds_up_nobody_else("os.write(file, b'x')");
}

#[test]
fn a_frozen_disk_is_passed_over_and_its_whole_files_are_still_read() {
    if !needs_root() || !needs(&["mkfs.ext4", "fsfreeze"]) {
        return;
    }
    private_mounts_with_fuse();
    let sandbox = Sandbox::new();
    let disk = LoopDisk::new(&sandbox, "cold", "32M", "");
    let config = "cache_dirs = ['cache', 'cold/cache']\nmax_resources = 1";
    let (node, disk) = (Node::start_in(sandbox, config), disk);
    let finishes = |script: &str| {
        let mut child = node.sh(script).stdout(Stdio::null()).spawn().unwrap();
        eventually(script, || child.try_wait().unwrap().is_some());
        assert!(child.wait().unwrap().success(), "{script}");
    };
    // Disks take turns, so the cold one gets `stuck` and one of the files.
    node.sh("for f in a b c d; do echo $f > $f; done; touch -d '-1 min' a b c d").ok();
    node.sh("sidefs container create first; sidefs container create stuck").ok();
    node.sh("sidefs container create reader --files a,b --fetch eager").ok();
    let on_cold = || node.sh("ls cold/cache/v1/scratch").ok();
    node.sh("ls cold/cache/v1/resources/*.raw; fsfreeze -f cold").ok();
    let mut remover = node.sh("sidefs container remove --discard stuck").spawn().unwrap();
    // This takes long enough for the node to have noticed too.
    node.sh("sidefs doctor").exits(1);

    finishes("sidefs container create 3 --files c,d --fetch eager; sidefs container create 4");
    assert_eq!(on_cold(), "stuck");
    // A log ends with a record of type 4 once it is synced. By then the frozen disk's sync has had its turn as well.
    let is_synced =
        "for log in cache/v1/resources/*.log; do tail -c 28 $log | od -An -N1 -tu1 | grep -qw 4 || exit 1; done";
    eventually("the good disk is synced", || node.sh(is_synced).run().code == 0);
    finishes("cd $SIDEFS_MOUNT/containers/reader; grep a a; grep b b");
    finishes("sidefs container list | grep -w stuck");
    finishes("sidefs container remove --discard reader; sidefs container remove --discard 3");
    assert_eq!(node.sh("ls cache/v1/resources").ok(), "");
    assert!(remover.try_wait().unwrap().is_none());

    shell(&format!("fsfreeze -u {}", disk.0.display())).ok();
    assert!(remover.wait().unwrap().success());
    node.sh("sidefs container create 5; sidefs container create 6").ok();
    assert_ne!(on_cold(), "");
}

#[test]
fn public_fetches_that_hang_on_a_frozen_disk_hold_up_no_others() {
    if !needs_root() || !needs(&["mkfs.ext4", "fsfreeze"]) {
        return;
    }
    private_mounts_with_fuse();
    let (sandbox, origin) = (Sandbox::new(), Origin::start());
    let disk = LoopDisk::new(&sandbox, "cold", "32M", "");
    let (node, disk) = (Node::start_in(sandbox, "cache_dirs = ['cache', 'cold/cache']\ntimeout = '5min'"), disk);
    // Disks take turns, so the cold one gets more of these than the worker has threads.
    let count = (2 * std::thread::available_parallelism().unwrap().get() + 4).min(200);
    let urls: Vec<String> = (0..count).map(|number| origin.put(&format!("slow{number}"), "content")).collect();
    let halt = origin.halt_halfway("slow");
    let mut hers = node.sh_as(ALICE, &format!("sidefs prefetch --files {}", urls.join(","))).spawn().unwrap();
    eventually("every file has begun to arrive", || halt.files() == count);
    node.sh("fsfreeze -f cold").ok();
    drop(halt);
    // This takes long enough for the node to have noticed too.
    node.sh("sidefs doctor").exits(1);

    let script = format!("sidefs run --files {} -- grep -q his his", origin.put("his", "his"));
    let mut his = node.sh_as(BOB, &script).spawn().unwrap();
    eventually("Bob has read his file", || his.try_wait().unwrap().is_some());
    assert!(his.wait().unwrap().success() && hers.try_wait().unwrap().is_none());
    shell(&format!("fsfreeze -u {}", disk.0.display())).ok();
    assert!(hers.wait().unwrap().success());
}

#[test]
fn a_deep_directory_needs_few_descriptors_and_survives_a_rename() {
    if !needs(&["python3"]) {
        return;
    }
    let node = Node::start();
    let before = supervisor_has(&node, "fd");
    let descend = "
top = os.open('.', os.O_PATH)
for _ in range(3000): os.mkdir('d'); os.chdir('d')
os.rename('d', 'moved', src_dir_fd=top, dst_dir_fd=top)
os.mkdir('moved/other', dir_fd=top); os.rmdir('moved/other', dir_fd=top)
with open('f', 'w') as file: file.write('deep')
assert open('f').read() == 'deep'
pause('paused')
os.unlink('f')
for _ in range(2999): os.chdir('..'); os.rmdir('d')
assert os.listdir('..') == ['moved']";
    let outcome = while_paused(node.sh(&python(&node, descend)), &node.path(""), || {
        // Without the anchors that these are, each call would follow the whole path.
        assert!((before + 25..before + 75).contains(&supervisor_has(&node, "fd")));
    });
    assert_eq!(outcome.code, 0, "{outcome:#?}");
}

#[test]
fn one_user_cannot_take_all_blocks() {
    let Some((node, disk)) = node_on_disk("64M", "", "") else { return };
    let (available, floor) = (disk.available_mib(), 2);
    let fill = "
os.makedirs('/'.join('d' * 300))
named, hidden = os.open('big', os.O_CREAT | os.O_WRONLY), os.open('.', os.O_TMPFILE | os.O_WRONLY)
print(until_refused(errno.ENOSPC, lambda n: os.write([named, hidden][n % 2], bytes(1 << 18))) // 4)
assert until_refused(errno.ENOSPC, lambda n: os.posix_fallocate(named, 1 << 30, 1 << 20)) == 0
pause('paused')
os.ftruncate(named, 0); os.write(hidden, bytes(1 << 20))";
    // The second round shows that what the first one held is given back.
    for _ in 0..2 {
        eventually("the disk has its blocks back", || disk.available_mib() + 1 >= available);
        let outcome = while_alice_pauses(&node, fill, || {
            node.sh_as(ALICE, "sidefs run --discard -- fallocate -l 2M more").fails(&["share of the disk"]);
            bob_works(&node);
        });
        let written: u64 = outcome.says(&["share of the disk"]).stdout.trim().parse().unwrap();
        assert!((available * 7 / 10..=(available - floor) * 9 / 10).contains(&written), "{written} of {available}");
    }
}

#[test]
fn one_user_cannot_take_all_inodes_even_across_a_restart() {
    let Some((node, disk)) = node_on_disk("64M", "-N 1000", "") else { return };
    let (free, floor) = (disk.space().f_ffree, disk.space().f_files / 20);
    let fill = |id| format!("cd $(sidefs container create {id}); n=0; while : > $n; do n=$((n + 1)); done; echo $n");
    let made: u64 = node.sh_as(ALICE, &fill("first")).exits(0).says(&["No space left"]).stdout.trim().parse().unwrap();
    assert!((free * 8 / 10..=(free - floor) * 9 / 10).contains(&made), "{made} of {free}");
    bob_works(&node);
    node.restart();
    node.sh_as(ALICE, "sidefs run --discard -- touch $(seq 20)").fails(&["share of its inodes"]);
    bob_works(&node);
    node.sh_as(ALICE, "sidefs container remove --discard first").ok();
    eventually("the disk has its inodes back", || disk.space().f_ffree >= free * 9 / 10);
    node.sh_as(ALICE, "sidefs run --discard -- touch $(seq 500)").ok();
}

#[test]
fn the_floor_keeps_inodes_free_and_doctor_sees_it() {
    let Some((node, disk)) = node_on_disk("64M", "-N 1000", "") else { return };
    let (workdir, floor) = (node.create(""), disk.space().f_files / 20);
    node.sh(&format!("mkdir cache/other; cd cache/other; touch $(seq {})", disk.space().f_ffree - floor)).ok();
    assert_eq!(errno(std::fs::write(workdir.join("f"), "")), libc::ENOSPC);
    assert!(node.sh("sidefs doctor").exits(1).stdout.contains("floor"));
    eventually("it is logged", || node.sh("grep -q 'no inodes left' cache/v1/node.log").run().code == 0);
    node.sh("rm -r cache/other; sidefs doctor").ok();
    std::fs::write(workdir.join("f"), "").unwrap();
}

/// A node with room for passthrough, and a floor of 100 MiB.
fn node_with_passthrough() -> Option<(Node, LoopDisk)> {
    let (node, disk) = node_on_disk("6G", "-N 4000", "min_free = '100MiB'")?;
    let has_passthrough = node.status()["passthrough"] == true;
    if !has_passthrough {
        skip("it needs FUSE passthrough");
    }
    has_passthrough.then_some((node, disk))
}

#[test]
fn a_passed_through_file_obeys_the_floor() {
    let Some((node, disk)) = node_with_passthrough() else { return };
    let write = "
named, hidden = os.open('big', os.O_CREAT | os.O_RDWR, 0o644), os.open('.', os.O_TMPFILE | os.O_WRONLY, 0o644)
os.write(named, b'start'); pause('paused')
await_metering(named, hidden)
def write(n): os.fstat(named); os.stat('big'); os.write([named, hidden][n % 2], bytes(1 << 20))
written = until_refused(errno.ENOSPC, write)
assert 25 <= written <= 36, written
assert until_refused(errno.ENOSPC, lambda n: os.write(os.open('big', os.O_WRONLY | os.O_APPEND), bytes(1 << 20))) <= 1
os.ftruncate(hidden, 0); os.write(named, b'room again'); assert os.pread(named, 5, 0) == b'start'
os.chmod('big', os.stat('big').st_mode | 0o100)";
    let task = python(&node, write).replace("--discard", "--output out");
    let outcome = while_paused(node.sh_as(ALICE, &task), &node.path("home-daemon"), || disk.fill_to(140));
    assert_eq!(outcome.code, 0, "{outcome:#?}");
    outcome.says(&["share of the disk"]);
    assert_eq!(node.sh("stat -c %a home-daemon/out/big").ok(), "744");
}

#[test]
fn a_metered_file_shows_its_true_mode() {
    let Some((node, disk)) = node_with_passthrough() else { return };
    let copy = "
import shutil
mode = lambda name: os.stat(name).st_mode & 0o7777
os.umask(0o022)
tool, data = os.open('tool', os.O_CREAT | os.O_WRONLY, 0o755), os.open('data', os.O_CREAT | os.O_WRONLY, 0o644)
pause('paused'); await_metering(tool, data)
for n in range(1, 50):
    os.write(data, b'x'); os.write(tool, b'x'); os.utime('data')
    assert (mode('tool'), mode(tool), mode('data'), mode(data)) == (0o755, 0o755, 0o644, 0o644)
    assert os.stat('data').st_size == os.lseek(data, 0, os.SEEK_END) == n
outside = 'cp -p tool data ~; mkdir ~/untarred; tar c tool data | tar xp -C ~/untarred; chmod +x data'
subprocess.run(outside, shell=True, check=True); assert mode('data') == 0o755
os.chmod('data', 0o4755); assert mode('data') == 0o4755
os.write(data, b'x'); assert mode('data') == 0o755
shutil.copy('tool', 'real'); os.chmod('real', 0o4750)
assert until_refused(errno.ENOSPC, lambda n: os.write(tool, bytes(1 << 20))) <= 36
os.chmod('tool', 0o700); os.ftruncate(tool, 0)";
    let task = python(&node, copy).replace("--discard", "--output out");
    let outcome = while_paused(node.sh_as(ALICE, &task), &node.path("home-daemon"), || disk.fill_to(140));
    assert_eq!(outcome.code, 0, "{outcome:#?}");
    let modes = node.sh("cd home-daemon; echo $(stat -c %a {.,untarred,out}/{tool,data} out/real)").ok();
    assert_eq!(modes, "755 644 755 644 700 755 4750");
}

#[test]
fn a_passed_through_write_takes_no_reserved_blocks() {
    let Some((node, disk)) = node_with_passthrough() else { return };
    let write = "
file = os.open('big', os.O_CREAT | os.O_WRONLY, 0o644); pause('paused')
await_metering(file)
assert os.write(file, bytes(200 << 20)) <= 111 << 20";
    while_alice_pauses(&node, write, || disk.fill_to(110));
}

#[test]
fn what_cannot_be_metered_is_stopped() {
    let Some((node, disk)) = node_with_passthrough() else { return };
    let as_root = "
file = os.open('big', os.O_CREAT | os.O_WRONLY); pause('paused')
def write(n): assert n < 1000; os.write(file, b'x' * 4096); time.sleep(0.02)
written = until_refused(errno.EIO, write)
assert open('big', 'rb').read() == b'x' * 4096 * written";
    let outcome = while_paused(node.sh(&python(&node, as_root)), &node.path(""), || disk.fill_to(110));
    assert_eq!(outcome.says(&["no space left"]).code, 0);

    node.sh("rm cache/ballast").ok();
    let mapped = "
file = os.open('big', os.O_CREAT | os.O_RDWR, 0o644); os.ftruncate(file, 1 << 30)
pages = mmap.mmap(file, 0); pause('paused')
for n in range(1000): pages[n << 16] = 1; time.sleep(0.02)";
    let task = node.sh_as(ALICE, &format!("{} || exit $?", python(&node, mapped)));
    let outcome = while_paused(task, &node.path("home-daemon"), || disk.fill_to(160));
    assert_eq!(outcome.says(&["no space left"]).code, 128 + libc::SIGKILL);
}

const OVERSIZED_MAPPING: &str = "
file = os.open('big', os.O_CREAT | os.O_RDWR); os.ftruncate(file, 40 << 20)
with mmap.mmap(file, 0) as pages: pages[:] = b'x' * len(pages)";

#[test]
fn a_mapped_page_that_is_refused_fails_the_run() {
    let Some((node, _disk)) = node_on_disk("32M", "", "") else { return };
    node.sh_as(ALICE, &python(&node, OVERSIZED_MAPPING)).exits(125).says(&["mapped file was lost", "no space left"]);
    let rebinding = format!("{OVERSIZED_MAPPING}\nos.close(file); os.system('sidefs container rebind c --discard')");
    let run = python(&node, &rebinding).replace("--discard", "--discard --id c");
    node.sh_as(ALICE, &run).exits(125).says(&["mapped file was lost"]);
    // Only the record can tell of this one, since the directory cannot be opened.
    let closing = format!("{OVERSIZED_MAPPING}\nos.close(file); os.chmod('.', 0)");
    node.sh_as(ALICE, &python(&node, &closing)).exits(125).says(&["mapped file was lost"]);
}

#[test]
fn a_new_server_knows_of_an_unsaved_loss_at_once_and_it_goes_with_its_directory() {
    let Some((node, _disk)) = node_on_disk("32M", "", "") else { return };
    let keeping = python(&node, OVERSIZED_MAPPING).replace("--discard", "--keep --id c");
    node.sh_as(ALICE, &keeping).exits(125).says(&["mapped file was lost"]);
    // The record becomes what it would be if the server had never stored the loss.
    let record = node.path("cache/v1/containers/c");
    let lines = std::fs::read_to_string(&record).unwrap();
    let unsaved: Vec<&str> = lines.lines().filter(|line| !line.contains("was lost")).collect();
    std::fs::write(&record, unsaved.join("\n")).unwrap();
    let kill = || node.sh(&format!("kill -KILL {}", node.server_pid())).ok();

    kill();
    node.sh_as(ALICE, "sidefs container rebind c --output $HOME/first").fails(&["is not whole", "was lost"]);
    kill();
    let new = node.path("mnt/containers/c/new");
    node.sh_as(ALICE, &format!("touch {}; sidefs container remove c --output $HOME/second", new.display())).ok();
    assert!(node.path("home-daemon/second/new").exists());
}

#[test]
fn output_that_a_crash_in_a_rebind_leaves_behind_keeps_its_loss() {
    let Some((node, _disk)) = node_on_disk("32M", "", "") else { return };
    let keeping = python(&node, OVERSIZED_MAPPING).replace("--discard", "--keep --id c");
    node.sh_as(ALICE, &keeping).exits(125).says(&["mapped file was lost"]);
    // The server waits for the supervisor once it has exchanged the directories.
    let server = node.server_pid();
    let supervisor = node.sh(&format!("awk '/^PPid/ {{ print $2 }}' /proc/{server}/status")).ok();
    node.sh(&format!("kill -STOP {supervisor}")).ok();
    let mut rebind = node.sh_as(ALICE, "sidefs container rebind c --discard 2> /dev/null").spawn().unwrap();
    eventually("the directories are exchanged", || !node.path("cache/v1/scratch/c/big").exists());
    let id = node.sh("ls -A cache/v1/scratch | grep -o 'c[.].*'").ok();
    node.sh(&format!("kill -KILL {server} {}; kill -CONT {supervisor}", rebind.id())).ok();
    rebind.wait().unwrap();
    node.sh_as(ALICE, &format!("sidefs container remove {id} --output $HOME/out")).fails(&["is not whole", "was lost"]);
}

#[test]
fn a_run_that_delivers_output_tells_of_a_loss_once() {
    let Some((node, _disk)) = node_on_disk("32M", "", "") else { return };
    let delivering = python(&node, OVERSIZED_MAPPING).replace("--discard", "--output $HOME/out");
    let outcome = node.sh_as(ALICE, &delivering).exits(125).says(&["Moved the task's output"]);
    assert_eq!(outcome.stderr.matches("mapped file was lost").count(), 1, "{outcome:#?}");
}

#[test]
fn a_slurm_task_whose_mapped_page_is_refused_is_killed_or_keeps_it() {
    // Half of this floor is more than a user's share leaves to the others.
    let Some((node, _disk)) = node_on_disk("32M", "", "min_free = '10MiB'") else { return };
    node.write("entry", "x");
    let run = |job: u32, program: &str| {
        node.write("task.py", format!("{PRELUDE}{program}"));
        let prolog = format!("eval \"$(sidefs slurm task-prolog --job {job} --task $$)\"");
        let task = format!("{prolog}; cd $SIDEFS_WORKDIR; exec python3 $0");
        node.sh(&format!("SIDEFS_MANIFEST=$(sidefs manifest --files entry) sh -c '{task}' $PWD/task.py || exit $?"))
    };
    let epilog = |job: u32| node.sh(&format!("sidefs slurm epilog --job {job} --node n0 --job-directory $PWD"));

    // Its exit status is settled before the page is written.
    let exiting = "
file = os.open('small', os.O_CREAT | os.O_RDWR); os.ftruncate(file, 4096)
ballast = os.open('ballast', os.O_CREAT | os.O_WRONLY); os.unlink('ballast')
until_refused(errno.ENOSPC, lambda _: os.write(ballast, bytes(4096)))
pages = mmap.mmap(file, 0); pages[:4] = b'kept'; os._exit(0)";
    assert_eq!(run(1, exiting).run().code, 0);
    epilog(1).ok();
    assert_eq!(node.sh("head -c 4 sidefs-slurm-1*/n0/small").ok(), "kept");

    let running = "
file = os.open('big', os.O_CREAT | os.O_RDWR); os.ftruncate(file, 40 << 20)
with mmap.mmap(file, 0) as pages: pages[:] = b'x' * len(pages)";
    let killed = run(2, running).run().says(&["Cannot store a mapped file", "no space left"]);
    assert_eq!(killed.code, 128 + libc::SIGKILL);
    node.sh_as(BOB, "sidefs run --discard -- sh -c 'echo hi > file'").ok();
    epilog(2).fails(&["The output is not whole", "mapped file was lost"]);
    node.sh("test -f sidefs-slurm-2*/n0.incomplete/big").ok();
}

#[test]
fn memory_bounds_the_files_in_use_and_not_those_on_the_disk() {
    if !needs_root() || !needs(&["python3"]) {
        return;
    }
    let node = Node::with_config("scratch_memory = '2MiB'");
    // Each of these takes about 700 bytes, so 3,000 are more than there is room for.
    let hoard = "
name = lambda n: f'{n:0250}'
def succeeds(action, n):
    try: action(n); return True
    except OSError as error: assert error.errno == errno.ENOMEM, error
# The kernel forgets idle files in the background, and on a busy machine a task can outrun that.
for n in range(3500): eventually(lambda: succeeds(lambda n: os.mknod(name(n)), n))
held = []
def hold(n): held.append(os.open(name(n), os.O_PATH))
for n in range(2500): eventually(lambda: succeeds(hold, n))
assert until_refused(errno.ENOMEM, lambda n: hold(2500 + n)) < 500
pause('paused')";
    while_alice_pauses(&node, hoard, || bob_works(&node)).says(&["share of `scratch_memory`"]);
}
