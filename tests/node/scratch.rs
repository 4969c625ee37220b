//! The working directory behaves as a local disk does, with root's passthrough and without.

use crate::support::*;

const POSIX: &str = r#"
import ctypes, errno, fcntl, mmap, os, socket, stat, subprocess, sys
def write(name, data):
    with open(name, 'wb') as file: file.write(data)
def read(name):
    with open(name, 'rb') as file: return file.read()
def fails(code, action, *arguments):
    try: action(*arguments)
    except OSError as error: assert error.errno == code, error
    else: raise AssertionError(action)

os.makedirs('a/b'); write('a/b/f', b'one'); inside = os.open('a/b', os.O_RDONLY)
os.rename('a', 'z'); assert os.stat('f', dir_fd=inside).st_size == 3
fails(errno.ENOTEMPTY, os.rmdir, 'z'); fails(errno.ENOENT, os.stat, 'a/b/f')
os.link('z/b/f', 'hard'); assert os.path.samefile('hard', 'z/b/f') and os.stat('hard').st_nlink == 2
os.unlink('z/b/f'); assert read('hard') == b'one' and os.stat('hard').st_nlink == 1

held = os.open('hard', os.O_RDWR); write('new', b'two'); os.replace('new', 'hard')
os.pwrite(held, b'!', 3); os.fchmod(held, 0o600); os.fsync(held)
assert (os.pread(held, 9, 0), os.fstat(held).st_nlink, read('hard')) == (b'one!', 0, b'two')
write('other', b'three'); assert ctypes.CDLL(None).renameat2(-100, b'hard', -100, b'other', 2) == 0
assert (read('hard'), read('other')) == (b'three', b'two')
unnamed = os.open('.', os.O_TMPFILE | os.O_RDWR); os.write(unnamed, b'late')
os.link(f'/proc/self/fd/{unnamed}', 'named', dst_dir_fd=os.open('.', os.O_RDONLY)); assert read('named') == b'late'

for kind in ['flock', 'lockf']:
    with open('lock', 'w') as lock:
        getattr(fcntl, kind)(lock, fcntl.LOCK_EX)
        rival = f'import fcntl; fcntl.{kind}(open("lock", "w"), fcntl.LOCK_EX | fcntl.LOCK_NB)'
        assert subprocess.run([sys.executable, '-c', rival], stderr=subprocess.DEVNULL).returncode == 1
os.mkfifo('fifo'); writer = subprocess.Popen('echo hi > fifo', shell=True); assert read('fifo') == b'hi\n'; writer.wait()
server = socket.socket(socket.AF_UNIX); server.bind('socket'); server.listen(); socket.socket(socket.AF_UNIX).connect('socket')
assert stat.S_ISSOCK(os.stat('socket').st_mode)

write('mapped', bytes(8192)); appender = open('mapped', 'ab', buffering=0)
with open('mapped', 'r+b') as file, mmap.mmap(file.fileno(), 0) as shared:
    shared[5000:5002] = b'ok'; appender.write(b'end'); assert read('mapped')[5000:5002] == b'ok'
assert read('mapped')[5000:5002] + read('mapped')[8192:] == b'okend'
log = os.open('log', os.O_CREAT | os.O_WRONLY | os.O_APPEND); os.write(log, b'one'); tail = os.open('log', os.O_RDONLY)
assert os.read(tail, 9) == b'one'; os.write(log, b'two'); assert os.read(tail, 9) == b'two'
os.pwrite(os.open('log', os.O_WRONLY), b'ONE', 0); assert os.pread(tail, 9, 0) == b'ONEtwo'
sparse = os.open('sparse', os.O_CREAT | os.O_RDWR); os.pwrite(sparse, b'x', 1 << 32); os.fsync(sparse)
assert os.fstat(sparse).st_blocks < 1000 and os.lseek(sparse, 0, os.SEEK_DATA) == 1 << 32
os.symlink('nowhere', 'link'); os.utime('link', ns=(1, -5), follow_symlinks=False); assert os.lstat('link').st_mtime_ns == -5
os.umask(0o027); write('masked', b''); assert stat.S_IMODE(os.stat('masked').st_mode) == 0o640
readonly = os.open('readonly', os.O_CREAT | os.O_WRONLY, 0o400); os.write(readonly, b'abc'); os.ftruncate(readonly, 1)
os.mkdir('many')
for index in range(1000): write(f'many/{index}', b'')
for entry in os.scandir('many'): os.unlink(entry.path)
os.rmdir('many')
for _ in range(30): os.mkdir('d' * 200); os.chdir('d' * 200)
write('deep', b'deep'); assert read('deep') == b'deep'
print('passed')
"#;

const REAL_PROGRAMS: &str = "
    git init -q repo; cd repo; seq 1000 > f; git add f
    git -c user.name=t -c user.email=t@example.com commit -qm first; git gc -q; git clone -q . ../clone; git fsck --strict
    test -z \"$(git -C ../clone status --porcelain)\"
    sqlite3 db 'pragma journal_mode=wal; create table t(n)' > /dev/null
    for i in 1 2 3 4; do sqlite3 -cmd '.timeout 20000' db 'insert into t select value from generate_series(1, 5000)' & done; wait
    sqlite3 db 'pragma integrity_check; select count(*) from t'";

fn check(sandbox: &Sandbox, run: impl Fn(&str) -> String) {
    let (posix, programs) = (sandbox.write("posix.py", POSIX), sandbox.write("programs.sh", REAL_PROGRAMS));
    assert_eq!(run(&format!("sidefs run --discard --files {posix} -- python3 posix.py")), "passed");
    assert_eq!(run(&format!("sidefs run --discard --files {programs} -- bash -e programs.sh")), "ok\n20000");
}

#[test]
fn posix_calls_git_and_sqlite_work() {
    if !needs(&["python3", "git", "sqlite3"]) {
        return;
    }
    let node = Node::start();
    check(&node, |script| node.sh(script).ok());
    if needs_root() {
        check(&node, |script| node.sh_as(User::ALICE, script).ok());
    }
    assert_eq!(node.sh("ls -A cache/v1/scratch").ok(), "");
}

#[test]
fn they_work_without_root_too() {
    if !needs_root() || !needs(&["python3", "git", "sqlite3", "fusermount3"]) {
        return;
    }
    private_mounts_with_fuse();
    let sandbox = Sandbox::new();
    let mounted = "sidefs mount mnt; trap 'sidefs unmount --force mnt' EXIT; export SIDEFS_MOUNT=$PWD/mnt";
    check(&sandbox, |script| sandbox.sh_as(User::ALICE, &format!("{mounted}; {script}")).ok());
}

#[test]
fn removing_an_entry_removes_only_that_containers_link() {
    let node = Node::start();
    node.sh("echo x > f").ok();
    let (first, second) = (node.create("--files f"), node.create("--files f"));
    std::fs::remove_file(first.join("f")).unwrap();
    std::fs::write(first.join("f"), "own").unwrap();
    assert_eq!(std::fs::read(second.join("f")).unwrap(), b"x\n");
    assert_eq!(errno(std::fs::rename(first.join("f"), second.join("g"))), libc::EXDEV);
    assert!(std::fs::create_dir(node.path("mnt/containers/new")).is_err());
}

#[test]
fn a_name_that_was_often_missed_shows_as_soon_as_it_is_there() {
    let node = Node::start();
    node.sh("echo x > f").ok();
    let workdir = node.create("c");
    let miss = |name: &str| (0..3).for_each(|_| assert_eq!(errno(workdir.join(name).metadata()), libc::ENOENT));
    let inside = std::fs::File::open(&workdir).unwrap();
    miss("f");
    node.sh("sidefs container rebind c --files f").ok();
    assert!(rustix::fs::statat(&inside, "f", rustix::fs::AtFlags::empty()).is_ok());
    ["made", "moved"].into_iter().for_each(miss);
    std::fs::write(workdir.join("made"), "own").unwrap();
    std::fs::rename(workdir.join("made"), workdir.join("moved")).unwrap();
    assert_eq!(std::fs::read(workdir.join("moved")).unwrap(), b"own");
}
